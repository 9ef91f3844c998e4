"""A chat request's messages and tools: checked, and in the shape that chat templates expect."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shardline.cluster.gateway import limits
from shardline.cluster.gateway.fields import FieldError, Fields, clean_json, parse_json, quote

KEYWORDS = frozenset({"messages", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs"})
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}

Json = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]
    tools: list[Json]  # those that the prompt shows
    template_kwargs: Json
    callable: dict[str, Json]  # the schema of each tool that the reply may call
    must_call: bool
    strict: bool  # a call that is optional must still match its schema
    parallel: bool


def read_conversation(fields: Fields) -> Conversation:
    messages = [_message(Fields(value, path)) for path, value in fields.items("messages", limits.MESSAGES)]
    if not messages:
        raise FieldError("messages", "must not be empty")
    tools = fields.json("tools", list, limits.TOOLS_BYTES) or []
    schemas, strict = _tool_schemas(tools)
    choice = fields.values.get("tool_choice", "auto")
    if isinstance(choice, str) and choice.startswith("{"):
        choice = parse_json(choice, "tool_choice")
    parallel = fields.get("parallel_tool_calls", bool, True)
    if isinstance(choice, dict):
        name = Fields(choice, "tool_choice").child("function").need("name", str)
        if name not in schemas:
            raise FieldError("tool_choice", f"{quote(name)} is not among the tools")
        schemas, parallel = {name: schemas[name]}, False
    elif choice == "none":
        tools, schemas = [], {}
    elif choice not in ("auto", "required"):
        raise FieldError("tool_choice", 'must be "auto", "none", "required" or {"function": {"name": NAME}}')
    elif choice == "required" and not tools:
        raise FieldError("tool_choice", "requires a call, but there are no tools")
    kwargs = fields.json("chat_template_kwargs", dict, limits.SCHEMA_BYTES) or {}
    return Conversation(messages, tools, kwargs, schemas, choice not in ("auto", "none"), strict, parallel)


def _tool_schemas(tools: list[Any]) -> tuple[dict[str, Json], bool]:
    schemas, strict = {}, False
    for path, value in Fields({"tools": tools}).items("tools", limits.TOOLS):
        tool = Fields(value, path)
        if tool.get("type", str, "function") != "function":
            raise FieldError(tool.path("type"), 'only "function" is supported')
        function = tool.child("function")
        name = function.need("name", str)
        if not re.fullmatch(r"[\w.:/-]{1,128}", name):
            raise FieldError(function.path("name"), "must be 1 to 128 letters, digits or any of _ . : / -")
        if name in schemas:
            raise FieldError(function.path("name"), f"{quote(name)} is the name of an earlier tool")
        function.get("description", str)
        schema = schemas[name] = {"type": "object", **(function.get("parameters", dict) or _NO_PARAMETERS)}
        if schema["type"] != "object":
            raise FieldError(function.path("parameters"), "must describe an object")
        strict |= function.get("strict", bool, False)
    return schemas, strict


def _message(fields: Fields) -> Json:
    role = fields.need("role", str)
    if role not in _ROLES:
        raise FieldError(fields.path("role"), f"must be one of {', '.join(_ROLES)}, not {quote(role)}")
    for name in ("audio", "function_call"):
        if name in fields:
            raise FieldError(fields.path(name), "is not supported")
    message: Json = {"role": _ROLES[role], "content": _content(fields, required=role != "assistant")}
    for name in ("name", "reasoning_content", "tool_call_id"):
        if value := fields.get(name, str):
            message[name] = value
    if calls := fields.items("tool_calls", limits.TOOLS):
        message["tool_calls"] = [_tool_call(Fields(value, path)) for path, value in calls]
    return message


def _content(message: Fields, required: bool) -> str:
    if type(message.values.get("content")) is not list:
        return message.need("content", str) if required else message.get("content", str, "")
    texts = []
    for path, value in message.items("content", limits.MESSAGES):
        part = Fields(value, path)
        if (kind := part.need("type", str)) != "text":
            raise FieldError(part.path("type"), f"only text parts are supported, not {quote(kind)}")
        texts.append(part.need("text", str))
    return "\n".join(texts)


def _tool_call(call: Fields) -> Json:
    function = call.child("function")
    arguments = function.values.get("arguments") or {}
    if isinstance(arguments, str):
        # Templates expect a mapping. What a model got wrong, or was cut short, goes back as its text.
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    clean_json(arguments, function.path("arguments"))
    return {
        "id": call.get("id", str, ""),
        "type": "function",
        "function": {"name": function.need("name", str), "arguments": arguments},
    }
