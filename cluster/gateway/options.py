"""A request's sampling and stopping keywords: checked, with the model's defaults filled in."""

import re
import secrets
from dataclasses import dataclass
from typing import Any

from shardline.cluster.gateway import limits
from shardline.cluster.gateway.fields import FieldError, Fields, integer, number, quote, typed
from shardline.cluster.gateway.text import ModelText
from shardline.cluster.tokens import Dry, SamplingParams

KEYWORDS = frozenset(
    """max_tokens temperature top_k top_p min_p seed stop stop_token_ids ignore_eos n logprobs prompt_logprobs
    logit_bias repetition_penalty presence_penalty frequency_penalty json_schema cache_salt dry_multiplier
    dry_base dry_allowed_length dry_window dry_sequence_breakers dry_breaker_token_ids dry_include_prompt
    """.split()  # noqa: SIM905
)
_LARGE = 2**63 - 1
_LONGEST_DRY_MATCH = 51
# The ranges that `check_early` knows too. -1 is how some clients say "all" for top_k.
_INTEGERS = {"max_tokens": (0, _LARGE), "top_k": (-1, _LARGE), "seed": (-(2**63), 2**64 - 1)}
_NUMBERS = {"temperature": (0, 100), "top_p": (0, 1)}


@dataclass(frozen=True)
class Options:
    sampling: SamplingParams
    seeded: bool
    n: int
    max_tokens: int | None
    stops: tuple[str, ...]
    stop_ids: frozenset[int]  # without the model's end ids
    ignore_eos: bool
    logprobs: int | None
    prompt_logprobs: int | None
    schema: dict[str, Any] | None
    cache_salt: str


def check_early(fields: Fields) -> None:
    """Check the commonest keywords, for a caller that has yet to load the model."""
    _stops(fields)
    for name in _INTEGERS:
        _integer(fields, name)
    for name in _NUMBERS:
        _number(fields, name)


def read_options(fields: Fields, text: ModelText) -> Options:
    stops = _stops(fields)
    # A control token has no text in a reply, so a stop that spells one stops on its id.
    stop_ids = {index for stop in stops if (index := text.tokenizer.control_tokens.get(stop)) is not None}
    salt = fields.get("cache_salt", str, "")
    if len(salt) > limits.NAME_CHARACTERS:
        raise FieldError("cache_salt", f"has {len(salt)} characters; the limit is {limits.NAME_CHARACTERS}")
    return Options(
        sampling=_sampling(fields, text),
        seeded="seed" in fields,
        n=fields.integer("n", 1, limits.CHOICES, 1),
        max_tokens=_integer(fields, "max_tokens"),
        stops=tuple(stop for stop in stops if stop),
        stop_ids=frozenset(stop_ids | _id_set(fields, "stop_token_ids", text)),
        ignore_eos=fields.get("ignore_eos", bool, False),
        logprobs=fields.integer("logprobs", 0, limits.TOP_LOGPROBS),
        prompt_logprobs=fields.integer("prompt_logprobs", 0, limits.TOP_LOGPROBS),
        schema=fields.json("json_schema", dict, limits.SCHEMA_BYTES),
        cache_salt=salt,
    )


def _stops(fields: Fields) -> list[str]:
    return [_short_text(value, path) for path, value in fields.items("stop", limits.STOPS, alone=str)]


def _integer(fields: Fields, name: str, default: float | None = None) -> Any:
    return fields.integer(name, *_INTEGERS[name], default)


def _number(fields: Fields, name: str, default: float | None = None) -> Any:
    return fields.number(name, *_NUMBERS[name], default)


def _sampling(fields: Fields, text: ModelText) -> SamplingParams:
    default = text.tokenizer.sampling_defaults.get
    top_k = _integer(fields, "top_k", default("top_k", 0))
    top_p = _number(fields, "top_p", default("top_p", 1.0))
    return SamplingParams(
        seed=_integer(fields, "seed", secrets.randbits(63)) % 2**64,
        temperature=_number(fields, "temperature", default("temperature", 1.0)),
        top_k=1 if top_p == 0 else int(top_k) if 0 < top_k < text.vocabulary else 0,
        top_p=top_p or 1.0,
        min_p=fields.number("min_p", 0, 1, default("min_p", 0.0)),
        logit_bias=_logit_bias(fields, text),
        repetition_penalty=fields.number("repetition_penalty", 0.01, 100, default("repetition_penalty", 1.0)),
        presence_penalty=fields.number("presence_penalty", -2, 2, 0.0),
        frequency_penalty=fields.number("frequency_penalty", -2, 2, 0.0),
        dry=_dry(fields, text),
    )


def _logit_bias(fields: Fields, text: ModelText) -> tuple[tuple[int, float], ...]:
    given = fields.get("logit_bias", dict, {})
    if len(given) > limits.TOKEN_LIST:
        raise FieldError("logit_bias", f"has {len(given)} entries; the limit is {limits.TOKEN_LIST}")
    biases = {}
    for key, bias in given.items():
        if not (re.fullmatch(r"[0-9]{1,10}", str(key)) and int(key) < text.vocabulary):
            raise FieldError(
                "logit_bias", f"{quote(str(key))} is not a token id from 0 to {text.vocabulary - 1}"
            )
        biases[int(key)] = number(bias, f"logit_bias[{key}]", -100, 100)
    return tuple(sorted(biases.items()))


def _dry(fields: Fields, text: ModelText) -> Dry | None:
    breakers = _id_set(fields, "dry_breaker_token_ids", text)
    strings = []
    for path, value in fields.items("dry_sequence_breakers", limits.TOKEN_LIST, alone=str):
        if type(value) is int:
            breakers.add(integer(value, path, 0, text.vocabulary - 1))
        elif _short_text(value, path):
            strings.append(value)
    if len(strings) > limits.STOPS:
        raise FieldError("dry_sequence_breakers", f"has {len(strings)} strings; the limit is {limits.STOPS}")
    window = fields.integer("dry_window", 1, _LARGE, Dry.window)
    multiplier = fields.number("dry_multiplier", 0, 1e6, 0.0)
    base = fields.number("dry_base", 1, 1e30, Dry.base)
    allowed = fields.integer("dry_allowed_length", 1, _LONGEST_DRY_MATCH, Dry.allowed_length)
    include_prompt = fields.get("dry_include_prompt", bool, False)
    if not multiplier:
        return None
    breakers.update(*map(text.tokens_containing, strings))
    return Dry(multiplier, base, allowed, window, tuple(sorted(breakers)), include_prompt)


def _id_set(fields: Fields, name: str, text: ModelText) -> set[int]:
    items = fields.items(name, limits.TOKEN_LIST)
    return {integer(value, path, 0, text.vocabulary - 1) for path, value in items}


def _short_text(value: Any, path: str) -> str:
    if len(typed(value, str, path)) > limits.STOP_CHARACTERS:
        raise FieldError(path, f"has {len(value)} characters; the limit is {limits.STOP_CHARACTERS}")
    return value
