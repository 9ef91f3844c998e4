"""Tokenizers rebuilt from the bare vocabularies that GGUF and APR files hold."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from shardline.workers.checkpoints.gguf_header import Strings
from shardline.workers.checkpoints.word_patterns import WHOLE_WORDS_FIRST, WORD_PATTERNS
from shardline.workers.fields import Fields

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
# The character that stands for each byte in a byte-level vocabulary.
BYTE_ALPHABET = "".join(
    chr(byte if byte in _VISIBLE else 256 + _INVISIBLE.index(byte)) for byte in range(256)
)
_SPACE = "▁"
# These files name one end token at most for each purpose, so the usual others are known by spelling.
_END_SPELLINGS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"),
    *("<|endoftext|>", "<|end_of_text|>", "</s>"),
)
_OVERRIDE = "name the model's original repository with --tokenizer"
_GGUF_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_k": (0, 2**31 - 1),
    "top_p": (1e-9, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1e-3, 1e3),
}


class Kind(IntEnum):
    """GGUF's token types."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4


@dataclass(frozen=True)
class TextSide:
    """What the files say. A token is given by id or by spelling."""

    tokenizer: Tokenizer
    templates: dict[str, str]  # by use: "default", "tool_use"
    bos: int | str | None
    eos: int | str | None
    ends: tuple[int | str, ...] = ()
    adds_bos: bool | None = None  # as the tokenizer itself does, if unset
    sampling: dict[str, float] = field(default_factory=dict)


def sampling_defaults(fields: Fields) -> dict[str, float]:
    """They are only advice, so a value that no request could use is passed over."""
    return {
        key: int(value) if key == "top_k" else value
        for key, (least, most) in _SAMPLING_RANGES.items()
        if type(value := fields.get(key)) in (int, float) and least <= value <= most
    }


def gguf_text_side(metadata: Fields) -> TextSide:
    own = Fields(
        metadata.origin, {k: _listed(v) for k, v in metadata.values.items() if k.startswith("tokenizer.")}
    )
    model, tokens = own.text("tokenizer.ggml.model", "none"), own.items("tokenizer.ggml.tokens", str)
    if model not in ("gpt2", "llama") or not tokens:
        raise own.refuse(
            f"its tokenizer ({model[:40]!r}, {len(tokens)} tokens) is not supported; {_OVERRIDE}"
        )
    kinds = _per_token(own, "tokenizer.ggml.token_type", int, len(tokens)) or _guess_kinds(tokens, set())
    ends = _end_spellings(tokens, kinds)
    for spelling in ends:
        kinds[tokens.index(spelling)] = Kind.CONTROL
    if model == "llama":
        scores = _per_token(own, "tokenizer.ggml.scores", float, len(tokens))
        spaced = own.flag("tokenizer.ggml.add_space_prefix", True)
        tokenizer = _sentencepiece(tokens, kinds, _merges_by_score(tokens, kinds, scores), spaced)
        bos, eos, adds_bos = 1, 2, True
    else:
        pre = own.text("tokenizer.ggml.pre", "")
        tokenizer = _byte_level(own, tokens, kinds, _pairs(own, "tokenizer.ggml.merges"), pre)
        bos, eos, adds_bos = -1, -1, pre in WHOLE_WORDS_FIRST
    templates = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    advice = {key.removeprefix("general.sampling."): value for key, value in metadata.values.items()}
    return TextSide(
        tokenizer,
        {use: own.text(key) for use, key in templates.items() if key in own},
        _token_id(own, "tokenizer.ggml.bos_token_id", bos),
        _token_id(own, "tokenizer.ggml.eos_token_id", eos),
        ends=(*(_token_id(own, f"tokenizer.ggml.{use}_token_id", -1) for use in ("eot", "eom")), *ends),
        adds_bos=own.flag("tokenizer.ggml.add_bos_token", adds_bos),
        sampling=sampling_defaults(
            Fields(own.origin, {_GGUF_SAMPLING.get(k, k): v for k, v in advice.items()})
        ),
    )


def apr_text_side(metadata: Fields) -> TextSide | None:
    """APR gives tokens and merges only. The rest is recognised from them."""
    nested = metadata.section("tokenizer").values if isinstance(metadata.get("tokenizer"), dict) else {}
    own = Fields(
        metadata.origin, {f"tokenizer.{key}": v for key, v in nested.items()} | dict(metadata.values)
    )
    if not (tokens := own.items("tokenizer.vocabulary", str)):
        return None
    merges = _pairs(own, "tokenizer.merges")
    kinds = _guess_kinds(tokens, {left + right for left, right in merges})
    if "<0x0A>" in tokens or _SPACE in tokens:
        scores = _per_token(own, "tokenizer.scores", (int, float), len(tokens))
        tokenizer = _sentencepiece(tokens, kinds, merges or _merges_by_score(tokens, kinds, scores), True)
        adds_bos = True
    else:
        pre = _guess_word_pattern(tokens, own.text("architecture", ""))
        tokenizer, adds_bos = _byte_level(own, tokens, kinds, merges, pre), pre in WHOLE_WORDS_FIRST
    ends = _end_spellings(tokens, kinds)
    bos = next((token for token in ("<|begin_of_text|>", "<s>") if adds_bos and token in tokens), None)
    return TextSide(
        tokenizer,
        {"default": own.text("chat_template")} if "chat_template" in own else {},
        _token_id(own, "tokenizer.bos_token_id", -1) if "tokenizer.bos_token_id" in own else bos,
        _token_id(own, "tokenizer.eos_token_id", -1)
        if "tokenizer.eos_token_id" in own
        else next(iter(ends), None),
        ends,
        adds_bos,
    )


