"""OpenAI's request bodies, as the service's requests."""

import time
from dataclasses import dataclass
from typing import Any

from shardline.cluster.gateway import conversation, limits, options
from shardline.cluster.gateway.fields import FieldError, Fields, quote
from shardline.cluster.gateway.job import Request

_CHANGE_NOTHING = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "cache_prompt",
}
_ACCEPTED_ONLY_AS: dict[str, Any] = {  # not supported, but harmless at these values
    "suffix": "",
    "functions": [],
    "function_call": "none",
    "modalities": ["text"],
    "verbosity": "medium",
    "min_tokens": 0,
    "typical_p": 1,
    "length_penalty": 1,
    "use_beam_search": False,
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
    "add_generation_prompt": True,
    "continue_final_message": False,
}
_SHARED = {"model", "stream", "stream_options", "response_format", "best_of", "timeout"}
_SHARED |= options.KEYWORDS | _CHANGE_NOTHING | _ACCEPTED_ONLY_AS.keys()
_CHAT = (
    _SHARED | conversation.KEYWORDS | {"max_completion_tokens", "top_logprobs", "echo", "reasoning_effort"}
)
_COMPLETION = _SHARED | {"prompt", "echo"}


@dataclass(frozen=True)
class Call:
    request: Request
    chat: bool
    stream: bool
    stream_usage: bool
    echo: bool
    logprobs: bool
    prompt_logprobs: bool  # asked for by name, not through `echo`
    schema_field: str  # where the caller put the schema, for messages


def read_call(body: Any, tenant: bytes, chat: bool) -> Call:
    fields = Fields(body)
    fields.only(_CHAT if chat else _COMPLETION)
    for name, harmless in _ACCEPTED_ONLY_AS.items():
        if fields.values.get(name, harmless) != harmless:
            raise FieldError(name, "is not supported")
    n = fields.integer("n", 1, limits.CHOICES, 1)
    if fields.values.get("best_of", n) not in (1, n):
        raise FieldError("best_of", "is not supported unless it equals n")
    stream, echo = fields.get("stream", bool, False), fields.get("echo", bool, False)
    values = {**fields.values, **(_chat_values(fields) if chat else _completion_values(fields))}
    if "response_format" in fields and (schema := _schema(fields.child("response_format"))) is not None:
        if "json_schema" in fields:
            raise FieldError("response_format", "cannot be used with json_schema")
        values["json_schema"] = schema
    logprobs = values.get("logprobs") is not None
    if echo and (chat or (stream and logprobs and n > 1)):
        raise FieldError("echo", "is not supported in a chat, nor streamed with logprobs and n above 1")
    timeout = fields.number("timeout", 0, 1e6)
    deadline = None if timeout is None else time.monotonic() + timeout
    usage = "stream_options" in fields and fields.child("stream_options").get("include_usage", bool, False)
    return Call(
        request=Request(Fields(values), tenant, [] if chat else _prompts(fields), deadline),
        chat=chat,
        stream=stream,
        stream_usage=usage,
        echo=echo,
        logprobs=logprobs,
        prompt_logprobs="prompt_logprobs" in fields,
        schema_field="json_schema" if "json_schema" in fields else "response_format",
    )


def _chat_values(fields: Fields) -> dict[str, Any]:
    fields.need("messages", list)
    top = fields.integer("top_logprobs", 0, limits.TOP_LOGPROBS, 0)
    wanted = fields.get("logprobs", bool, False)
    if top and not wanted:
        raise FieldError("top_logprobs", "needs logprobs to be true")
    return {
        "logprobs": top if wanted else None,
        "max_tokens": fields.integer("max_completion_tokens", 0, 2**63 - 1, fields.values.get("max_tokens")),
    }


def _completion_values(fields: Fields) -> dict[str, Any]:
    values = {"max_tokens": fields.values.get("max_tokens", 16)}
    if type(logprobs := fields.values.get("logprobs")) is bool:
        logprobs = values["logprobs"] = 0 if logprobs else None
    if fields.values.get("echo") and "prompt_logprobs" not in fields:
        values["prompt_logprobs"] = logprobs
    return values


def _prompts(fields: Fields) -> list[tuple[str, Any]]:
    """Text, token ids, or a batch of either."""
    prompt = fields.values.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        return fields.items("prompt", limits.CHOICES)
    return [] if prompt is None else [("prompt", prompt)]


def _schema(wanted: Fields) -> dict[str, Any] | None:
    match wanted.need("type", str):
        case "text":
            return None
        case "json_object":
            return wanted.json("schema", dict, limits.SCHEMA_BYTES) or {"type": "object"}
        case "json_schema":
            schema = wanted.child("json_schema").json("schema", dict, limits.SCHEMA_BYTES)
            return {"type": "object"} if schema is None else schema
        case other:
            raise FieldError(
                wanted.path("type"), f"must be text, json_object or json_schema, not {quote(other)}"
            )
