"""A revision's loss on a probe text, measured through its router as any request would be."""

import asyncio
from importlib.resources import files

from shardline.cluster.control.records import RevisionRecord
from shardline.cluster.routing.client import RouterClient
from shardline.cluster.tokens import SamplingParams, TokenRequest
from shardline.config.errors import SetupError
from shardline.workers.tokenizer import load_tokenizer

_WINDOW_TOKENS = 1024
_WARMING_TOKENS = 2  # generated after each window, so that decoding has run too before users arrive
_SCOPE = b"probe"


async def loss_per_byte(router: RouterClient, record: RevisionRecord, text: str | None) -> float:
    """In nats. Bytes mean the same to every tokenizer, as tokens do not."""
    tokenizer = await asyncio.to_thread(load_tokenizer, record.source)
    tokens = tokenizer.encode(text or files(__package__).joinpath("probe.txt").read_text(), control=False)
    size = max(2, min(_WINDOW_TOKENS, record.max_context - _WARMING_TOKENS))
    loss, scored = 0.0, 0
    for window in (tuple(tokens[start : start + size]) for start in range(0, len(tokens) - 1, size)):
        generated = min(_WARMING_TOKENS, record.max_context - len(window))
        greedy = SamplingParams(seed=0, temperature=0)
        request = TokenRequest("probe", window, generated, greedy, prompt_logprobs=0, scope=_SCOPE)
        stream = router.generate(record.number, request)
        try:
            async for event in stream:
                loss -= sum(entry.logprob for entry in event.prompt_logprobs)
        finally:
            stream.close()
        scored += sum(len(tokenizer.token_bytes[token]) for token in window[1:])
    if not scored:
        raise SetupError("the probe text has too few tokens")
    return loss / scored
