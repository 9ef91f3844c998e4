"""What HTTP and each sampling feature cost against greedy gRPC streams, on one real server, and how much of
a session's tenth turn is computed. Rows take turns, and each reports its median.

python benchmarks/api_overhead.py [--json]
"""

import argparse
import asyncio
import json
import statistics
import time
import uuid
from typing import Any
from urllib.parse import urlsplit

from served import served

from shardline.client import AsyncClient

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer", "maximum": 120}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
ROWS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "http": {},
    "dry": {"dry_multiplier": 0.8},
    "top_p": {"temperature": 1.0, "top_p": 0.9},
    "logprobs": {"logprobs": 5},
    "schema": {"json_schema": {"type": "array", "items": PERSON, "minItems": 200}},  # longer than any reply
}


async def over_grpc(client: AsyncClient, request: dict[str, Any]) -> int:
    return (await client.stream(**request).reply()).usage.completion_tokens


async def over_http(port: int, request: dict[str, Any]) -> int:
    """A bare client that parses every event, so that the row measures the server and not a client library."""
    body = json.dumps(request | {"stream": True, "stream_options": {"include_usage": True}}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    writer.write(f"{head}Connection: close\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
    events = [json.loads(line[6:]) async for line in reader if line.startswith(b"data: {")]
    writer.close()
    return events[-1]["usage"]["completion_tokens"]


async def tokens_per_second(client: AsyncClient, port: int, row: str, streams: int, tokens: int) -> float:
    base = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "cache_salt": uuid.uuid4().hex}
    requests = [
        {"prompt": f"Guest list {i}, as JSON:", "seed": i, **base, **ROWS[row]} for i in range(streams)
    ]
    started = time.perf_counter()
    counts = await asyncio.gather(
        *(over_http(port, request) if row == "http" else over_grpc(client, request) for request in requests)
    )
    assert counts == [tokens] * streams, f"{row}: a reply ended early"
    return streams * tokens / (time.perf_counter() - started)


async def tenth_turn(client: AsyncClient) -> dict[str, int]:
    session = client.session(uuid.uuid4().hex)
    for turn in range(10):
        held = len(session.token_ids)
        question = {"role": "user", "content": f"Tell me a fact about the number {turn}."}
        usage = (await session.generate(messages=[question], max_tokens=16, temperature=0)).usage
    return {
        "held": held,
        "new": usage.prompt_tokens - held,
        "computed": usage.prompt_tokens - usage.cached_tokens,
    }


async def measure(address: str, port: int, streams: int, tokens: int, rounds: int) -> dict[str, Any]:
    rates: dict[str, list[float]] = {row: [] for row in ROWS}
    async with AsyncClient(address) as client:
        for row in ROWS:
            await tokens_per_second(client, port, row, streams, 4)
        for _ in range(rounds):
            for row in ROWS:
                rates[row].append(await tokens_per_second(client, port, row, streams, tokens))
        session = await tenth_turn(client)
    medians = {row: statistics.median(measured) for row, measured in rates.items()}
    rows = {
        row: {
            "tokens_per_second": round(rate, 1),
            "cost_percent": round(100 - 100 * rate / medians["greedy"], 1),
        }
        for row, rate in medians.items()
    }
    return {"streams": streams, "rows": rows, "tenth_turn": session}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--weights", default="q4_0")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128, help="tokens in each reply")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with served(options.model, "--weights", options.weights) as server:
        port = urlsplit(server.http).port
        figures = asyncio.run(measure(server.grpc, port, options.streams, options.tokens, options.rounds))
    if options.json:
        print(json.dumps(figures))
        return
    print(f"{'row':10}{'tokens/s':>10}{'cost':>8}")
    for name, row in figures["rows"].items():
        print(f"{name:10}{row['tokens_per_second']:10}{row['cost_percent']:7}%")
    print("tenth turn: {held} tokens held, {new} new, {computed} computed".format(**figures["tenth_turn"]))


if __name__ == "__main__":
    main()
