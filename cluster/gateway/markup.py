"""Splitting a chat reply, as it streams, into reasoning, content and tool calls."""

import json
import re
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from shardline.cluster.gateway.detokenize import partial_match

THINK, THINK_END = "<think>", "</think>"
CALL, CALL_END = "<tool_call>", "</tool_call>"
TAGS = (THINK, THINK_END, CALL, CALL_END)

# hermes: <tool_call>{"name": ..., "arguments": {...}}</tool_call>, anywhere in the reply.
# llama: {"name": ..., "parameters": {...}} as the whole reply; several are joined by semicolons.
ToolFormat = Literal["hermes", "llama"]

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields whenever it needs more text


@dataclass(frozen=True)
class Style:
    """The markup to expect in a reply."""

    thinking: Literal["no", "may", "open"] = "no"  # open: the prompt has written <think> already
    tool_format: ToolFormat | None = None


@dataclass
class CallPart:
    index: int
    name: str  # only in a call's first part
    arguments: str = ""


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPart] = field(default_factory=list)


class Markup:
    """What does not parse as a call to an offered tool stays content, as the model wrote it."""

    def __init__(self, style: Style, tools: Collection[str], parallel: bool = True) -> None:
        self.calls = 0
        self.done = False  # the one call allowed is complete, so the reply should end
        self._tools = tools
        self._parallel = parallel
        self._text = ""
        self._ended = False
        self._parts = Parts()
        self._reader = self._read(style)

    def add(self, text: str, *, last: bool = False) -> None:
        self._text += text
        self._ended = last
        next(self._reader, None)

    def take(self) -> Parts:
        """What has been settled since the last call."""
        parts, self._parts = self._parts, Parts()
        return parts

    def _read(self, style: Style) -> Reading[None]:
        if style.thinking == "open" or (style.thinking == "may" and (yield from self._take(THINK))):
            yield from self._skip_space()
            yield from self._until(THINK_END, self._reason)
            self._text = self._text.lstrip().removeprefix(THINK_END)
            yield from self._skip_space()
        if self._tools and style.tool_format == "hermes":
            yield from self._hermes_calls()
        elif self._tools and style.tool_format == "llama":
            yield from self._llama_calls()
        while not self.done:
            self._say(self._text)
            self._text = ""
            yield

    def _hermes_calls(self) -> Reading[None]:
        while not self.done and (yield from self._until(CALL, self._say)):
            opening = yield from self._take(CALL)
            if (yield from self._call(opening, CALL_END)):
                yield from self._skip_space()

    def _llama_calls(self) -> Reading[None]:
        while not self.done and (yield from self._call("", "")):
            yield from self._take(";")
            yield from self._skip_space()

    def _call(self, opening: str, closing: str) -> Reading[bool]:
        """Read one JSON object as a call. Arguments stream once the name is known, if it comes first."""
        brace = yield from self._take("{")
        if not brace:
            self._say(opening)
            return False
        seen = ["{"]
        depth, in_string, escaped = 1, False, False
        may_stream, streamed = True, False
        sent: int | None = None  # while arguments stream, where in the text the unsent ones start
        while True:
            text, end = self._text, len(self._text)
            for at, character in enumerate(text):
                if in_string:
                    in_string = escaped or character != '"'
                    escaped = not escaped and character == "\\"
                elif character == '"':
                    in_string = True
                elif character == "{":
                    depth += 1
                    if may_stream:
                        may_stream = False
                        head = _HEAD.fullmatch("".join(seen) + text[: at + 1])
                        if head and head[1] in self._tools:
                            self._begin_call(head[1])
                            sent, streamed = at, True
                elif character == "}":
                    depth -= 1
                    if depth == 1 and sent is not None:
                        self._add_arguments(text[sent : at + 1])
                        sent = None
                    if depth == 0:
                        end = at + 1
                        break
            if sent is not None:
                self._add_arguments(text[sent:])
                sent = 0
            seen.append(text[:end])
            self._text = text[end:]
            if depth == 0 or self._ended:
                break
            yield
        if streamed or self._whole_call("".join(seen)):
            if closing:  # a session keeps the reply's tokens, so even a last call runs to its closing tag
                yield from self._take(closing)
            self.done = not self._parallel and depth == 0
            return True
        self._say(opening + brace[:-1] + "".join(seen))
        return False

    def _whole_call(self, text: str) -> bool:
        try:
            call = json.loads(text)
            name = call.pop("name")
            arguments = call.pop("arguments", None) or call.pop("parameters", None) or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if name not in self._tools or not isinstance(arguments, dict):
                return False
            encoded = json.dumps(arguments, ensure_ascii=False).encode(errors="backslashreplace").decode()
        except (ValueError, KeyError, TypeError, RecursionError):
            return False
        self._begin_call(name)
        self._add_arguments(encoded)
        return True

    def _until(self, marker: str, emit: Callable[[str], None]) -> Reading[bool]:
        """Emit the text before `marker`, but for the white space next to it. False if it never comes."""
        while (found := self._text.find(marker)) < 0:
            if self._ended:
                emit(self._text)
                self._text = ""
                return False
            self._emit_up_to(partial_match(self._text, marker), emit)
            yield
        self._emit_up_to(found, emit)
        return True

    def _emit_up_to(self, end: int, emit: Callable[[str], None]) -> None:
        text = self._text[:end].rstrip()
        self._text = self._text[len(text) :]
        emit(text)

    def _take(self, marker: str) -> Reading[str]:
        """If `marker` is next after any white space, remove and return both."""
        while not (rest := self._text.lstrip()).startswith(marker):
            if self._ended or not marker.startswith(rest):
                return ""
            yield
        end = len(self._text) - len(rest) + len(marker)
        taken, self._text = self._text[:end], self._text[end:]
        return taken

    def _skip_space(self) -> Reading[None]:
        while not self._text.strip() and not self._ended:
            self._text = ""
            yield
        self._text = self._text.lstrip()

    def _say(self, text: str) -> None:
        self._parts.content += text

    def _reason(self, text: str) -> None:
        self._parts.reasoning += text

    def _begin_call(self, name: str) -> None:
        self._parts.calls.append(CallPart(self.calls, name))
        self.calls += 1

    def _add_arguments(self, text: str) -> None:
        if text:
            if not self._parts.calls:
                self._parts.calls.append(CallPart(self.calls - 1, ""))
            self._parts.calls[-1].arguments += text
