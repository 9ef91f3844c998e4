"""Holding a reply to a JSON schema or to tool calls, with token masks from llguidance."""

import asyncio
import json
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from types import SimpleNamespace

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from shardline.cluster.gateway.conversation import Conversation, Json
from shardline.cluster.gateway.fields import FieldError
from shardline.cluster.gateway.markup import CALL, CALL_END, THINK, THINK_END, Style, ToolFormat
from shardline.cluster.gateway.text import ModelText

# Free white space lets a model pad for ever. These also override a schema's own options, such as `lenient`.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_CHEAP_SECONDS = 0.0005
_DEBT_SECONDS = 0.002
_SLOW_MASKS = ThreadPoolExecutor(4, "shardline-mask")


class Guide:
    """One choice's place in a grammar.

    Most masks take tens of microseconds, less than a hand-over to a thread, so they are made on the event
    loop. A grammar that runs into debt against that allowance moves to a thread until it has paid it off.
    """

    def __init__(self, matcher: LLMatcher, field: str, mask_bytes: int) -> None:
        self._matcher = matcher
        self._field = field
        self._mask_bytes = mask_bytes
        self._debt = 0.0

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self._field, self._mask_bytes)

    def mask_after(self, tokens: Sequence[int]) -> bytes:
        began = time.thread_time()
        self._matcher.consume_tokens(list(tokens))
        mask = self._matcher.compute_bitmask()
        self._debt = max(self._debt + time.thread_time() - began - _CHEAP_SECONDS, 0)
        if self._matcher.is_error():
            raise FieldError(self._field, f"cannot be enforced: {_reason(self._matcher.get_error())}")
        return mask[: self._mask_bytes]

    async def next_mask(self, tokens: Sequence[int]) -> bytes:
        if self._debt < _DEBT_SECONDS:
            return self.mask_after(tokens)
        return await asyncio.get_running_loop().run_in_executor(_SLOW_MASKS, self.mask_after, tokens)


def compile_guide(
    text: ModelText,
    schema: Json | None,
    conversation: Conversation | None,
    style: Style,
) -> Guide:
    """A reply that matches `schema`, or calls tools, or may do either."""
    rules = {"ws": r"/[ \n]{1,4}/"}
    answers = []
    if conversation and conversation.callable:
        rules |= _call_rules(conversation, style.tool_format, text)
        answers.append("calls")
    if schema is not None and not (conversation and conversation.must_call):
        rules["answer"] = _json_rule(schema)
        answers.append("answer")
    elif conversation and not conversation.must_call:
        rules |= _free_text_rules(style.tool_format, conversation.parallel)
        answers = ["free"]
    rules["start"] = f"({' | '.join(answers)})"
    if style.thinking != "no":
        rules["thought[lazy]"] = f"/(?s:.*)/ {json.dumps(THINK_END)}"
        opening = "thought ws?" if style.thinking == "open" else f"({json.dumps(THINK)} thought ws?)?"
        rules["start"] = f"{opening} {rules['start']}"
    field = " or ".join(
        name for name, rule in (("json_schema", "answer"), ("tools", "calls")) if rule in rules
    )
    if not text.end_ids:
        raise FieldError(field, "cannot be enforced: this model has no end token")
    grammar = "\n".join(f"{name}: {body}" for name, body in rules.items())
    matcher = LLMatcher(_tokenizer(text), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if matcher.is_error():
        raise FieldError(field, f"is not a schema that can be enforced: {_reason(matcher.get_error())}")
    return Guide(matcher, field, (text.vocabulary + 31) // 32 * 4)


def _json_rule(schema: Json) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT})


def _call_rules(
    conversation: Conversation, tool_format: ToolFormat | None, text: ModelText
) -> dict[str, str]:
    hermes = tool_format == "hermes"
    rules, bodies = {}, []
    for index, (name, schema) in enumerate(conversation.callable.items()):
        head = f'{{"name": "{name}", "{"arguments" if hermes else "parameters"}": '
        rules[f"arguments_{index}"] = _json_rule(schema)
        bodies.append(f'{json.dumps(head, ensure_ascii=False)} arguments_{index} "}}"')
    rules["body"] = " | ".join(bodies)
    rules["rest"] = f'"\\n" body "\\n" {json.dumps(CALL_END)}'
    rules["call"] = f"{json.dumps(CALL)} rest" if hermes else "body"
    # Llama 3.1 likes to open a call with this token. Forbidding it would push the model towards text.
    if not hermes and (tag := text.tokenizer.control_tokens.get("<|python_tag|>")) is not None:
        rules["call"] = f"<[{tag}]>? body"
    # Llama 3's own template has one call in a turn.
    rules["calls"] = 'call ("\\n" call)*' if hermes and conversation.parallel else "call"
    return rules


def _free_text_rules(tool_format: ToolFormat | None, parallel: bool) -> dict[str, str]:
    """Any text, but once it opens a call, the call is held to its schema."""
    if tool_format == "llama":
        return {"free": r"calls | /\s*[^{\s](?s:.*)/"}
    return {
        "TEXT": "/(?s:.*)/",
        "opening[lazy]": f"TEXT {json.dumps(CALL)}",
        "free": "(opening rest)* TEXT" if parallel else "opening rest | TEXT",
    }


def _reason(error: str) -> str:
    """llguidance's message, without its excerpt of the grammar that the schema was wrapped in."""
    if error.startswith("NoExtensionBias"):
        return "the schema allows no way to go on, as when it refers only to itself"
    lines = [line.strip() for line in error.splitlines() if not re.match(r"\s*(\d*\s*\||\^|<non-verb)", line)]
    return " ".join(lines).rpartition("compile JSON schema: ")[2].strip()[:300]


@lru_cache(maxsize=8)
def _tokenizer(text: ModelText) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Vocabulary(text)), eos_token=sorted(text.end_ids))


class _Vocabulary(SimpleNamespace):
    """A model's tokens as llguidance takes them. A leading 0xFF marks one that no text can match."""

    def __init__(self, text: ModelText) -> None:
        tokens = [
            piece if piece and index not in text.end_ids else b"\xff<[%d]>" % index
            for index, piece in enumerate(text.pieces)
        ]
        super().__init__(eos_token_id=min(text.end_ids), bos_token_id=None, tokens=tokens, text=text)

    def __call__(self, forced: str) -> list[int]:
        if not isinstance(forced, str):
            raise TypeError("llguidance tries bytes first, and then sends text")
        return self.text.encode_reply(forced)
