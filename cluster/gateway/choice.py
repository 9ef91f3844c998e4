"""One choice of a request: its tokens come in, and chunks of text, reasoning and tool calls go out."""

from collections.abc import Sequence
from typing import Any

from shardline.client import shardline_pb2 as pb
from shardline.cluster.gateway.detokenize import Detokenizer
from shardline.cluster.gateway.markup import Markup
from shardline.cluster.gateway.text import ModelText
from shardline.cluster.routing.dry import DryTally
from shardline.cluster.tokens import Logprob, TokenEvent, TokenRequest


class Choice:
    """All that it gives out follows from its tokens, so replaying them on any gateway resumes it exactly."""

    def __init__(
        self,
        index: int,
        request: TokenRequest,
        text: ModelText,
        detokenizer: Detokenizer,
        markup: Markup | None,
    ) -> None:
        self.index = index
        self.request = request
        self.tokens: list[int] = []
        self.finish: str | None = None
        self._text = text
        self._detokenizer = detokenizer
        self._markup = markup
        self._stop_ids = frozenset(request.stop_ids)
        dry = request.sampling.dry
        self._dry = DryTally(dry, request.prompt[-dry.window :]) if dry else None
        self._taken = 0
        self._unsent = ""
        self._logprobs: list[Logprob] = []
        self._prompt_logprobs: Sequence[Logprob] = ()

    def feed(self, event: TokenEvent) -> None:
        """Take in tokens up to the one that ends the choice, if any does."""
        tokens, pieces, detokenizer, markup = self.tokens, self._text.pieces, self._detokenizer, self._markup
        before = len(tokens)
        for token in event.tokens:
            tokens.append(token)
            if token in self._stop_ids:
                self.finish = "stop"
                break
            text = detokenizer.add(pieces[token])
            if markup:
                markup.add(text)
            else:
                self._unsent += text
            if detokenizer.stopped or (markup and markup.done):
                self.finish = "stop"
                break
        else:
            self.finish = event.finish or ("length" if len(tokens) >= self.request.max_tokens else None)
        if event.logprobs:
            self._logprobs += event.logprobs[: len(tokens) - before]
        if event.prompt_logprobs:
            self._prompt_logprobs = event.prompt_logprobs
        if self._dry:
            self._dry.extend(tokens[before:])
        if self.finish and markup:
            markup.add(detokenizer.flush(), last=True)
            if markup.calls and self.finish == "stop":
                self.finish = "tool_calls"
        elif self.finish:
            self._unsent += detokenizer.flush()

    def take(self) -> pb.Chunk:
        """Everything since the last chunk."""
        tokens = self.tokens[self._taken :]
        self._taken += len(tokens)
        chunk = pb.Chunk(index=self.index, text=self._unsent, token_ids=tokens)
        self._unsent = ""
        if self._markup:
            parts = self._markup.take()
            chunk.text, chunk.reasoning_content = parts.content, parts.reasoning
            for call in parts.calls:
                call_id = call.name and f"call_{self.request.request_id[:16]}_{self.index}_{call.index}"
                chunk.tool_calls.add(index=call.index, id=call_id, name=call.name, arguments=call.arguments)
        if self._logprobs:
            self._describe(chunk.logprobs, tokens, self._logprobs)
            self._logprobs = []
        if self._prompt_logprobs:
            self._describe(chunk.prompt_logprobs, self.request.prompt[1:], self._prompt_logprobs)
            self._prompt_logprobs = ()
        if self.finish:
            chunk.finish_reason = self.finish
            if self._dry:
                chunk.dry.CopyFrom(pb.DryStats(**vars(self._dry.stats)))
        return chunk

    def _describe(self, into: Any, tokens: Sequence[int], logprobs: Sequence[Logprob]) -> None:
        names = self._text.names
        for token, entry in zip(tokens, logprobs, strict=True):
            top = into.add(token_id=token, token=names[token], logprob=_finite(entry.logprob)).top
            for other, logprob in entry.top:
                top.add(token_id=other, token=names[other], logprob=_finite(logprob))


def _finite(logprob: float) -> float:
    """JSON has no infinity, so an impossible token gets the figure that OpenAI's API gives it."""
    return logprob if logprob > -9999 else -9999.0
