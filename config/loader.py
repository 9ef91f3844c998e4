"""Rollouts from files and command-line options, with messages that name the key and suggest a fix."""

import difflib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from shardline.config.documents import read_documents
from shardline.config.errors import SetupError
from shardline.config.rollout import KeyedError, Kv, Rollout, Section

_S = TypeVar("_S", bound=Section)
_MAX_PROBLEMS = 5
_EXPECTED = {
    "model_type": "must be a mapping of `key: value` lines",
    "tuple_type": "must be a list",
    "string_type": "must be text",
    "int_type": "must be a whole number",
    "int_parsing": "must be a whole number",
    "float_type": "must be a number",
    "float_parsing": "must be a number",
    "bool_type": "must be true or false",
    "bool_parsing": "must be true or false",
}


def load_rollouts(file: str, data: bytes) -> tuple[Rollout, ...]:
    """The rollouts in a YAML file, one for each document. Raises SetupError with `file:line: key: problem`.

    A relative path in `model` or `tokenizer` starts at the folder of `file`.
    """
    rollouts: dict[str, Rollout] = {}
    for document in read_documents(file, data):
        rollout = _validate(Rollout, document.content, document.locate)
        if rollout.name in rollouts:
            raise SetupError(f"{document.locate('name')}: {rollout.name!r} is used twice; rename one")
        rollouts[rollout.name] = _anchored(rollout, Path(file).parent)
    if not rollouts:
        raise SetupError(f"{file}: holds no rollout; it needs at least `name:` and `model:`")
    return tuple(rollouts.values())


def load_kv(file: str, data: bytes) -> Kv:
    """KV settings from a YAML file that holds a rollout's `kv` section, with or without the `kv:` line."""
    documents = read_documents(file, data)
    if len(documents) != 1:
        raise SetupError(f"{file}: must hold one document with `policies:`, not {len(documents)}")
    document = documents[0]
    if isinstance(document.content, dict) and list(document.content) == ["kv"]:
        return _validate(Kv, document.content["kv"], lambda key: document.locate(f"kv.{key}".rstrip(".")))
    return _validate(Kv, document.content, document.locate)


def rollout_from_options(model: str, name: str | None = None, **keys: Any) -> Rollout:
    """A rollout from a file's keys given as options; None leaves a key unset. Messages name the option.

    The name defaults to a hub model's id, or to the last part of a path.
    """
    if "kv" in keys and isinstance(keys["kv"], Mapping):
        keys["kv"] = _given(keys["kv"])
    path = _as_path(model, Path())
    default_name = Path(path).name if os.path.isabs(path) else model
    content = {"model": model, "name": name or default_name[:255] or "model", **_given(keys)}
    return _anchored(_validate(Rollout, content, _option), Path())


def locate_in_file(file: str, data: bytes, refusal: str) -> str:
    """Put `file:line` before a cluster's refusal that starts with a rollout's key."""
    if not (key := _leading_key(refusal)):
        return refusal
    documents = read_documents(file, data)
    named = [each for each in documents if refusal.endswith(f"(in {each.content['name']})")] or documents
    return named[0].locate(key) + refusal.removeprefix(key) if len(named) == 1 else f"{file}: {refusal}"


def locate_in_options(refusal: str) -> str:
    """Spell the key that starts a cluster's refusal as its option."""
    if not (key := _leading_key(refusal)) or key.startswith(("kv.policies", "kv.window", "strategy")):
        return refusal
    return refusal.removeprefix("model: ") if key == "model" else _option(key) + refusal.removeprefix(key)


def _leading_key(message: str) -> str | None:
    found = re.match(r"(([a-z_]+)[\w.\[\]]*): (?!revision \d)", message)
    return found[1] if found and found[2] in Rollout.model_fields else None


def _given(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}


def _option(key: str) -> str:
    key = {"kv.tier": "kv", "replicas.min": "replicas", "replicas.max": "replicas"}.get(key, key)
    return "MODEL" if key == "model" else "--" + re.sub("[._]", "-", key)


