"""Reading untrusted values by name, so that every refusal names its field."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

from shardline.cluster.gateway.limits import JSON_DEPTH
from shardline.cluster.tokens import Fault, RequestError

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


class FieldError(RequestError):
    def __init__(
        self, field: str, problem: str, fault: Fault = Fault.INVALID_ARGUMENT, code: str = ""
    ) -> None:
        field = quote(field, 200)[1:-1]
        super().__init__(fault, f"{field}: {problem[:1000]}")
        self.field = field
        self.code = code or fault.value  # for the clients that act on OpenAI's error codes


def quote(text: str, limit: int = 80) -> str:
    """A user's text made fit for a message: short, and with nothing unprintable."""
    return repr(text if len(text) <= limit else text[:limit] + "...")


def typed(value: Any, kind: type, path: str) -> Any:
    if type(value) is not kind:
        raise FieldError(path, f"must be {_KINDS[kind]}, not {_KINDS[type(value)]}")
    if isinstance(value, str) and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise FieldError(path, "holds a lone surrogate, which is not valid Unicode") from None
    return value


def number(value: Any, path: str, low: float, high: float) -> float:
    if type(value) is not int:
        typed(value, float, path)
    if not low <= value <= high:
        raise FieldError(path, f"must be from {low:g} to {high:g}, not {str(value)[:24]}")
    return float(value)


def integer(value: Any, path: str, low: int, high: int) -> int:
    if type(value) is float and value.is_integer():
        value = int(value)
    if not low <= typed(value, int, path) <= high:
        raise FieldError(path, f"must be from {low} to {high}, not {str(value)[:24]}")
    return value


def token_ids(values: Any, path: str, vocabulary: int) -> tuple[int, ...]:
    for index, value in enumerate(typed(values, list, path)):
        if type(value) is not int or not 0 <= value < vocabulary:
            integer(typed(value, int, f"{path}[{index}]"), f"{path}[{index}]", 0, vocabulary - 1)
    return tuple(values)


def parse_json(text: str | bytes, path: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise FieldError(path, "is nested too deeply") from None
    except ValueError as error:
        raise FieldError(path, f"is not valid JSON: {error}") from None


def clean_json(value: Any, path: str, depth: int = 0) -> Any:
    """Check that a parsed value is one that strict JSON can hold."""
    if depth > JSON_DEPTH:
        raise FieldError(path, f"is nested more than {JSON_DEPTH} deep")
    if isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            clean_json(item, path, depth + 1)
    elif isinstance(value, str):
        typed(value, str, path)
    elif isinstance(value, float) and not math.isfinite(value):
        raise FieldError(path, f"holds {value}, which is not a JSON number")
    return value


class Fields:
    """An object's members. A null member is a missing one, and a missing one reads as the default."""

    def __init__(self, values: Any, path: str = "") -> None:
        self.values: Mapping[str, Any] = {
            name: value for name, value in typed(values, dict, path or "body").items() if value is not None
        }
        self._prefix = f"{path}." if path else ""

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def path(self, name: str) -> str:
        return self._prefix + name

    def only(self, names: Collection[str]) -> None:
        for name in self.values:
            if name not in names:
                raise FieldError(self.path(name), "is not supported")

    def get(self, name: str, kind: type, default: Any = None) -> Any:
        return typed(self.values[name], kind, self.path(name)) if name in self.values else default

    def need(self, name: str, kind: type) -> Any:
        if name not in self.values:
            raise FieldError(self.path(name), "is required")
        return self.get(name, kind)

    def child(self, name: str) -> "Fields":
        return Fields(self.need(name, dict), self.path(name))

    def number(self, name: str, low: float, high: float, default: Any = None) -> Any:
        return number(self.values[name], self.path(name), low, high) if name in self.values else default

    def integer(self, name: str, low: int, high: int, default: Any = None) -> Any:
        return integer(self.values[name], self.path(name), low, high) if name in self.values else default

    def items(self, name: str, limit: int, alone: type | None = None) -> list[tuple[str, Any]]:
        """A list's items with their paths. A value of the type `alone` stands for a list of one."""
        if type(self.values.get(name)) is alone:
            return [(self.path(name), self.values[name])]
        values = self.get(name, list, [])
        if len(values) > limit:
            raise FieldError(self.path(name), f"has {len(values)} items; the limit is {limit}")
        return [(f"{self.path(name)}[{index}]", value) for index, value in enumerate(values)]

    def json(self, name: str, kind: type, limit: int) -> Any:
        """A JSON value of bounded size, given as itself or as its text."""
        if name not in self.values:
            return None
        path, value = self.path(name), self.values[name]
        if isinstance(value, str):
            value = parse_json(value, path)
        try:
            size = len(json.dumps(typed(value, kind, path), ensure_ascii=False).encode(errors="replace"))
        except RecursionError:
            raise FieldError(path, "is nested too deeply") from None
        if size > limit:
            raise FieldError(path, f"is {size} bytes of JSON; the limit is {limit}")
        return clean_json(value, path)
