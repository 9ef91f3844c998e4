"""Turns Attend ops into launches of attention.cu."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from shardline.kernels.cuda.device import (
    Launch,
    Memory,
    Module,
    ceil_div,
    layout_of,
    struct,
    upload,
    upload_floats,
)
from shardline.kernels.cuda.pages import DevicePages, Modes, statistics_at, tile_macros
from shardline.kernels.cuda.schedule import Schedule, Shape
from shardline.kernels.cuda.tuning import Tuning
from shardline.kernels.pages.layout import EARLY_REACH, NEAR_PAGES
from shardline.kernels.program import Attend, Buffer, Heads

_LAYER = layout_of(
    **dict.fromkeys(["arena", "directory", "bases", "pages", "queries", "query_factors", "out"], "u8"),
    **dict.fromkeys(["tiles", "kv_heads", "window", "statistics_at"], "i4"),
)
_ROTARY = layout_of(
    **dict.fromkeys(["frequencies", "query_norm", "key_norm"], "u8"),
    **dict.fromkeys(["query_epsilon", "key_epsilon", "gain"], "f4"),
    width="i4",
)
_NO_WINDOW = 1 << 30


def attention_module(heads: Heads, modes: Modes, tuning: Tuning) -> Module:
    roomy = heads.size > 128 or heads.group > 8 or modes != Modes.DIRECT_MODES  # these need every register
    return Module.of(
        "attention.cu",
        **tile_macros(heads.size, modes),
        GROUP=heads.group,
        NEAR_PAGES=NEAR_PAGES,
        EARLY_REACH=f"{EARLY_REACH}f",
        DECODE_WARPS=tuning.decode_warps,
        DECODE_BLOCKS=1 if roomy else tuning.decode_blocks,
        PROMPT_WARPS=tuning.prompt_warps,
    )


class Attention:
    """Every layer's attention, and the working memory that they share."""

    def __init__(
        self,
        pages: DevicePages,
        tuning: Tuning,
        heads: Heads,
        ops: Sequence[Attend],
        buffers: Mapping[Buffer, Memory],
        schedule: Schedule,
    ) -> None:
        device, cache = pages.device, pages.cache
        self._pages, self._tuning, self._heads, self._places = pages, tuning, heads, schedule.places
        self._modules = {modes: attention_module(heads, modes, tuning) for modes in Modes}
        self._blocks = device.multiprocessors * tuning.decode_blocks * tuning.decode_waves
        self._partial_bytes = min(heads.group, 16) * (heads.size + 4) * 4
        self._partials = device.allocate(self._blocks * self._partial_bytes)
        self._counters = upload(device, np.zeros(self._blocks, np.uint32))

        count = schedule.capacity["tokens"] * heads.queries if ops else 0
        queries, factors = device.allocate(count * heads.size * 4), device.allocate(count * 4)
        frequencies, bases = upload_floats(device, heads.frequencies), upload_floats(device, cache.bases)
        self._held = [queries, factors, frequencies, bases]
        self._arguments = {}
        for op in ops:
            norms = op.query_norm, op.key_norm
            weights = [upload_floats(device, norm.weight if norm else None) for norm in norms]
            self._held += weights
            layer = struct(
                *(_LAYER, pages.arena, pages.directory + op.layer * heads.kv * 2 * 8),
                bases and bases + op.layer * heads.kv * heads.size // 2 * heads.size * 4,
                *(schedule.places["pages"], queries, factors, buffers[op.out], cache.tiles, heads.kv),
                *(min(op.window or _NO_WINDOW, _NO_WINDOW), statistics_at(cache, op.layer)),
            )
            epsilons = [norm.epsilon if norm else 0 for norm in norms]
            rotary = struct(_ROTARY, frequencies, *weights, *epsilons, heads.rotary_gain, op.source.width)
            self._arguments[op] = layer, buffers[op.source], rotary

    def launches(self, op: Attend, shape: Shape) -> Iterator[Launch]:
        kernel, tuning, heads, places = self._pages.device.kernel, self._tuning, self._heads, self._places
        module, (layer, source, rotary) = self._modules[self._pages.modes], self._arguments[op]
        yield kernel(module, "store", (shape.stores, heads.kv), 256, layer, places["stores"], source, rotary)
        if shape.prompts:
            grid, threads = (shape.prompts, heads.kv), 32 * tuning.prompt_warps
            yield kernel(
                module, "attend_prompt", grid, threads, layer, places["prompts"], shared=256 * heads.size
            )
        if shape.decodes:
            passes = heads.kv * ceil_div(heads.group, 16)
            splits = max(1, min(self._blocks // (shape.decodes * passes), tuning.decode_splits))
            yield kernel(
                *(module, "attend_decode", (shape.decodes, passes, splits), 32 * tuning.decode_warps),
                *(layer, places["decodes"], self._partials, self._counters),
                shared=tuning.decode_warps * self._partial_bytes,
            )
