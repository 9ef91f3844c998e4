"""A stage: a run of layers on one device, with its own pool of pages. It needs no Ray."""

import time
from dataclasses import dataclass, replace
from typing import Literal

from shardline.config.engine import Device, ModelSource, Weights
from shardline.config.errors import SetupError
from shardline.config.kv import KvSettings
from shardline.config.modes import Scheme
from shardline.kernels.backend import Backend, Done, Pending, Progress
from shardline.kernels.batch import Floats, Limits, Samples
from shardline.kernels.pages.layout import CacheLayout
from shardline.kernels.program import Program
from shardline.workers.checkpoints import open_checkpoint
from shardline.workers.decoder import build_program
from shardline.workers.footprint import step_limits
from shardline.workers.key_basis import key_bases
from shardline.workers.pool import PagePool, Usage, capacity, size_cache
from shardline.workers.step import Saving, StageInfo, StageOutput, StageReport, Step


@dataclass(frozen=True)
class StageSpec:
    source: ModelSource
    layers: tuple[int, int]
    device: Device | Literal["reference"]
    threads: int
    weights: Weights
    kv: KvSettings  # with its memory set
    max_context: int


class Stage:
    def __init__(self, info: StageInfo, backend: Backend, pool: PagePool) -> None:
        self.info = info
        self.pool = pool
        self._backend = backend
        self._epoch = 0
        self._idle_since = 0.0

    @classmethod
    def load(cls, spec: StageSpec, progress: Progress = lambda _: None) -> "Stage":
        checkpoint = open_checkpoint(spec.source)
        policies = spec.kv.resolve(checkpoint.architecture.layer_count)[slice(*spec.layers)]
        program = build_program(checkpoint, spec.layers, spec.weights, progress)
        cache = size_cache(CacheLayout(program.heads.kv, program.heads.size, policies), spec.kv.memory or 0)
        if not capacity(cache):
            raise SetupError(
                f"kv.memory: {spec.kv.memory or 0:,} bytes leave no room for a page of {cache.page_bytes:,}"
            )
        if any(mode.scheme == Scheme.PROJECT for keys, _ in policies for mode in keys.candidates):
            cache = replace(cache, bases=key_bases(program))
        limits = step_limits(spec.device, spec.max_context)
        backend = _open_backend(spec, program, cache, limits, progress)
        info = StageInfo(
            layers=spec.layers,
            device=spec.device,
            limits=limits,
            page_bytes=cache.page_bytes,
            capacity=capacity(cache),
            max_pages=cache.max_pages,
            ages=cache.ages,
            weight_bytes=sum(matrix.nbytes for matrix in program.matrices()),
        )
        return cls(info, backend, PagePool(cache, backend))

    def submit(self, step: Step, hidden: Floats | None = None) -> Pending[StageOutput]:
        """Start a step. One from an older epoch does nothing and yields an empty output."""
        started = time.perf_counter()
        if step.epoch < self._epoch:
            return Done(StageOutput(StageReport(0.0, ())))
        if step.epoch > self._epoch:
            self._epoch = step.epoch
            self.pool.clear()
        self.pool.release(step.release)
        self.pool.age(step.age, step.index)
        savings = tuple(self.pool.collect(wait=step.batch is None))
        self.pool.allocate(step.allocate)
        work = Done(None) if step.batch is None else self._backend.launch(step.batch, hidden)
        return _Running(self, work, savings, started)

    def usage(self) -> Usage:
        return self.pool.usage()

    def close(self) -> None:
        self._backend.close()

    def _busy_since(self, started: float) -> float:
        """The seconds since `started`, less any that a step spent queued behind the one before."""
        started, self._idle_since = max(started, self._idle_since), time.perf_counter()
        return self._idle_since - started


@dataclass(frozen=True)
class _Running:
    stage: Stage
    work: Pending[Floats | Samples | None]
    savings: tuple[Saving, ...]
    started: float

    def ready(self) -> bool:
        return self.work.ready()

    def result(self) -> StageOutput:
        value = self.work.result()
        report = StageReport(self.stage._busy_since(self.started), self.savings)
        return (
            StageOutput(report, samples=value) if isinstance(value, Samples) else StageOutput(report, value)
        )


def _open_backend(
    spec: StageSpec, program: Program, cache: CacheLayout, limits: Limits, progress: Progress
) -> Backend:
    """Each back end is imported only when chosen: Numba and CuPy are slow to load, and CuPy is optional."""
    if spec.device == "cuda":
        from shardline.kernels.cuda.backend import CudaBackend

        return CudaBackend(program, cache, limits, progress=progress)
    if spec.device == "cpu":
        from shardline.kernels.cpu.backend import CpuBackend

        return CpuBackend(program, cache, limits, spec.threads, progress)
    from shardline.kernels.reference import ReferenceBackend

    return ReferenceBackend(program, cache, limits)
