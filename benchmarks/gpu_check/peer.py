"""The same work in plain BF16 PyTorch: flash attention, cuBLAS products, and decodes from a graph."""

import time
from collections.abc import Callable

import torch
from synthetic import Sizes
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

DEVICE = "cuda"


def _random(*shape: int, scale: float = 1.0) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE).mul_(scale)


def _weight(rows: int, columns: int) -> torch.Tensor:
    return _random(rows, columns, scale=columns**-0.5)


@torch.no_grad()
def _seconds(work: Callable[[], object], repeats: int) -> float:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # a capture must follow a warm-up on another stream
        work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    graph.replay()
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(repeats):
        graph.replay()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / repeats


def _attend(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """All are [streams, heads, tokens, size]. In a decode, a group's heads stand in for query tokens."""
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        if queries.shape[2] > 1:
            return functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=True, enable_gqa=True
            )
        grouped = queries.reshape(*keys.shape[:2], -1, keys.shape[3])
        return functional.scaled_dot_product_attention(grouped, keys, values).reshape(queries.shape)


def product_seconds(sizes: Sizes, rows: int, rotated: int) -> float:
    x, weights = _random(rows, sizes.hidden), [_weight(sizes.mlp, sizes.hidden) for _ in range(rotated)]
    return _seconds(lambda: [functional.linear(x, weight) for weight in weights], sizes.repeats) / rotated


def attention_seconds(sizes: Sizes) -> float:
    heads, (streams, context) = sizes.heads, sizes.long
    queries = _random(streams, heads.queries, 1, heads.size)
    keys, values = (_random(streams, heads.kv, context, heads.size) for _ in range(2))
    return _seconds(lambda: _attend(queries, keys, values), sizes.repeats)


class Decoder:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes, heads = sizes, sizes.heads
        queries, kv = heads.queries * heads.size, heads.kv * heads.size
        shapes = [(queries + 2 * kv, sizes.hidden), (sizes.hidden, queries)]
        shapes += [(2 * sizes.mlp, sizes.hidden), (sizes.hidden, sizes.mlp)]
        self.layers = [[_weight(*shape) for shape in shapes] for _ in range(sizes.layers)]
        self.embedding, self.head = (_weight(sizes.vocabulary, sizes.hidden) for _ in range(2))
        self.norm = _random(sizes.hidden, scale=0.1) + 1

    def prompt_seconds(self) -> float:
        return self._step_seconds(1, self.sizes.prompt, self.sizes.prompt)

    def decode_seconds(self, streams: int, context: int) -> float:
        return self._step_seconds(streams, 1, context)

    def _step_seconds(self, streams: int, count: int, context: int) -> float:
        sizes, heads = self.sizes, self.sizes.heads
        caches = [_random(2, streams, heads.kv, context, heads.size) for _ in self.layers]
        tokens = torch.randint(sizes.vocabulary, (streams, count), device=DEVICE)
        angles = torch.arange(context - count, context)[:, None] * torch.from_numpy(heads.frequencies)
        cos, sin = (part.to(DEVICE, torch.bfloat16) for part in (angles.cos(), angles.sin()))

        def normed(x: torch.Tensor) -> torch.Tensor:
            return functional.rms_norm(x, (sizes.hidden,), self.norm, 1e-5)

        def step() -> torch.Tensor:
            x = self.embedding[tokens]
            for (qkv, output, gate_up, down), cache in zip(self.layers, caches, strict=True):
                joined = (
                    functional.linear(normed(x), qkv).view(streams, count, -1, heads.size).transpose(1, 2)
                )
                first, second = joined[:, : -heads.kv].chunk(2, -1)
                turned = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
                cache[0, :, :, -count:], cache[1, :, :, -count:] = (
                    turned[:, -heads.kv :],
                    joined[:, -heads.kv :],
                )
                attended = _attend(turned[:, : heads.queries], cache[0], cache[1])
                x = x + functional.linear(attended.transpose(1, 2).flatten(2), output)
                gate, up = functional.linear(normed(x), gate_up).chunk(2, -1)
                x = x + functional.linear(functional.silu(gate) * up, down)
            return functional.linear(normed(x[:, -1]), self.head).argmax(-1)

        return _seconds(step, sizes.repeats)
