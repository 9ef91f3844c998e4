"""llama.cpp, built natively, driven through its low-level API with no server in the way."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
from gguf_files import silence_llama_cpp
from workloads import Rates, Workload

_BATCH = 2048


@dataclass(frozen=True)
class Setting:
    flash_attention: bool
    cache: str = "f16"

    def __str__(self) -> str:
        return f"{self.cache} cache, flash attention {'on' if self.flash_attention else 'off'}"


SETTINGS = Setting(False), Setting(True), Setting(True, "q8_0")  # a quantized cache needs flash attention


def system_info() -> str:
    return llama.llama_print_system_info().decode()


@cache
def _model(path: Path) -> Any:
    silence_llama_cpp()
    llama.llama_backend_init()
    return llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())


class Context:
    def __init__(self, handle: Any, batch: Any, vocabulary: int) -> None:
        self.handle, self._batch, self._vocabulary = handle, batch, vocabulary

    def feed(self, entries: Sequence[tuple[int, int, int, bool]]) -> list[np.ndarray]:
        """Run (token, position, sequence, whether its logits are wanted). Returns those logits."""
        batch, found = self._batch, []
        for start in range(0, len(entries), _BATCH):
            part = entries[start : start + _BATCH]
            batch.n_tokens = len(part)
            for i, (token, position, sequence, wanted) in enumerate(part):
                batch.token[i], batch.pos[i], batch.logits[i] = token, position, wanted
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
            if llama.llama_decode(self.handle, batch):
                raise RuntimeError("llama.cpp could not decode")
            rows = (llama.llama_get_logits_ith(self.handle, i) for i, entry in enumerate(part) if entry[3])
            found += [np.ctypeslib.as_array(row, [self._vocabulary]).copy() for row in rows]
        return found


@contextmanager
def context(
    path: Path, setting: Setting, threads: int, tokens: int, streams: int = 1, shared: bool = False
) -> Iterator[Context]:
    params, model = llama.llama_context_default_params(), _model(path)
    params.n_ctx, params.n_batch, params.n_seq_max, params.kv_unified = tokens, _BATCH, streams, shared
    params.n_threads = params.n_threads_batch = threads
    params.flash_attn_type = int(setting.flash_attention)
    params.type_k = params.type_v = getattr(llama, f"GGML_TYPE_{setting.cache.upper()}")
    handle, batch = llama.llama_init_from_model(model, params), llama.llama_batch_init(_BATCH, 0, 1)
    try:
        yield Context(handle, batch, llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model)))
    finally:
        llama.llama_batch_free(batch)
        llama.llama_free(handle)


def time_llama_cpp(path: Path, setting: Setting, threads: int, work: Workload) -> Rates:
    prompts, length = work.prompts(), work.shared + work.prompt
    room = work.shared + work.streams * (work.prompt + work.reply + 1)
    with context(path, setting, threads, room, work.streams, work.shared > 0) as peer:
        memory = llama.llama_get_memory(peer.handle)
        peer.feed([(1, 0, 0, True)])  # touches the weights
        llama.llama_memory_clear(memory, True)
        start = time.perf_counter()
        peer.feed([(token, at, 0, False) for at, token in enumerate(prompts[0][: work.shared])])
        for stream in range(1, work.streams if work.shared else 0):
            llama.llama_memory_seq_cp(memory, 0, stream, -1, -1)
        own = range(work.shared, length)
        logits = peer.feed([(p[at], at, i, at == length - 1) for i, p in enumerate(prompts) for at in own])
        begun, steps = time.perf_counter(), work.reply - ("job" in work.timed)
        for at in range(length, length + steps):
            logits = peer.feed([(int(row.argmax()), at, i, True) for i, row in enumerate(logits)])
        end = time.perf_counter()
    return {
        "prompt": work.streams * length / (begun - start),
        "decode": work.streams * steps / (end - begun),
        "job": work.streams * work.reply / (end - start),
    }
