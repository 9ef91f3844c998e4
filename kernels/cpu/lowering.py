"""Lowers a program to phases of CPU kernels over fixed buffers."""

import math
from dataclasses import fields
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardline.kernels.batch import MAX_TOP_LOGPROBS, PAGE_TOKENS, Limits, Sampling
from shardline.kernels.cpu import attention, products
from shardline.kernels.cpu.isa import Isa
from shardline.kernels.cpu.panels import Panels
from shardline.kernels.cpu.sampling import PADDING, Choose
from shardline.kernels.cpu.team import Phase
from shardline.kernels.host import HostPages, lazy_bytes
from shardline.kernels.program import Attend, Buffer, Embed, Gather, Program, Project, Sample
from shardline.kernels.weights import Matrix

_TASKS_PER_THREAD = 2  # of one product: few, so that each streams a long run of weights


class Count(IntEnum):
    """The sizes of a step, which decide how many tasks each phase has."""

    TOKENS = 0
    OUTPUTS = 1
    RUNS = 2
    PIECES = 3
    ANY_TOKENS = 4
    ANY_OUTPUTS = 5


def _zeros(dtype: Any, *shape: int) -> NDArray[Any]:
    return lazy_bytes(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


class Lowering:
    """The phases of a program, and every array they read or write. The weights start out blank."""

    def __init__(self, program: Program, pages: HostPages, limits: Limits, isa: Isa, threads: int) -> None:
        self._program, self._pages, self._limits, self._isa, self._threads = (
            program,
            pages,
            limits,
            isa,
            threads,
        )
        heads, results = program.heads, limits.tokens + (attention.MAX_SPLITS - 1) * limits.outputs
        self.window = max(
            (op.window or attention.NO_WINDOW for op in program.ops if isinstance(op, Attend)), default=1
        )
        self.counts = np.zeros(len(Count), np.int64)
        self.tokens, self.outputs = np.zeros(limits.tokens, np.int32), np.zeros(limits.outputs, np.int32)
        self.turns = np.zeros((limits.tokens, 2, heads.size // 2), np.float32)  # cosines, then sines
        self.runs = np.zeros((limits.tokens, attention.RUN_FIELDS), np.int32)
        self.pieces = np.zeros((results, attention.PIECE_FIELDS), np.int32)
        self.starts = np.zeros(limits.tokens + 1, np.int32)
        self.page_ids = np.zeros(limits.outputs * math.ceil(limits.context / PAGE_TOKENS), np.int32)
        empty = Sampling.greedy(limits.outputs)
        self.sampling = {
            f.name: getattr(empty, f.name).copy() for f in fields(empty) if f.name in Choose.ARGUMENTS
        }
        self.sparse = np.zeros(4, np.int64)  # the addresses of the step's adjustments and masks
        self.sampled: dict[str, NDArray[Any]] = {
            "tokens": np.zeros(limits.outputs, np.int32),
            "token_logprobs": np.zeros(limits.outputs, np.float32),
            "top_ids": np.zeros((limits.outputs, MAX_TOP_LOGPROBS), np.int32),
            "top_logprobs": np.zeros((limits.outputs, MAX_TOP_LOGPROBS), np.float32),
        }
        # The extra cache line per row keeps rows of a power-of-two width out of one cache set.
        self.buffers = {
            buffer: _zeros(
                np.float32, getattr(limits, buffer.rows) + 1, math.ceil(buffer.width / PADDING) * PADDING + 16
            )
            for buffer in program.buffers()
        }
        self.weights = self._place_weights()
        self._partials = _zeros(
            np.float32, results, heads.queries, attention.Merge(heads.group, heads.size).partial_floats
        )
        widest = max(buffer.width for buffer in self.buffers) + PADDING
        self._ones, self._no_bias = np.ones(widest, np.float32), np.zeros(widest, np.float32)
        self._records: dict[tuple[products.Inputs, int], NDArray[np.uint8]] = {}
        lower: dict[type, Any] = {
            Embed: self._embed,
            Project: self._project,
            Attend: self._attend,
            Gather: self._gather,
            Sample: self._sample,
        }
        self.phases: list[Phase] = [phase for op in program.ops for phase in lower[type(op)](op)]

    def panels(self, matrix: Matrix) -> Panels:
        return Panels(matrix.layout, self._isa.lanes)

    def _place_weights(self) -> dict[Matrix, NDArray[np.uint8]]:
        """One region in the order of use, so that prefetching runs on from one matrix into the next."""
        shapes = {matrix: self.panels(matrix).shape(matrix) for matrix in self._program.matrices()}
        region, placed = lazy_bytes(sum(math.prod(shape) for shape in shapes.values())), {}
        for matrix, shape in shapes.items():
            placed[matrix], region = region[: math.prod(shape)].reshape(shape), region[math.prod(shape) :]
        return placed

    def _rows(self, buffer: Buffer, name: str) -> dict[str, Any]:
        return {name: self.buffers[buffer], "stride": self.buffers[buffer].shape[1]}

    def _matrix(self, matrix: Matrix) -> dict[str, Any]:
        return {
            "weights": self.weights[matrix],
            "rows": matrix.rows,
            "columns": matrix.columns,
            "gain": matrix.gain,
        }

    def _embed(self, op: Embed) -> list[Phase]:
        arguments = self._matrix(op.table) | self._rows(op.out, "out") | {"tokens": self.tokens}
        return [Phase(products.Lookup(self.panels(op.table)), arguments, Count.TOKENS)]

    def _gather(self, op: Gather) -> list[Phase]:
        arguments = self._rows(op.source, "source") | self._rows(op.out, "out")
        return [
            Phase(
                products.Pick(), arguments | {"outputs": self.outputs, "width": op.out.width}, Count.OUTPUTS
            )
        ]

    def _sample(self, op: Sample) -> list[Phase]:
        arguments = self._rows(op.logits, "logits") | self.sampling | self.sampled | {"sparse": self.sparse}
        return [Phase(Choose(op.logits.width), arguments, Count.OUTPUTS)]

    def _project(self, op: Project) -> list[Phase]:
        count, width = Count[op.source.rows.upper()], op.source.width
        kinds = [products.Inputs.for_layout(matrix.layout, self._isa) for matrix in op.matrices]
        phases: list[Phase] = []
        shared = {}
        for inputs in dict.fromkeys(kinds):
            if (inputs, width) not in self._records:
                most = max(self._limits.tokens, self._limits.outputs)
                self._records[inputs, width] = lazy_bytes(inputs.nbytes(most, width))
            shared[inputs] = {
                "records": self._records[inputs, width],
                "count": self.counts[count:],
                "columns": width,
            }
            norm = {"normed": 0, "weight": self._ones, "epsilon": 0}
            if op.norm:
                norm = {
                    "normed": 1,
                    "weight": np.ascontiguousarray(op.norm.weight),
                    "epsilon": op.norm.epsilon,
                }
            arguments = shared[inputs] | self._rows(op.source, "source") | norm
            phases.append(
                Phase(products.Prepare(inputs), arguments, count, products.ROWS_PER_TASK, waits=not phases)
            )
        column = 0
        for index, (matrix, inputs) in enumerate(zip(op.matrices, kinds, strict=True)):
            share = matrix.rows / op.out.width
            tasks = min(len(self.weights[matrix]), math.ceil(share * _TASKS_PER_THREAD) * self._threads)
            gate = op.gated and index == 1
            arguments = shared[inputs] | self._matrix(matrix) | self._rows(op.out, "out")
            arguments |= {
                "out": self.buffers[op.out][0, column:],
                "bias": self._no_bias if op.bias is None else np.pad(op.bias[column:], (0, PADDING)),
                "finish": products.GATE if gate else products.ADD if op.accumulate else products.STORE,
                "tasks": tasks,
                "tokens_per_pass": inputs.tokens_per_pass(width),
            }
            kernel, any_rows = products.Product(self.panels(matrix), inputs), Count[f"ANY_{count.name}"]
            phases.append(Phase(kernel, arguments, any_rows, repeat=tasks, waits=index == 0 or gate))
            column += 0 if op.gated else matrix.rows
        return phases

    def _attend(self, op: Attend) -> list[Phase]:
        heads, cache, norm = self._program.heads, self._pages.cache, op.query_norm
        arguments = self._rows(op.source, "source") | {
            "kv": heads.kv,
            "arena": self._pages.arena,
            "directory": self._pages.directory[0, op.layer * heads.kv * 2 :],
            "tiles": cache.tiles,
            "runs": self.runs,
            "turns": self.turns,
            "tallies": cache.has_statistics(op.layer),
            "query_weight": norm and np.ascontiguousarray(norm.weight),
            "key_weight": op.key_norm and np.ascontiguousarray(op.key_norm.weight),
            "epsilon": norm.epsilon if norm else 0,
            "pieces": self.pieces,
            "pages": self.page_ids,
            "bases": None if cache.bases is None else np.ascontiguousarray(cache.bases[op.layer]),
            "window": op.window or attention.NO_WINDOW,
            "partials": self._partials,
            "starts": self.starts,
        }
        shape = heads.group, heads.size
        return [
            Phase(attention.Store(*shape, norm is not None), arguments, Count.RUNS, repeat=heads.kv),
            Phase(attention.Pieces(*shape), arguments, Count.PIECES, repeat=heads.kv),
            Phase(
                attention.Merge(*shape), arguments | self._rows(op.out, "out"), Count.RUNS, repeat=heads.kv
            ),
        ]
