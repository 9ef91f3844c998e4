"""Typed reads from a model's metadata, which may hold anything."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardline.config.errors import SetupError


@dataclass(frozen=True)
class Fields:
    """A null counts as missing. A missing key with no default, or a bad value, raises SetupError."""

    origin: str  # the file, for messages
    values: Mapping[str, Any]

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if key in self else default

    def refuse(self, reason: str) -> SetupError:
        return SetupError(f"{self.origin}: {reason}")

    def unsupported(self, key: str) -> SetupError:
        return self.refuse(f"{key} = {reprlib.repr(self.get(key))} is not supported")

    def count(self, key: str, default: int | None = None, most: int = 2**31 - 1) -> int:
        value = self.typed(key, (int, float), "a whole number", default)
        if not (1 <= value <= most and value == int(value)):
            raise self.refuse(f"{key} must be a whole number from 1 to {most}, not {reprlib.repr(value)}")
        return int(value)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.typed(key, (int, float), "a number", default)
        if not 1e-30 < value < 1e30:
            raise self.refuse(f"{key} must be a positive number, not {reprlib.repr(value)}")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        return self.typed(key, (bool,), "true or false", default)

    def text(self, key: str, default: str | None = None) -> str:
        return self.typed(key, (str,), "text", default)

    def items(self, key: str, kind: type) -> list[Any]:
        """A list of one type; empty if missing."""
        values = self.typed(key, (list,), "a list", [])
        if not all(isinstance(value, kind) for value in values):
            raise self.refuse(f"{key} must be a list of {kind.__name__}")
        return values

    def section(self, key: str) -> "Fields":
        return Fields(f"{self.origin}: {key}", self.typed(key, (dict,), "a mapping", {}))

    def typed(self, key: str, kinds: tuple[type, ...], described: str, default: Any) -> Any:
        value = self.get(key, default)
        if value is None:
            raise self.refuse(f"{key} is missing")
        if type(value) not in kinds:
            raise self.refuse(f"{key} must be {described}, not {reprlib.repr(value)}")
        return value
