"""The CPU back end: it fills a step's metadata buffers and makes one compiled call."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shardline.kernels.backend import Choices, Done, Pending, Progress
from shardline.kernels.batch import Batch, Floats, Ints, Limits, Samples
from shardline.kernels.cpu.ageing import Climb
from shardline.kernels.cpu.attention import plan_pieces, plan_runs
from shardline.kernels.cpu.compiler import compiled, host_isas
from shardline.kernels.cpu.isa import Isa
from shardline.kernels.cpu.lowering import Lowering
from shardline.kernels.cpu.team import Phase, Schedule, Team
from shardline.kernels.host import HostPages
from shardline.kernels.pages.layout import CacheLayout
from shardline.kernels.pages.planner import age_pages, is_ladder
from shardline.kernels.program import Program


class CpuBackend(HostPages):
    def __init__(
        self,
        program: Program,
        cache: CacheLayout,
        limits: Limits,
        threads: int,
        progress: Progress = lambda _: None,
        isa: Isa | None = None,
    ) -> None:
        super().__init__(cache)
        self._program, self._isa = program, isa or host_isas()[0]
        self._embeds, self._logits = program.embeds, program.logits
        self._arrays = arrays = Lowering(program, self, limits, self._isa, threads)
        self._climb = Climb(cache.head_size)
        kernels = list(dict.fromkeys([phase.kernel for phase in arrays.phases] + [self._climb] * cache.ages))
        progress("Loading weights")
        loaders = ThreadPoolExecutor(threads)  # NumPy and LLVM release the GIL, so the two jobs overlap
        try:
            bands = [
                loaders.submit(arrays.panels(matrix).pack, matrix, *band, packed)
                for matrix, packed in arrays.weights.items()
                for band in matrix.bands(arrays.panels(matrix).height)
            ]
            for kernel in kernels:
                if not compiled(kernel, self._isa).cache_hits:
                    progress(f"Compiling CPU kernels for {self._isa.name}, once only")
            for band in bands:
                band.result()
        finally:
            loaders.shutdown(cancel_futures=True)
        self._schedule = Schedule(arrays.phases, self._isa)
        self._team = Team(threads, max(kernel.scratch_bytes() for kernel in kernels))

        policies = [cache.policy(tile) for tile in range(cache.tiles)]
        self._other_tiles = np.flatnonzero([not is_ladder(policy) for policy in policies])
        self._budgets = np.array([policy.max_error for policy in policies], np.float32)
        self._exponents = np.array([policy.reach_exponent for policy in policies], np.float32)
        self._ladders = np.zeros((cache.tiles, max(len(policy.candidates) for policy in policies)), np.int32)
        for ladder, policy in zip(self._ladders, policies, strict=True):
            if is_ladder(policy):
                ladder[: len(policy.candidates)] = [mode.tag for mode in policy.candidates]

    def launch(self, batch: Batch, hidden: Floats | None) -> Pending[Floats | Samples]:
        arrays, count, width = self._arrays, len(batch.tokens), self._program.hidden.width
        rows = arrays.buffers[self._program.hidden][:count, :width]
        if self._embeds:
            earlier = arrays.sampled["tokens"][np.maximum(-1 - batch.tokens, 0)]
            arrays.tokens[:count] = np.where(batch.tokens < 0, np.maximum(earlier, 0), batch.tokens)
        else:
            rows[:] = hidden
        self._describe(batch)
        if self._logits is None:
            self._team.run(self._schedule, arrays.counts)
            return Done(rows.copy())
        sampling, outputs = batch.sampling, len(batch.outputs)
        for name, array in arrays.sampling.items():
            array[: len(getattr(sampling, name))] = getattr(sampling, name)
        sparse = sampling.adjust_ids, sampling.adjust_scale, sampling.adjust_shift, sampling.masks
        held = [np.ascontiguousarray(array) for array in sparse]
        arrays.sparse[:] = [array.ctypes.data for array in held]
        self._team.run(self._schedule, arrays.counts)
        tokens, logprobs, top_ids, top_logprobs = (array[:outputs] for array in arrays.sampled.values())
        top = sampling.logprobs.max(initial=0)
        logits = (
            arrays.buffers[self._logits][:outputs, : self._logits.width].copy() if batch.keep_logits else None
        )
        return Done(
            Samples(
                tokens.copy(), logprobs.copy(), top_ids[:, :top].copy(), top_logprobs[:, :top].copy(), logits
            )
        )

    def close(self) -> None:
        self._team.close()

    def _describe(self, batch: Batch) -> None:
        arrays, heads, count, outputs = (
            self._arrays,
            self._program.heads,
            len(batch.tokens),
            len(batch.outputs),
        )
        runs, (pieces, starts) = plan_runs(batch), plan_pieces(batch, heads.group, arrays.window)
        arrays.runs[: len(runs)], arrays.pieces[: len(pieces)], arrays.starts[: count + 1] = (
            runs,
            pieces,
            starts,
        )
        arrays.page_ids[: len(batch.pages)], arrays.outputs[:outputs] = batch.pages, batch.outputs
        arrays.counts[:] = count, outputs, len(runs), len(pieces), 1, outputs > 0
        positions = np.arange(count) + np.repeat(batch.positions - batch.offsets[:-1], np.diff(batch.offsets))
        angles = positions.astype(np.float32)[:, None] * heads.frequencies
        arrays.turns[:count, 0], arrays.turns[:count, 1] = np.cos(angles), np.sin(angles)
        arrays.turns[:count] *= heads.rotary_gain

    def _encode(self, pages: Ints) -> Choices:
        entries = self.directory[pages]
        others = age_pages(np, self.arena, entries, self.cache, self._other_tiles)
        reasons = np.zeros_like(others.reasons)
        arguments = {
            "arena": self.arena,
            "entries": entries,
            "tiles": self.cache.tiles,
            "ladders": self._ladders,
            "rungs": self._ladders.shape[1],
            "budgets": self._budgets,
            "exponents": self._exponents,
            "tags": others.tags,
            "reasons": reasons,
        }
        self._team.run(Schedule([Phase(self._climb, arguments, 0)], self._isa), np.array([entries.size]))
        return Choices(others.tags, others.reasons | reasons)
