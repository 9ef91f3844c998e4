"""A tokenizer as a gateway uses it, widened to the model's rows of logits."""

import hashlib
import re
from functools import lru_cache
from typing import TYPE_CHECKING

from shardline.cluster.gateway.fields import FieldError
from shardline.cluster.gateway.markup import TAGS

if TYPE_CHECKING:
    from shardline.workers.tokenizer import TextModel


def too_long(path: str, tokens: int | str, context: int) -> FieldError:
    problem = f"{tokens} tokens leave no room for a reply in the model's context of {context} tokens"
    return FieldError(path, problem, code="context_length_exceeded")


class ModelText:
    def __init__(self, tokenizer: "TextModel", vocabulary: int) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.end_ids = frozenset(index for index in tokenizer.end_ids if index < vocabulary)
        self.spellings = (tokenizer.token_bytes + [b""] * vocabulary)[:vocabulary]
        self.names = [spelling.decode(errors="backslashreplace") for spelling in self.spellings]
        self.digest = hashlib.blake2b(b"\0".join(tokenizer.token_bytes), digest_size=8).hexdigest()
        # What each token adds to a reply: nothing for a control token, unless it is a tag to be parsed.
        self.pieces = list(self.spellings)
        for spelling, index in tokenizer.control_tokens.items():
            if spelling not in TAGS and index < vocabulary:
                self.pieces[index] = b""
        self._by_byte = {piece[0]: index for index, piece in enumerate(self.pieces) if len(piece) == 1}
        self._longest = max(map(len, self.spellings))
        self.tokens_containing = lru_cache(64)(self._tokens_containing)

    def encode_reply(self, text: str) -> list[int]:
        """The tokens with which the model would write this in the middle of a reply."""
        tokens, controls = [], self.tokenizer.control_tokens
        for part in filter(None, re.split(f"({'|'.join(TAGS)})", text)):
            if part in TAGS and part in controls:
                tokens.append(controls[part])
            else:
                tokens += self.tokenizer.encode(part, control=False, continues=True)
        # A tokenizer that normalizes has changed the text, which only single bytes can then spell.
        wanted = text.encode()
        if b"".join(self.pieces[token] for token in tokens) != wanted and {*wanted} <= self._by_byte.keys():
            return [self._by_byte[byte] for byte in wanted]
        return tokens

    def refuse_if_hopeless(self, text: str, path: str, context: int | None) -> None:
        """Spares tokenizing megabytes that cannot fit, however long their tokens."""
        if context is not None and (fewest := len(text) // self._longest) > context:
            raise too_long(path, f"at least {fewest}", context)

    def _tokens_containing(self, text: str) -> tuple[int, ...]:
        wanted = text.encode()
        return tuple(index for index, piece in enumerate(self.pieces) if wanted in piece)
