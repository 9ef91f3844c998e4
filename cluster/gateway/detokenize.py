"""Tokens to text as they arrive, cut at stop strings. The text depends on the bytes, not on their split."""

from codecs import utf_8_decode
from collections.abc import Sequence


def partial_match(text: str, marker: str) -> int:
    """Where the longest end of `text` that could grow into `marker` starts; len(text) if none could."""
    start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start


class Detokenizer:
    """Holds back half a character, and text that may turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str] = (), *, before: bytes = b"", strip_space: bool = False) -> None:
        """`before` is the end of the prompt, whose last character the reply may have to complete."""
        self._stops = stops
        self._bytes = before[utf_8_decode(before, "replace", False)[1] :]
        self._strip_space = strip_space
        self._held = ""
        self.stopped = False

    def add(self, piece: bytes) -> str:
        data = self._bytes + piece
        text, used = utf_8_decode(data, "replace", False)
        self._bytes = data[used:]
        if self._strip_space and text:
            self._strip_space, text = False, text.removeprefix(" ")
        if not self._stops:
            return text
        text = self._held + text
        # The stop that is complete first wins, as it would if the text came a character at a time.
        if found := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        safe = min([partial_match(text, stop) for stop in self._stops])
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held for a stop that never came. Half a character at the very end is dropped."""
        held, self._held = self._held, ""
        return held
