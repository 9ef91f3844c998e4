"""A model's text side: its tokenizer, control tokens, chat template, end tokens and sampling defaults."""

import copy
import itertools
import json
import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, CompiledTokenizer, normalizers

from shardline.config.engine import ModelSource
from shardline.config.errors import SetupError
from shardline.workers.checkpoints.locate import locate
from shardline.workers.checkpoints.text_files import read_text_side
from shardline.workers.checkpoints.vocabularies import BYTE_ALPHABET, TextSide

# Unicode noncharacters, which no other text holds in this order.
_SHIELD = "".join(chr(0xFDD0 + secrets.randbelow(32)) for _ in range(10))
_UNMERGEABLE = "\U0010fffe"  # a noncharacter too, so no token joins it to what follows
# Role markers that their files do not call special. DeepSeek's have full-width bars; the last are Mistral's.
_CONTROL_SPELLING = re.compile(
    r"<\|\w+\|>|<\uff5c\S+\uff5c>|\[/?(INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_RESULTS|TOOL_CALLS)\]"
)
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_FROM_ALPHABET = str.maketrans(dict(zip(BYTE_ALPHABET, map(chr, range(256)), strict=True)))


class TextModel:
    """Immutable, and safe to share among threads. Encoding releases the GIL."""

    def __init__(self, side: TextSide) -> None:
        self._tokenizer = side.tokenizer
        self._tokenizer.padding = self._tokenizer.truncation = None
        self._compiled = self._tokenizer.compile()
        self._added = self._compiled.added_tokens
        self._names = {index: name for name, index in self._compiled.get_vocab().items()}
        self.size = max(self._names, default=-1) + 1  # ids are below this; the model may have more rows
        self.chat_template: str | None = side.templates.get("default")
        self.tool_template: str | None = side.templates.get(
            "tool_use"
        )  # for requests with tools, if it has one
        self.bos_id, self.eos_id = (self._find(token) for token in (side.bos, side.eos))
        self.bos_token, self.eos_token = (
            "" if index is None else self._names[index] for index in (self.bos_id, self.eos_id)
        )
        ends = (self._find(token) for token in (side.eos, *side.ends))
        self.end_ids: tuple[int, ...] = tuple(dict.fromkeys(index for index in ends if index is not None))
        # Those of temperature, top_k, top_p, min_p and repetition_penalty that the model's authors set.
        self.sampling_defaults: Mapping[str, float] = side.sampling
        # By spelling. They are markup, never a reply's text. Added tokens such as <think> are plain text.
        self.control_tokens: Mapping[str, int] = {
            token.content: index
            for index, token in self._added.items()
            if token.special or _CONTROL_SPELLING.fullmatch(token.content) or index in self.end_ids
        }
        self.control_ids = frozenset(self.control_tokens.values())
        self.adds_bos = self.bos_id is not None and (
            self._compiled.encode("").ids[:1] == [self.bos_id] if side.adds_bos is None else side.adds_bos
        )

    def _find(self, token: int | str | None) -> int | None:
        if isinstance(token, str):
            return self._compiled.token_to_id(token)
        return token if token in self._names else None

    def encode(
        self, text: str, *, control: bool = True, bos: bool = True, continues: bool = False
    ) -> list[int]:
        """Token ids.

        With `control`, spellings of control tokens become those tokens, unless shielded. With `bos`, the ids
        start with exactly one BOS if the model uses one. Text that `continues` other text gets no BOS, and
        not the leading space that SentencePiece adds.
        """
        if not control:
            text = self.shield(text)
        if continues:
            # SentencePiece marks the start of the text, so let something else be the start.
            lead = _UNMERGEABLE if self.strips_leading_space else ""
            return self._ids(lead + text)[len(self._ids(lead)) :]
        ids = self._ids(text)
        if bos and self.adds_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        return ids

    def _ids(self, text: str) -> list[int]:
        compiled = self._unshielding if _SHIELD in text else self._compiled
        return compiled.encode(text, add_special_tokens=False).ids

    def shield(self, text: str) -> str:
        """Mark untrusted text so that `encode` finds no control token in it, even once a template holds it.

        The marks go inside control tokens' spellings only, and leave no trace in the ids.
        """
        return self._control_starts.sub(rf"\g<0>{_SHIELD}", text)

    @cached_property
    def _control_starts(self) -> re.Pattern[str]:
        words = sorted(word for word in self.control_tokens if len(word) > 1)
        groups = itertools.groupby(words, lambda word: word[0])
        starts = (f"{re.escape(first)}(?={_any_of(word[1:] for word in group)})" for first, group in groups)
        return re.compile("|".join(starts) or "(?!)")

    @cached_property
    def _unshielding(self) -> CompiledTokenizer:
        """Control tokens are found before normalizing, so a normalizer can safely take the marks out."""
        tokenizer = copy.deepcopy(self._tokenizer)
        rest = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(_SHIELD, ""), *rest])
        controls = (self._added[index] for index in self.control_ids)
        tokenizer.add_tokens(
            [
                AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, special=True)
                for t in controls
                if t.normalized
            ]
        )
        return tokenizer.compile()

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """What each id adds to a text. A control token gives its spelling, and an unused id nothing."""
        spell = _byte_level_bytes if "ByteLevel" in self._decoder_steps else _piece_bytes
        found = [spell(self._names.get(index, "")) for index in range(self.size)]
        for index, token in self._added.items():
            if index in self.control_ids or spell is _byte_level_bytes:
                found[index] = token.content.encode()
        return found

    @cached_property
    def strips_leading_space(self) -> bool:
        """Whether encoding puts a space before the text, which decoding must drop from the very start."""
        steps = self._decoder_steps
        metaspace = "Metaspace" in steps and steps["Metaspace"].get("prepend_scheme") != "never"
        return metaspace or bool(steps.get("Strip", {}).get("start"))

    @cached_property
    def _decoder_steps(self) -> dict[str, dict[str, Any]]:
        decoder = self._tokenizer.decoder
        state = {} if decoder is None else json.loads(decoder.__getstate__())
        return {step.get("type"): step for step in state.get("decoders", [state])}

    def decode(self, ids: Iterable[int], *, control: bool = False) -> str:
        """A whole text. Control tokens are left out unless asked for."""
        kept = (i for i in ids if 0 <= i < self.size and (control or i not in self.control_ids))
        text = b"".join(self.token_bytes[index] for index in kept).decode(errors="replace")
        return text.removeprefix(" ") if self.strips_leading_space else text


def load_tokenizer(source: ModelSource) -> TextModel:
    """The model's own text side, or the one that `source.tokenizer` names. Downloads no weights."""
    location = locate(source.tokenizer) if source.tokenizer else locate(source.model, source.pin)
    try:
        return TextModel(read_text_side(location, overriding=bool(source.tokenizer)))
    except ValueError as error:  # from the tokenizers library
        raise SetupError(f"{location.name}: the tokenizer is invalid: {str(error)[:300]}") from None


def _any_of(sorted_words: Iterable[str]) -> str:
    """A pattern that branches as a trie does, so that a thousand words cost no more than one."""
    words = list(sorted_words)
    if len(words) == 1 or not words[0]:
        return re.escape(words[0])
    groups = itertools.groupby(words, lambda word: word[0])
    branches = (re.escape(first) + _any_of(word[1:] for word in group) for first, group in groups)
    return f"(?:{'|'.join(branches)})"


def _byte_level_bytes(name: str) -> bytes:
    try:
        return name.translate(_FROM_ALPHABET).encode("latin-1")
    except UnicodeEncodeError:
        return name.encode()


def _piece_bytes(name: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(name)
    return bytes.fromhex(byte[1]) if byte else name.replace("▁", " ").encode()