def _listed(value: Any) -> Any:
    if isinstance(value, Strings):
        return value.decode()
    return value.tolist() if isinstance(value, np.ndarray) else value


def _token_id(own: Fields, key: str, default: int) -> int:
    return own.typed(key, (int,), "a token id", default)


def _per_token(own: Fields, key: str, kind: Any, count: int) -> list[Any]:
    if len(values := own.items(key, kind)) not in (0, count):
        raise own.refuse(f"{key} has {len(values)} items for {count} tokens")
    return values


def _pairs(own: Fields, key: str) -> list[tuple[str, str]]:
    merges = (merge.split(" ") if isinstance(merge, str) else merge for merge in own.items(key, object))
    try:
        return [(left + "", right + "") for left, right in merges]
    except (TypeError, ValueError):
        raise own.refuse(f"{key} must hold pairs of tokens") from None


def _end_spellings(tokens: list[str], kinds: list[int]) -> tuple[str, ...]:
    marked = {token for token, kind in zip(tokens, kinds, strict=True) if kind != Kind.NORMAL or "|" in token}
    return tuple(spelling for spelling in _END_SPELLINGS if spelling in marked)


def _guess_kinds(tokens: list[str], merged: set[str]) -> list[int]:
    """A bracketed name that no merge makes was added to the vocabulary by hand."""

    def kind(token: str) -> Kind:
        if token in merged or not re.fullmatch(r"<(?!0x..>)\S*[^\W_]\S*>|\[/?[A-Z_]{3,}\]", token):
            return Kind.NORMAL
        if token == "<unk>":
            return Kind.UNKNOWN
        return (
            Kind.USER_DEFINED if re.fullmatch("</?(think|tool_call|tool_response)>", token) else Kind.CONTROL
        )

    return [kind(token) for token in tokens]


def _guess_word_pattern(tokens: list[str], architecture: str) -> str:
    if architecture.lower().startswith("qwen") or "<|vision_pad|>" in tokens:
        return "qwen2"
    if "<|begin_of_text|>" in tokens:
        return "llama-bpe"
    if "[INST]" in tokens:
        return "tekken"
    return "gpt-2" if "00" in tokens else "smollm"


def _merges_by_score(tokens: list[str], kinds: list[int], scores: Sequence[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best-scoring token, the leftmost among equals.

    As ranked merges that is every split of every token, best first. Equal scores occur among runs of
    spaces, where preferring the longer left side grows the leftmost run first.
    """
    known = set(tokens)
    # A file converted without tokenizer.model has one placeholder for all. Training gave ids in the order
    # of the scores, but for the runs of spaces.
    if len({score for score, kind in zip(scores, kinds, strict=False) if kind == Kind.NORMAL}) < 2:
        scores = [-index if token.strip(_SPACE) else -len(tokens) for index, token in enumerate(tokens)]
    ranked = sorted(
        (-scores[index], -cut, token[:cut], token[cut:])
        for index, token in enumerate(tokens)
        if kinds[index] == Kind.NORMAL and len(token) < 256
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    )
    return [(left, right) for _, _, left, right in ranked]


def _ids(tokens: list[str]) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens)}


def _with_added(tokenizer: Tokenizer, tokens: list[str], kinds: list[int]) -> Tokenizer:
    tokenizer.add_tokens(
        [
            AddedToken(token, special=kind != Kind.USER_DEFINED, normalized=False)
            for token, kind in zip(tokens, kinds, strict=True)
            if token and Kind.UNKNOWN <= kind <= Kind.USER_DEFINED
        ]
    )
    return tokenizer


def _sentencepiece(
    tokens: list[str], kinds: list[int], merges: list[tuple[str, str]], spaced: bool
) -> Tokenizer:
    unknown = tokens[kinds.index(Kind.UNKNOWN)] if Kind.UNKNOWN in kinds else None
    tokenizer = Tokenizer(
        models.BPE(_ids(tokens), merges, unk_token=unknown, byte_fallback="<0x0A>" in tokens)
    )
    prefix = [normalizers.Prepend(_SPACE)] if spaced else []
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", start=int(spaced))])
    return _with_added(tokenizer, tokens, kinds)


def _byte_level(
    own: Fields, tokens: list[str], kinds: list[int], merges: list[tuple[str, str]], pre: str
) -> Tokenizer:
    if pre not in WORD_PATTERNS:
        raise own.refuse(f"the pre-tokenizer {pre[:40]!r} is not one that is known here; {_OVERRIDE}")
    if not merges:
        raise own.refuse(f"the tokenizer has no merges; {_OVERRIDE}")
    tokenizer = Tokenizer(
        models.BPE(_ids(tokens), merges, ignore_merges=pre in WHOLE_WORDS_FIRST, byte_level=True)
    )
    splits = [pre_tokenizers.Split(Regex(pattern)) for pattern in WORD_PATTERNS[pre]]
    tokenizer.pre_tokenizer = splits[0] if len(splits) == 1 else pre_tokenizers.Sequence(splits)
    tokenizer.decoder = decoders.ByteLevel()
    return _with_added(tokenizer, tokens, kinds)
