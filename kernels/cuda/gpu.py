"""A `Device` on a real GPU, through CuPy. All work goes to one stream."""

import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import cupy
import cupyx
import numpy as np
from cupy_backends.cuda.api import runtime
from cupy_backends.cuda.libs import cublas
from numpy.typing import NDArray

from shardline.config.errors import SetupError
from shardline.kernels.backend import Pending
from shardline.kernels.cuda.device import (
    COMPILER_OPTIONS,
    Argument,
    Bytes,
    Gemm,
    Launch,
    Memory,
    Module,
    by_value,
)

_NOT_READY = 600  # cudaErrorNotReady
_ONE_AND_ZERO = np.array([1, 0], np.float32)
_spare_handles: list[int] = []  # of cuBLAS. Destroying one waits for the GPU, which would break a capture.


@dataclass(frozen=True)
class _Transfer:
    """A copy to or from pinned memory, which must outlive it."""

    event: Any
    pinned: Bytes

    def ready(self) -> bool:
        """After a fault too, so that `result` gets to raise it."""
        return bool(runtime.eventQuery(self.event.ptr) != _NOT_READY)

    def result(self) -> Bytes:
        self.event.synchronize()
        return self.pinned.copy()


class Gpu:
    """The first GPU that this process can see, which under Ray is the one that the actor claimed."""

    xp = cupy

    def __init__(self) -> None:
        self._device = cupy.cuda.Device(0)
        self.multiprocessors: int = self._device.attributes["MultiProcessorCount"]
        self.shared_limit: int = self._device.attributes["MaxSharedMemoryPerBlockOptin"]
        self._stream = cupy.cuda.Stream(non_blocking=True)
        # CuPy's own handle would be made anew on each thread, in the middle of a step.
        self._cublas = _spare_handles.pop() if _spare_handles else cublas.create()
        weakref.finalize(self, _spare_handles.append, self._cublas)
        self._modules: dict[Module, Any] = {}
        self._kernels: dict[tuple[Module, str], Any] = {}
        self._transfers: deque[_Transfer] = deque()

    def allocate(self, size: int) -> Memory:
        try:
            with self._stream:  # the pool hands freed memory only to later work of the same stream
                array = cupy.empty(max(size, 1), np.uint8)
        except cupy.cuda.memory.OutOfMemoryError:
            free = self._device.mem_info[0]
            raise SetupError(f"the GPU is out of memory: {size:,} bytes wanted, {free:,} free") from None
        return Memory(array.data.ptr, array)

    def write(self, target: Memory, data: NDArray[Any]) -> None:
        if data.size:
            pinned = cupyx.empty_pinned(data.nbytes, np.uint8)
            pinned[:] = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
            self._copy(target.address, pinned.ctypes.data, pinned, runtime.memcpyHostToDevice)

    def read(self, source: Memory, size: int) -> Pending[Bytes]:
        pinned = cupyx.empty_pinned(max(size, 1), np.uint8)[:size]
        return self._copy(pinned.ctypes.data, source.address, pinned, runtime.memcpyDeviceToHost)

    def kernel(
        self, module: Module, name: str, grid: tuple[int, ...], threads: int, *args: Argument, shared: int = 0
    ) -> Launch:
        if module not in self._modules:
            self._modules[module] = cupy.RawModule(code=module.source(), options=COMPILER_OPTIONS)
        if (kernel := self._kernels.get((module, name))) is None:
            kernel = self._kernels[module, name] = self._modules[module].get_function(name)
            kernel.max_dynamic_shared_size_bytes = self.shared_limit - kernel.shared_size_bytes
        values = tuple(map(by_value, args))
        return partial(kernel, grid, (threads,), values, shared_mem=shared, stream=self._stream)

    def gemm(self, product: Gemm) -> Launch:
        # cuBLAS is column-major, so it is asked for the transpose: right @ left.T.
        operands = runtime.CUDA_R_16BF if product.bfloat else runtime.CUDA_R_16F
        one, zero = _ONE_AND_ZERO.ctypes.data, _ONE_AND_ZERO.ctypes.data + 4
        arguments = (
            *(cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N, product.width, product.rows, product.depth),
            *(one, product.right.address, operands, product.depth),
            *(product.left.address, operands, product.depth),
            *(zero, product.out.address, runtime.CUDA_R_32F, product.width),
            *(cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT),
        )

        def launch() -> None:
            with self._stream:
                cublas.gemmEx(self._cublas, *arguments)

        return launch

    def capture(self, launches: Sequence[Launch]) -> Launch:
        self._stream.begin_capture()
        try:
            for launch in launches:
                launch()
        finally:
            graph = self._stream.end_capture()
        graph.upload(self._stream)
        return partial(graph.launch, self._stream)

    def arrays(self) -> AbstractContextManager[object]:
        return self._stream

    def settle(self) -> None:
        self._stream.synchronize()
        self._transfers.clear()
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()

    def _copy(self, target: int, source: int, pinned: Bytes, direction: int) -> _Transfer:
        while self._transfers and self._transfers[0].ready():
            self._transfers.popleft()
        runtime.memcpyAsync(target, source, pinned.nbytes, direction, self._stream.ptr)
        self._transfers.append(_Transfer(self._stream.record(cupy.cuda.Event(disable_timing=True)), pinned))
        return self._transfers[-1]
