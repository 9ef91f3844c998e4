"""Runs a list of kernels on several threads, in one compiled call per thread.

A ticket stands for some of a phase's tasks. A thread takes the next ticket, waits until those it depends on
are done, and runs it. Nobody waits for a particular thread, so one that wakes late or is descheduled between
tickets holds nothing up. Between steps the threads sleep.
"""

import queue
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from shardline.kernels.backend import Longs
from shardline.kernels.cpu.compiler import Kernel, cached, compiled
from shardline.kernels.cpu.ir import I32, I64
from shardline.kernels.cpu.isa import Isa
from shardline.kernels.host import lazy_bytes

_NEXT, _DONE = 0, 128  # byte offsets of the two counters, a cache line apart
_TICKETS_PER_THREAD = 8  # of one phase, at most: each costs two trips of a cache line between cores
_SPINS = 2000  # before a waiting thread offers its core to others


@dataclass(frozen=True)
class Phase:
    """A kernel that runs ceil(counts[count] / per_task) * repeat tasks."""

    kernel: Kernel
    arguments: Mapping[str, Any]
    count: int
    per_task: int = 1
    repeat: int = 1
    waits: bool = True  # False if it may overlap the phase before


class Schedule:
    """Phases, compiled."""

    def __init__(self, phases: list[Phase], isa: Isa) -> None:
        self._phases = phases  # keeps alive the arrays that the blocks point to
        self._blocks = [phase.kernel.pack(phase.arguments) for phase in phases]
        addresses = [compiled(phase.kernel, isa).address for phase in phases]
        self.calls = np.array([addresses, [block.ctypes.data for block in self._blocks]], np.int64)
        self._count, self._per_task, self._repeat = np.array(
            [(p.count, p.per_task, p.repeat) for p in phases]
        ).T
        self.waits_for = np.maximum.accumulate([index * phase.waits for index, phase in enumerate(phases)])

    def tasks(self, counts: Longs) -> Longs:
        return -(-counts[self._count] // self._per_task) * self._repeat


class Team:
    def __init__(self, threads: int, scratch_bytes: int) -> None:
        self._work = _compiled_work()
        self._scratch = [lazy_bytes(scratch_bytes) for _ in range(threads)]
        self._queues: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in range(threads - 1)]
        for jobs, scratch in zip(self._queues, self._scratch[1:], strict=True):
            threading.Thread(
                target=self._help, args=(jobs, scratch), name="shardline-cpu", daemon=True
            ).start()

    def run(self, schedule: Schedule, counts: Longs) -> None:
        tasks = schedule.tasks(counts)
        tickets = np.zeros(len(tasks) + 1, np.int64)  # each phase's first, and last the total
        np.minimum(tasks, _TICKETS_PER_THREAD * len(self._scratch)).cumsum(out=tickets[1:])
        # The counters are new each time, so a thread that wakes after the job is over finds no ticket.
        job = schedule.calls, schedule.waits_for, tasks, tickets, np.zeros(2 * _DONE, np.uint8)
        for jobs in self._queues:
            jobs.put(job)
        self._work(*job, self._scratch[0], True)

    def close(self) -> None:
        for jobs in self._queues:
            jobs.put(None)

    def _help(self, jobs: queue.SimpleQueue[Any], scratch: np.ndarray) -> None:
        while job := jobs.get():
            self._work(*job, scratch, False)


def _work(
    calls: Any, waits_for: Any, tasks: Any, tickets: Any, counters: Any, scratch: Any, leader: bool
) -> None:
    phase, base = 0, np.int64(counters.ctypes.data)
    while True:
        ticket = _increment(base + _NEXT)
        over = ticket >= tickets[-1]
        while not over and ticket >= tickets[phase + 1]:
            phase += 1
        needed, spins = tickets[-1] * leader if over else tickets[waits_for[phase]], 0
        while _read(base + _DONE) < needed:
            spins += 1
            if spins > _SPINS:
                _yield_core()
        if over:
            return
        stride = tickets[phase + 1] - tickets[phase]
        for task in range(ticket - tickets[phase], tasks[phase], stride):
            next_task = task + stride if task + stride < tasks[phase] else task
            _call(calls[0, phase], calls[1, phase], task, next_task, np.int64(scratch.ctypes.data))
        _increment(base + _DONE)


@cache
def _compiled_work() -> Any:
    signature = "void(int64[:, ::1], int64[::1], int64[::1], int64[::1], uint8[::1], uint8[::1], boolean)"
    return numba.njit(signature, nogil=True, cache=True, _nrt=False)(cached(_work, "work", {}))


@intrinsic
def _increment(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(arguments[0], I64.as_pointer()), I64(1), "acq_rel")

    return numba.int64(address), emit


@intrinsic
def _read(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(arguments[0], I64.as_pointer()), "acquire", 8)

    return numba.int64(address), emit


@intrinsic
def _yield_core(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.call(ir.Function(builder.module, ir.FunctionType(I32, []), "sched_yield"), [])

    return numba.void(), emit


@intrinsic
def _call(_: Any, function: Any, block: Any, task: Any, next_task: Any, scratch: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [I64] * 4).as_pointer()
        builder.call(builder.inttoptr(arguments[0], kind), arguments[1:])

    return numba.void(function, block, task, next_task, scratch), emit
