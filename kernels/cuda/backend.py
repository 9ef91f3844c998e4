"""The CUDA back end. A step queues two small uploads, a graph or a list of launches, and a download."""

import gc
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shardline.config.errors import SetupError
from shardline.kernels.backend import Pending, Progress
from shardline.kernels.batch import Batch, Floats, Limits, Samples
from shardline.kernels.cuda.attention import Attention
from shardline.kernels.cuda.device import Device, Launch, Reads
from shardline.kernels.cuda.pages import DevicePages, Modes
from shardline.kernels.cuda.probe import require_gpus
from shardline.kernels.cuda.products import ROWS, Product, Scratch
from shardline.kernels.cuda.sampler import Sampler
from shardline.kernels.cuda.schedule import Schedule, Shape
from shardline.kernels.cuda.tuning import BUCKETS, Tuning
from shardline.kernels.cuda.weights import PackedMatrix
from shardline.kernels.pages.layout import CacheLayout
from shardline.kernels.program import Attend, Embed, Gather, Op, Program, Project, Sample

_READERS = 8  # threads that split a file's blocks into planes


def open_gpu() -> Device:
    """Raises SetupError if there is none."""
    require_gpus()
    try:
        from shardline.kernels.cuda.gpu import Gpu
    except ImportError as error:
        raise SetupError(
            f"CuPy lacks a CUDA library; pip install 'shardline[cuda]' brings them: {error}"
        ) from None
    return Gpu()


class CudaBackend(DevicePages):
    def __init__(
        self,
        program: Program,
        cache: CacheLayout,
        limits: Limits,
        progress: Progress = lambda message: None,
        device: Device | None = None,
        tuning: Tuning = Tuning(),  # noqa: B008 (it is frozen)
        warm: bool = True,
    ) -> None:
        """If `warm`, every decode graph is built and cuBLAS is run now, so that no request waits for them."""
        device = device or open_gpu()
        progress("copying weights to the GPU")
        with ThreadPoolExecutor(_READERS) as readers:
            self._packed = {matrix: PackedMatrix(device, matrix, readers) for matrix in program.matrices()}
        device.settle()
        super().__init__(device, cache)
        self._program, self._tuning = program, tuning
        self._schedule = Schedule(device, tuning, limits, program.heads.group)
        capacity = self._schedule.capacity
        self._buffers = {
            each: device.allocate(capacity[each.rows] * each.width * 4) for each in program.buffers()
        }

        projects = [op for op in program.ops if isinstance(op, Project)]
        scratch = Scratch(device, tuning, projects, capacity)
        self._products = {
            op: Product(device, tuning, op, self._packed, self._buffers, scratch) for op in projects
        }
        attends = [op for op in program.ops if isinstance(op, Attend)]
        self._attention = Attention(self, tuning, program.heads, attends, self._buffers, self._schedule)
        logits = program.logits
        self._sampler = logits and Sampler(device, self._buffers[logits], logits.width, capacity["outputs"])
        self._graphs: dict[tuple[Shape, Modes], Launch] = {}
        if warm:
            progress("compiling GPU kernels (they are kept for the next start)")
            for bucket in BUCKETS:
                if bucket <= min(*capacity.values(), tuning.own_rows):
                    self._graph(Schedule.decode_shape(bucket, logits is not None))
            if projects and (rows := tuning.bucket(tuning.own_rows + 1)) <= capacity[projects[0].source.rows]:
                for launch in self._products[projects[0]].launches(rows):  # nothing reads the result
                    launch()
            device.settle()

    def launch(self, batch: Batch, hidden: Floats | None) -> Pending[Floats | Samples]:
        buffer = self._program.hidden
        shape = self._schedule.send(batch)
        if hidden is not None:
            self.device.write(self._buffers[buffer], np.asarray(hidden, np.float32))
        if self._sampler:
            self._sampler.send(batch.sampling, shape.outputs)
        for launch in self.plan(shape):
            launch()
        if self._sampler:
            return self._sampler.collect(batch)
        rows = self.device.read(self._buffers[buffer], len(batch.tokens) * buffer.width * 4)
        return Reads([rows], lambda data: data.view(np.float32).reshape(-1, buffer.width))

    def plan(self, shape: Shape) -> list[Launch]:
        """What runs the batch that was last sent."""
        if shape.prompts or shape.tokens > self._tuning.own_rows:
            return self.launches(shape, self._program.ops)
        return [self._graph(shape)]

    def launches(self, shape: Shape, ops: Iterable[Op]) -> list[Launch]:
        return [launch for op in ops for launch in self._launches(shape, op)]

    def _launches(self, shape: Shape, op: Op) -> Iterator[Launch]:
        places, buffers = self._schedule.places, self._buffers
        match op:
            case Embed():
                sampled = self._sampler.tokens if self._sampler else None
                yield self._packed[op.table].embed(places["tokens"], sampled, buffers[op.out], shape.tokens)
            case Project() if rows := shape.rows(op.source.rows):
                yield from self._products[op].launches(rows)
            case Attend():
                yield from self._attention.launches(op, shape)
            case Gather() if shape.outputs:
                arguments = buffers[op.source], places["outputs"], buffers[op.out], op.out.width
                yield self.device.kernel(ROWS, "gather", (shape.outputs,), 256, *arguments)
            case Sample() if shape.outputs and self._sampler:
                yield self._sampler.launch(shape.outputs)

    def close(self) -> None:
        device = self.device
        device.settle()
        vars(self).clear()
        self.device = device
        gc.collect()  # a product's cache of launches refers back to it
        device.settle()

    def _graph(self, shape: Shape) -> Launch:
        if not self._sampler:
            shape = Schedule.decode_shape(shape.tokens, has_outputs=False)
        if (shape, self.modes) not in self._graphs:
            self._graphs[shape, self.modes] = self.device.capture(self.launches(shape, self._program.ops))
        return self._graphs[shape, self.modes]
