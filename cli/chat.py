"""Replies streamed to the terminal, and the chat built on them."""

import contextlib
import sys
import time
from collections.abc import Mapping
from typing import Any

from shardline.cli.terminal import console, harmless, report_error
from shardline.client import Chunk, Client, ShardlineError
from shardline.config.errors import SetupError

_HELP = 'Ctrl-C stops a reply. /clear forgets the chat. /exit or Ctrl-D ends it. """ wraps several lines.'
_FENCE = '"""'


class Conversation:
    """Sends the whole history each turn. The prefix cache makes that cost only the new tokens."""

    def __init__(self, client: Client, options: Mapping[str, Any], raw: bool, system: str | None) -> None:
        self._client = client
        self._options = {name: value for name, value in options.items() if value is not None}
        self._raw = raw
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._aside = console(stderr=True)
        self.turns: list[dict[str, str]] = []

    def answer(self, prompt: str) -> None:
        """Stream the reply. As much of it as was shown joins the history."""
        asked = {"role": "user", "content": prompt}
        request = {"prompt": prompt} if self._raw else {"messages": [*self._opening, *self.turns, asked]}
        meter, shown = _Meter(), []
        try:
            with self._client.stream(**request, **self._options) as stream:
                for chunk in stream:
                    meter.count(chunk)
                    if chunk.reasoning_content:
                        self._aside.out(harmless(chunk.reasoning_content), style="dim", end="")
                    shown.append(chunk.text)
                    print(harmless(chunk.text) if sys.stdout.isatty() else chunk.text, end="", flush=True)
        except ShardlineError as error:
            raise SetupError(str(error)) from None
        finally:
            if shown:
                print(flush=True)
                self._aside.out(meter.summary(), style="dim")
                self.turns += [asked, {"role": "assistant", "content": "".join(shown)}]


class _Meter:
    """Times one reply. The rate leaves out the wait for the first token, which is shown apart."""

    def __init__(self) -> None:
        self._sent = self._first = self._last = time.perf_counter()
        self._tokens = self._first_tokens = 0
        self._finish: str | None = None

    def count(self, chunk: Chunk) -> None:
        self._finish = chunk.finish_reason
        if chunk.token_ids:
            self._last = time.perf_counter()
            if not self._tokens:
                self._first, self._first_tokens = self._last, len(chunk.token_ids)
            self._tokens += len(chunk.token_ids)

    def summary(self) -> str:
        parts = [f"{self._tokens} token{'' if self._tokens == 1 else 's'}"]
        if self._last > self._first:
            parts.append(f"{(self._tokens - self._first_tokens) / (self._last - self._first):.1f} tokens/s")
        parts.append(f"first after {self._first - self._sent:.2f} s")
        if self._finish != "stop":
            parts.append("stopped at the token limit" if self._finish == "length" else "stopped early")
        return ", ".join(parts)


def chat(conversation: Conversation, model: str) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)

    aside = console(stderr=True)
    aside.out(harmless(model), style="bold")
    aside.out(_HELP, style="dim")
    while (message := _read_message()) not in ("/exit", "/quit", "/bye"):
        if message == "/clear":
            conversation.turns.clear()
            aside.out("The chat is forgotten.", style="dim")
        elif message.startswith("/") and message[1:].isalpha():
            aside.out(_HELP, style="dim")
        elif message:
            try:
                conversation.answer(message)
            except SetupError as error:
                report_error(f"{error} (/clear starts afresh)" if conversation.turns else error)
            except KeyboardInterrupt:
                pass


def _read_message() -> str:
    print()
    try:
        message = input(">>> ").strip()
        if not message.startswith(_FENCE):
            return message
        message = message.removeprefix(_FENCE)
        while not message.rstrip().endswith(_FENCE):
            message += "\n" + input("... ")
        return message.rstrip().removesuffix(_FENCE).strip("\n")
    except EOFError:
        print()
        return "/exit"
