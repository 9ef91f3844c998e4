"""A model's chat template, run in a sandbox. Only the template can write a control token."""

import json
import re
import secrets
import time
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shardline.cluster.gateway import limits
from shardline.cluster.gateway.conversation import Conversation, Json
from shardline.cluster.gateway.fields import FieldError, quote
from shardline.cluster.gateway.markup import CALL, CALL_END, THINK, THINK_END, Style, ToolFormat
from shardline.cluster.gateway.text import ModelText
from shardline.cluster.tokens import Fault

# A user's text gets this mark after each bracket that could open a control token, so that no cutting or
# joining by the template can complete one. A mark that the user wrote is doubled.
_MARK = "\ufdd0"
_DEADLINE = "_shardline_deadline"
_TOOL_DEFAULTS = {"description": "", "parameters": {"type": "object", "properties": {}}}


class _Sandbox(ImmutableSandboxedEnvironment):
    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time(context[_DEADLINE])
        return super().call(context, function, *args, **kwargs)


class _GenerationTag(Extension):
    """`{% generation %}` marks an assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _check_time(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise TemplateError(f"it ran for more than {limits.TEMPLATE_SECONDS} s")


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    text = json.dumps(value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys)
    return (
        re.sub("[^\0-\x7f\ufdd0-\ufdef]", lambda found: json.dumps(found[0])[1:-1], text)
        if ensure_ascii
        else text
    )


_SANDBOX = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))


class ChatTemplate:
    def __init__(self, source: str | None, text: ModelText) -> None:
        if not source:
            problem = "this model has no chat template; send a prompt instead (`shardline run --raw`)"
            raise FieldError("messages", problem)
        try:
            self._template = _SANDBOX.from_string(source)
        except TemplateError as error:
            problem = f"this model's chat template does not compile: {error}"
            raise FieldError("messages", problem, Fault.FAILED_PRECONDITION) from None
        self._text = text
        self._tokenizer = text.tokenizer
        self._thinks = THINK_END in source or THINK in source
        self._knows_tools = bool(re.search(r"\btools\b", source))
        # Hermes's template fails on a tool that lacks one of the optional parts which it looks up.
        self._tool_defaults = {key: value for key, value in _TOOL_DEFAULTS.items() if f"tool.{key}" in source}
        self.tool_format: ToolFormat | None = None
        json_calls = not re.search("<function=|<arg_key>", source)
        if not self._knows_tools or (json_calls and CALL in source):
            self.tool_format = "hermes"
        elif json_calls and "<|start_header_id|>" in source and re.search(r'parameters\\?":', source):
            self.tool_format = "llama"
        controls = sorted(text.tokenizer.control_tokens, key=len, reverse=True)
        self._controls = re.compile(f"({'|'.join(map(re.escape, controls)) or '(?!)'})")
        self._brackets = {control[0] for control in controls} & set("<[")
        tags = set(re.findall(r"</?\w+>", source))  # such as </think>, which a template may look for
        self._plain_tags = [tag for tag in tags if not any(control.startswith(tag) for control in controls)]

    def encode(
        self, conversation: Conversation, after: tuple[int, ...] = (), context: int | None = None
    ) -> list[int]:
        """The prompt's tokens; with `after`, only those that carry on a chat which has come that far."""
        if conversation.tools and self.tool_format is None:
            raise FieldError(
                "tools", "this model's tool calls are in neither the Hermes nor the Llama 3 format"
            )
        if not after:
            return self._tokenize(self._render(conversation, []), context)
        reply = secrets.token_hex(16)
        earlier = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": reply}]
        _, found, rest = self._render(conversation, earlier).partition(reply)
        if not found:
            raise FieldError("session", "this model's chat template cannot carry on from earlier turns")
        if after[-1] in self._text.end_ids:  # the model closed its last turn itself
            tokens = self._tokenize(rest.lstrip(), context, continues=True)  # Llama 2 has a space there
            if tokens and tokens[0] in self._text.end_ids:
                return tokens[1:]
        return self._tokenize(rest, context, continues=True)

    def style(self, prompt: tuple[int, ...]) -> Style:
        end = self._tokenizer.decode(prompt[-12:], control=True).rstrip()
        if not self._thinks or end.endswith(THINK_END):
            return Style("no", self.tool_format)
        return Style("open" if end.endswith(THINK) else "may", self.tool_format)

    def _render(self, conversation: Conversation, earlier: list[Json]) -> str:
        messages = earlier + conversation.messages
        tools = [_completed(tool, self._tool_defaults) for tool in conversation.tools]
        if not self._knows_tools:
            messages, tools = _with_tools_as_text(messages, tools), []
        elif self.tool_format == "llama":
            messages = _one_call_a_turn(messages)
        deadline = time.monotonic() + limits.TEMPLATE_SECONDS
        variables = {
            "bos_token": self._tokenizer.bos_token,
            "eos_token": self._tokenizer.eos_token,
            "messages": self._mark(messages),
            "tools": self._mark(tools) or None,
            "add_generation_prompt": True,
            _DEADLINE: deadline,
        }
        for name in conversation.template_kwargs:
            if name in variables or name in _SANDBOX.globals:
                raise FieldError("chat_template_kwargs", f"{quote(name)} is set by the server")
        parts, size = [], 0
        try:
            for part in self._template.generate({**self._mark(conversation.template_kwargs), **variables}):
                parts.append(part)
                _check_time(deadline)
                if (size := size + len(part)) > 4 * limits.BODY_BYTES:
                    raise TemplateError("it wrote too much")
        except Exception as error:  # a template is a program, and fails as programs do
            raise FieldError("messages", f"the chat template refused them: {_unmark(str(error))}") from None
        return "".join(parts)

    def _mark(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._mark(item) for item in value]
        if isinstance(value, dict):
            return {self._mark(key): self._mark(item) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        value = self._tokenizer.shield(value).replace(_MARK, 2 * _MARK)
        for bracket in self._brackets:
            value = value.replace(bracket, bracket + _MARK)
        for tag in self._plain_tags:
            value = value.replace(f"<{_MARK}{tag[1:]}", tag)
        return value

    def _tokenize(self, rendered: str, context: int | None, continues: bool = False) -> list[int]:
        self._text.refuse_if_hopeless(rendered.replace(_MARK, ""), "messages", context)
        parts = self._controls.split(rendered)  # text, the template's control token, text, ...
        parts[::2] = [self._tokenizer.shield(_unmark(part)) for part in parts[::2]]
        return self._tokenizer.encode("".join(parts), continues=continues)


def _unmark(text: str) -> str:
    return _MARK.join([part.replace(_MARK, "") for part in text.split(2 * _MARK)])


def _completed(tool: Json, defaults: Json) -> Json:
    function = tool["function"]
    return tool | {
        "function": function | {key: function.get(key) or value for key, value in defaults.items()}
    }


def _one_call_a_turn(messages: list[Json]) -> list[Json]:
    """Llama 3 may make several calls in a turn, but its template refuses them. Each precedes its result."""
    written: list[Json] = []
    waiting: list[Json] = []
    for message in messages:
        if message["role"] != "tool":
            written += waiting
            waiting = [{**message, "tool_calls": [call]} for call in message.get("tool_calls", ())]
            if waiting:
                continue
        elif waiting:
            ids = [turn["tool_calls"][0]["id"] for turn in waiting]
            answered = message.get("tool_call_id")
            written.append(waiting.pop(ids.index(answered) if answered in ids else 0))
        written.append(message)
    return written + waiting


def _with_tools_as_text(messages: list[Json], tools: list[Json]) -> list[Json]:
    """For a template without tools, write them, their calls and results into the messages as Hermes does."""
    written: list[Json] = []
    previous = None
    for message in messages:
        role, lines = message["role"], [message["content"]]
        if role == "tool":
            role, lines = "user", ["<tool_response>", *lines, "</tool_response>"]
        if role == "user" and previous == "tool":  # many templates insist that roles alternate
            lines.insert(0, written.pop()["content"])
        previous = message["role"]
        for call in message.get("tool_calls", ()):
            lines += [CALL, _to_json(call["function"]), CALL_END]
        rest = {name: value for name, value in message.items() if name != "tool_calls"}
        written.append({**rest, "role": role, "content": "\n".join(filter(None, lines))})
    if tools:
        offer = "\n".join(
            [
                "These functions are available:",
                *(_to_json(tool["function"]) for tool in tools),
                "To use one, answer in this form:",
                f'{CALL}\n{{"name": "NAME", "arguments": {{...}}}}\n{CALL_END}',
            ]
        )
        if written[0]["role"] == "system":
            offer = f"{written.pop(0)['content']}\n\n{offer}"
        written.insert(0, {"role": "system", "content": offer})
    return written
