"""The `fair` and `completion-first` policies under the same mixed arrivals, with a real model on the CPU.

python benchmarks/scheduling.py [--json]

Prompts are short, medium and long, and share no prefix. They arrive at random, at a rate set from the
measured speed of this machine so that reading prompts takes `--load` of its time.
"""

import argparse
import asyncio
import json
import os
import time
from contextlib import closing
from typing import get_args

import numpy as np
from routed import MODEL, prose, routed

from shardline.cluster.routing.client import RouterClient
from shardline.cluster.tokens import SamplingParams, TokenRequest
from shardline.config.engine import ModelSource, SchedulingPolicy
from shardline.config.kv import KvSettings
from shardline.workers.checkpoints import open_checkpoint
from shardline.workers.stage import StageSpec

MIX = (48, 48, 48, 48, 48, 48, 512, 512, 512, 2048)  # prompt lengths
SHORT = min(MIX)


async def token_times(
    client: RouterClient, scope: int, prompt: tuple[int, ...], tokens: int, delay: float = 0
) -> np.ndarray:
    """Seconds from the request's arrival to each of its events."""
    await asyncio.sleep(delay)
    request = TokenRequest("bench", prompt, tokens, SamplingParams(0, 0.0), scope=str(scope).encode())
    started = time.perf_counter()
    with closing(client.generate(1, request)) as stream:
        return np.array([time.perf_counter() - started async for _ in stream])


async def compare(options: argparse.Namespace) -> dict[str, dict[str, float]]:
    source = ModelSource(options.model)
    layers = (0, open_checkpoint(source).architecture.layer_count)
    spec = StageSpec(source, layers, "cpu", options.threads, "q8_0", KvSettings(memory=1 << 30), 4096)
    text, random = prose(source), np.random.default_rng(options.seed)
    lengths = random.permutation(np.resize(MIX, options.requests))
    arrivals = np.sort(random.random(options.requests)) * lengths.sum() / options.load  # in prompt tokens
    token_seconds, results = None, {}
    for policy in get_args(SchedulingPolicy):
        async with routed(spec, policy) as (_, client):
            await token_times(client, -1, text[:64], 2)
            (seconds,) = await token_times(client, -2, text[:1024], 1)
            token_seconds = token_seconds or seconds / 1024
            started = time.perf_counter()
            replies = await asyncio.gather(
                *(
                    token_times(client, i, text[:length], options.tokens, arrival * token_seconds)
                    for i, (length, arrival) in enumerate(zip(lengths, arrivals, strict=True))
                )
            )
            seconds = time.perf_counter() - started
        first = np.array([times[0] for times in replies])
        results[policy] = {
            "first_token_mean_s": first.mean(),
            "first_token_p95_s": np.quantile(first, 0.95),
            "short_first_token_max_s": first[lengths == SHORT].max(),
            "gap_p99_s": np.quantile(np.concatenate([np.diff(times) for times in replies]), 0.99),
            "request_mean_s": np.mean([times[-1] for times in replies]),
            "whole_job_s": seconds,
        }
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--requests", type=int, default=80)
    parser.add_argument("--tokens", type=int, default=32, help="in each reply")
    parser.add_argument("--load", type=float, default=0.7)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    results = asyncio.run(compare(options))
    if options.json:
        print(json.dumps(results))
        return
    print(" " * 24, *(f"{policy:>17}" for policy in results))
    for name in results["fair"]:
        print(f"{name:24}", *(f"{figures[name]:17.3f}" for figures in results.values()))


if __name__ == "__main__":
    main()
