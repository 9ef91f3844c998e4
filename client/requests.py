"""The SDK's keywords, and the messages they become."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

from google.protobuf.message import Message

from shardline.client import shardline_pb2 as pb
from shardline.client.errors import InvalidArgumentError

Prompt = str | Sequence[int]
Progress = Callable[[str], object] | None
M = TypeVar("M", bound=Message)
_UNREAD = ("annotations", "refusal")  # members of OpenAI's reply messages that no template sees


class ChatOptions(TypedDict, total=False):
    model: str | None
    messages: Sequence[Mapping[str, Any]] | None  # as OpenAI's API takes them
    tools: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None
    timeout: float | None  # seconds for the whole call, retries included


class Options(ChatOptions, total=False):
    """The keywords of `generate` and `stream`. None is the same as leaving one out."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    n: int | None
    logprobs: int | None
    prompt_logprobs: int | None
    logit_bias: Mapping[int, float] | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    json_schema: Mapping[str, Any] | str | None
    cache_salt: str | None
    dry_multiplier: float | None
    dry_base: float | None
    dry_allowed_length: int | None
    dry_window: int | None
    dry_sequence_breakers: Sequence[str | int] | None
    dry_include_prompt: bool | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None


def build(kind: type[M], **keywords: Any) -> M:
    """Make a request. A value that the wire cannot carry is refused here, by name, as a server would."""
    request = kind()
    for name, value in keywords.items():
        if name == "timeout" or value is None:
            continue
        if name not in kind.DESCRIPTOR.fields_by_name:
            raise TypeError(f"unexpected keyword argument {name!r}")
        try:
            request.MergeFrom(kind(**_wire_fields(name, value)))
        except (TypeError, ValueError, KeyError, AttributeError, RecursionError) as error:
            raise InvalidArgumentError(f"{name}: cannot be sent: {error}") from None
    return request


def _wire_fields(name: str, value: Any) -> dict[str, Any]:
    match name:
        case "prompt" if not isinstance(value, str | bytes):
            return {"prompt_token_ids": value}
        case "content" if isinstance(value, str):
            return {name: value.encode()}
        case "messages":
            return {name: [_message(message) for message in value]}
        case "stop" if isinstance(value, str):
            return {name: [value]}
        case "logprobs" | "prompt_logprobs" if isinstance(value, bool):
            return {name: 0} if value else {}
        case "seed" if 2**63 <= value < 2**64:  # as a reply reports a negative one
            return {name: value - 2**64}
        case "logit_bias":
            return {name: {int(k) if isinstance(k, str) else k: bias for k, bias in value.items()}}
        case "dry_sequence_breakers":
            breakers = [value] if isinstance(value, str) else value
            return {
                name: [breaker for breaker in breakers if isinstance(breaker, str)],
                "dry_breaker_token_ids": [breaker for breaker in breakers if not isinstance(breaker, str)],
            }
        case "json_schema" | "tools" | "tool_choice" | "chat_template_kwargs":
            return {name: _json(value)}
    return {name: value}


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _message(message: Mapping[str, Any]) -> pb.Message:
    if not isinstance(message, Mapping):
        raise TypeError('give a list of mappings, such as [{"role": "user", "content": "Hi"}]')
    fields = {name: value for name, value in message.items() if value is not None and name not in _UNREAD}
    if isinstance(parts := fields.get("content"), list):
        if any(part["type"] != "text" for part in parts):
            raise ValueError("only text parts are supported")
        fields["content"] = "\n".join(part["text"] for part in parts)
    fields["tool_calls"] = [
        pb.ToolCall(
            id=call.get("id"),
            name=call["function"]["name"],
            arguments=_json(call["function"].get("arguments", "")),
        )
        for call in fields.get("tool_calls", ())
    ]
    return pb.Message(**fields)
