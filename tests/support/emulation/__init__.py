"""A `Device` that runs the real .cu files on the host, so that the CUDA back end is tested without a GPU."""

import ctypes
import hashlib
import mmap
import os
import re
import subprocess
from collections import Counter
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

import numpy as np

from shardline.kernels.backend import Done
from shardline.kernels.cuda.device import Memory, by_value, round_up

HERE = Path(__file__).parent
BUILDS = HERE.parents[2] / "build" / "emulation"
_COMMON_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off", f"-I{HERE}"]
_KERNEL_FLAGS = [
    "-O1",
    "-fvisibility-inlines-hidden",
    "-fno-exceptions",
    "-nostdlib",
    "-Wl,--no-as-needed",
    "-lm",
]
_KERNEL_FLAGS += ["-fsanitize=alignment,bounds,shift-exponent", "-fsanitize-undefined-trap-on-error"]
_GUARD_BYTES = 1 << 20
_libc = ctypes.CDLL(None)


class KernelFault(Exception):
    """A launch did something that a GPU would refuse, or that would corrupt or hang it."""


class _Entry(ctypes.Structure):
    _fields_ = (
        ("call", ctypes.c_void_p),
        ("max_threads", ctypes.c_int),
        ("count", ctypes.c_int),
        ("parameters", ctypes.c_int * 16),
    )


def _build(source, flags):
    """A shared library, built once for each distinct text."""
    key = hashlib.sha256(repr([source, flags, (HERE / "cuda.h").read_text()]).encode()).hexdigest()[:24]
    library = BUILDS / f"{key}.so"
    if not library.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        command = ["g++", *_COMMON_FLAGS, "-o", draft, "-x", "c++", "-", *flags]
        done = subprocess.run(command, input=source, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr[:4000]
        draft.replace(library)
    return library


@cache
def _runtime():
    library = _build(
        (HERE / "runtime.cpp").read_text(), ["-O3", "-U_FORTIFY_SOURCE", "-fno-semantic-interposition"]
    )
    runtime = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    runtime.launch.restype = ctypes.c_char_p
    return runtime


@cache
def _load(module):
    _runtime()
    source = '#include "cuda.h"\n' + module.source(omit=["ptx.cuh"])
    for index, name in enumerate(re.findall(r"^KERNEL\(.*?\)\s(\w+)\(", source, re.MULTILINE)):
        source += (
            f'extern "C" const auto {name}_entry = emulation::entry<{name}>({name}, thread_bound_{index});\n'
        )
    return ctypes.CDLL(_build(source, _KERNEL_FLAGS))


def _view(memory, size):
    start = memory.address - memory.array.ctypes.data
    if not 0 <= start <= start + size <= len(memory.array):
        raise KernelFault(f"bytes {start} to {start + size} of a buffer of {len(memory.array)}")
    return memory.array[start : start + size]


class EmulatedGpu:
    """By default it has the least shared memory of any supported GPU. Work runs as soon as it is queued."""

    xp = np

    def __init__(self, backwards=False, multiprocessors=6, shared_limit=99 << 10):
        self.backwards, self.multiprocessors, self.shared_limit = backwards, multiprocessors, shared_limit
        self.launched = Counter()  # by (module, kernel), and "gemm" and "graph"
        self.captures = 0
        self._recording = None

    def allocate(self, size):
        """NaN, between pages that fault. Its end lies against one, as far as 16-byte alignment allows."""
        self._refuse_capture("an allocation")
        usable = round_up(size, mmap.PAGESIZE)
        region = np.frombuffer(mmap.mmap(-1, usable + 2 * _GUARD_BYTES, flags=mmap.MAP_PRIVATE), np.uint8)
        for guard in 0, _GUARD_BYTES + usable:
            assert (
                _libc.mprotect(ctypes.c_void_p(region.ctypes.data + guard), ctypes.c_size_t(_GUARD_BYTES), 0)
                == 0
            )
        region[_GUARD_BYTES:-_GUARD_BYTES] = 255
        start = _GUARD_BYTES + usable - round_up(size, 16)
        return Memory(region.ctypes.data + start, region[start:][: max(size, 1)])

    def write(self, target, data):
        self._refuse_capture("a copy")
        _view(target, data.nbytes)[:] = np.ascontiguousarray(data).reshape(-1).view(np.uint8)

    def read(self, source, size):
        self._refuse_capture("a copy")
        return Done(_view(source, size).copy())

    def kernel(self, module, name, grid, threads, *args, shared=0):
        grid = (*grid, 1, 1)[:3]
        if min(grid) < 1 or max(grid[1:]) > 65535 or threads % 32 or shared > self.shared_limit:
            raise KernelFault(f"{name}: a grid of {grid} by {threads} threads with {shared} shared bytes")
        values = [np.array(by_value(argument)) for argument in args]
        shape = *grid, threads, shared, self.shared_limit, self.backwards
        return partial(self._queue, partial(self._run, module, name, values, (ctypes.c_int * 7)(*shape)))

    def gemm(self, product):
        def operand(memory, rows):
            bits = _view(memory, rows * product.depth * 2).view(np.uint16).reshape(rows, -1)
            wide = (
                (bits.astype(np.uint32) << 16).view(np.float32) if product.bfloat else bits.view(np.float16)
            )
            return wide.astype(np.float32)

        def launch():
            self._refuse_capture("cuBLAS")
            self.launched["gemm"] += 1
            with np.errstate(all="ignore"):  # padding rows
                out = operand(product.left, product.rows) @ operand(product.right, product.width).T
            self.write(product.out, out)

        return launch

    def capture(self, launches):
        self._recording = recorded = []
        try:
            for launch in launches:
                launch()
        finally:
            self._recording = None
        self.captures += 1

        def replay():
            self.launched["graph"] += 1
            for work in recorded:
                work()

        return replay

    def arrays(self):
        return nullcontext()

    def settle(self):
        self._refuse_capture("a wait")

    def _queue(self, work):
        if self._recording is None:
            work()
        else:
            self._recording.append(work)

    def _refuse_capture(self, what):
        if self._recording is not None:
            raise KernelFault(f"{what} while a graph is being captured")

    def _run(self, module, name, values, shape):
        entry = _Entry.in_dll(_load(module), f"{name}_entry")
        wanted = [(chr(code >> 16), code & 0xFFFF) for code in entry.parameters[: entry.count]]
        given = [(value.dtype.kind.replace("V", "s"), value.nbytes) for value in values]
        if given != wanted or shape[3] > entry.max_threads:
            raise KernelFault(
                f"{name} takes {wanted} and {entry.max_threads} threads, not {given} and {shape[3]}"
            )
        self.launched[module, name] += 1
        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        if failure := _runtime().launch(ctypes.byref(entry), pointers, shape):
            raise KernelFault(f"{name}: {failure.decode()}")
