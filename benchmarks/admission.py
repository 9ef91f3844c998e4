"""How many long requests one KV pool really holds at once, under `exact` and under another tier.

python benchmarks/admission.py

More requests are sent than can fit. Each is guided and never given a mask, so once its prompt is read it
stays in the pool. The pool is sized to hold a whole number of them under `exact`, with nothing wasted.
"""

import argparse
import asyncio
import json
import os

from routed import MODEL, prose, routed

from shardline.cluster.tokens import SamplingParams, TokenRequest
from shardline.config.engine import ModelSource
from shardline.config.kv import KvSettings
from shardline.workers.checkpoints import open_checkpoint
from shardline.workers.footprint import Footprint
from shardline.workers.stage import StageSpec

SENT_PER_EXACT = 6
QUIET_SECONDS = 10


async def admitted(spec: StageSpec, requests: int) -> dict[str, float]:
    text, length = prose(spec.source), spec.max_context - 1
    async with routed(spec, "completion-first") as (router, client):
        for index in range(requests):
            start = index * length % (len(text) - length)
            prompt, scope = text[start : start + length], str(index).encode()
            client.generate(1, TokenRequest("bench", prompt, 1, SamplingParams(0), guided=True, scope=scope))
        before, stats = None, router.stats()
        while stats != before:
            await asyncio.sleep(QUIET_SECONDS)
            before, stats = stats, router.stats()
    replica, totals = stats.replicas["0"], stats.revisions[1]
    assert totals.computed_tokens >= replica.running * (length - 1), "some prompt was still being read"
    return {
        "requests": replica.running,
        "tokens": replica.running * spec.max_context,
        "preemptions": totals.preemptions,
        "pool_share_used": round(replica.kv_bytes_used[0] / replica.kv_bytes_total[0], 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--kv", default="balanced", choices=["strict", "balanced", "aggressive"])
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--exact-requests", type=int, default=6, help="how many the pool holds under exact")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()

    source = ModelSource(options.model)
    checkpoint = open_checkpoint(source)
    layers = (0, checkpoint.architecture.layer_count)
    footprint = Footprint.of(checkpoint, "q8_0", KvSettings("exact"))
    memory = footprint.kv_bytes(layers, options.exact_requests * options.context)
    results = {}
    for tier in ("exact", options.kv):
        kv = KvSettings(tier, memory)
        spec = StageSpec(source, layers, "cpu", options.threads, "q8_0", kv, options.context)
        results[tier] = asyncio.run(admitted(spec, SENT_PER_EXACT * options.exact_requests))
    ratio = round(results[options.kv]["tokens"] / results["exact"]["tokens"], 2)
    print(json.dumps({"kv_memory": memory, **results, "ratio": ratio}))


if __name__ == "__main__":
    main()