def _anchored(rollout: Rollout, folder: Path) -> Rollout:
    """Stages have working folders of their own, and a stored rollout outlives this one."""
    tokenizer = rollout.tokenizer and _as_path(rollout.tokenizer, folder)
    return rollout.model_copy(update={"model": _as_path(rollout.model, folder), "tokenizer": tokenizer})


def _as_path(model: str, folder: Path) -> str:
    path = folder / os.path.expanduser(model)
    tagged = model.rpartition(":")[0]  # as in FOLDER:Q8_0
    exists = (model != "" and os.path.exists(path)) or (tagged != "" and os.path.isdir(folder / tagged))
    is_path = exists or model.startswith(("/", ".", "~"))
    return os.path.abspath(path) if is_path else model


def _validate(section: type[_S], content: Any, locate: Callable[[str], str]) -> _S:
    try:
        return section.model_validate(content)
    except ValidationError as failure:
        # A misspelt key is also a missing one, and a list of bad items too short: report the cause first.
        errors = sorted(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
    lines: dict[str, str] = {}
    for error in errors[:_MAX_PROBLEMS]:
        key, problem = _explain(section, content, error)
        if not lines or error["type"] not in ("missing", "too_short"):
            lines.setdefault(key, f"{locate(key)}: {problem}")
    raise SetupError("\n".join(lines.values()))


def _explain(root: type[Section], content: Any, error: ErrorDetails) -> tuple[str, str]:
    """The path of the key at fault, and what is wrong with it."""
    kind, given, context = error["type"], error["input"], error.get("ctx", {})
    location = error["loc"]
    if location[:2] == ("placement", 0) and isinstance(content["placement"][0], dict):
        location = ("placement", *location[2:])  # one list of stages stands for a list of such lists
    key = _path(content, location)
    if isinstance(cause := context.get("error"), KeyedError):
        return f"{key}.{cause.key}".lstrip("."), str(cause)
    if kind == "value_error":
        return key, str(cause)
    if kind == "extra_forbidden":
        return key, f"unknown key; {_suggest_key(root, error['loc'])}"
    if kind == "missing":
        return key, "is required; add it"
    expected = _EXPECTED.get(kind) or re.sub(r"^\w+ should", "must", error["msg"])
    expected = expected.replace(" after validation", "")
    if kind.startswith(("too_", "string_too_")):
        return key, expected
    shown = {dict: "a mapping", list: "a list", type(None): "empty"}.get(type(given)) or f"{given!r:.80}"
    choices = re.findall("'(.+?)'", context.get("expected", ""))
    close = difflib.get_close_matches(shown.strip("'"), choices, 1)
    return key, f"{expected}, not {shown}" + (f"; did you mean {close[0]}?" if close else "")


def _path(content: Any, location: tuple[int | str, ...]) -> str:
    """The location as the user wrote it: `replicas: 0` has no `min`, although its value has."""
    path = ""
    for part in location:
        if not isinstance(content, dict | list):
            break
        path += f"[{part}]" if isinstance(part, int) else f".{part:.80}"
        content = (content if isinstance(content, dict) else dict(enumerate(content))).get(part)
    return path.removeprefix(".")


def _keys(section: type[Section], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Every key below a section, as (the path of its parent, its name)."""
    for name, field in section.model_fields.items():
        yield prefix, field.alias or name
        inner = field.annotation
        while get_args(inner):
            inner = get_args(inner)[0]
        if isinstance(inner, type) and issubclass(inner, Section):
            yield from _keys(inner, f"{prefix}{name}.")


def _suggest_key(root: type[Section], location: tuple[int | str, ...]) -> str:
    *parents, wrong = (part for part in location if isinstance(part, str))
    here, wrong = "".join(f"{parent}." for parent in parents), wrong[:80].lower()
    keys = list(_keys(root))
    siblings = [name for parent, name in keys if parent == here]
    for parent, name in keys:
        if parent != here and re.sub("[-.]", "_", wrong) in (name, f"{parent}{name}".replace(".", "_")):
            return f"did you mean {name} " + (f"under {parent[:-1]}?" if parent else "at the top level?")
    if close := difflib.get_close_matches(wrong, siblings, 1):
        return f"did you mean {close[0]}?"
    return f"the keys here are {', '.join(siblings)}"
