"""What the CUDA back end needs of a device: memory, copies, launches and graphs, all in one order.

`gpu.py` provides it with CuPy. The tests provide it with g++, and run the rest of the back end unchanged.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardline.kernels.backend import Pending

T = TypeVar("T")
Bytes = NDArray[np.uint8]
Launch = Callable[[], None]  # queues some work each time it is called
COMPILER_OPTIONS = ("--std=c++17",)


@dataclass(frozen=True)
class Memory:
    """A place on the device. It stays valid while this object lives, and for work queued by then."""

    address: int
    array: Any  # the whole allocation, as bytes of the device's array library

    def __add__(self, offset: int) -> "Memory":
        return Memory(self.address + offset, self.array)


Argument = Memory | None | int | float | NDArray[np.void]  # a pointer, null, an int, a float or a struct


@dataclass(frozen=True)
class Module:
    """A .cu file of this folder, and the macros that it is compiled with."""

    file: str
    macros: tuple[tuple[str, object], ...] = ()

    @classmethod
    def of(cls, file: str, **macros: object) -> "Module":
        return cls(file, tuple((name, int(v) if isinstance(v, bool) else v) for name, v in macros.items()))

    def source(self, omit: Sequence[str] = ()) -> str:
        """Headers are pasted in, since CuPy's cache of compiled code is keyed by this text alone."""
        seen = set(omit)

        def text(file: str) -> str:
            if file in seen:
                return ""
            seen.add(file)
            return re.sub(r'^#include "(.+)"$', lambda match: text(match[1]), _read(file), flags=re.MULTILINE)

        return "".join(f"#define {name} {value}\n" for name, value in self.macros) + text(self.file)


@dataclass(frozen=True)
class Gemm:
    """out[rows, width] = left[rows, depth] @ right[width, depth].T, row-major, from 16 bits to float32."""

    left: Memory
    right: Memory
    out: Memory
    rows: int
    width: int
    depth: int
    bfloat: bool


class Device(Protocol):
    xp: Any  # the array library
    multiprocessors: int
    shared_limit: int  # the most shared memory that a block may have

    def allocate(self, size: int) -> Memory: ...

    def write(self, target: Memory, data: NDArray[Any]) -> None:
        """Queue a copy. The caller may change `data` at once."""

    def read(self, source: Memory, size: int) -> Pending[Bytes]: ...

    def kernel(
        self, module: Module, name: str, grid: tuple[int, ...], threads: int, *args: Argument, shared: int = 0
    ) -> Launch: ...

    def gemm(self, product: Gemm) -> Launch:
        """A cuBLAS product, which cannot be captured."""

    def capture(self, launches: Sequence[Launch]) -> Launch: ...

    def arrays(self) -> AbstractContextManager[object]:
        """Within this, `xp` code takes its turn among the queued work."""

    def settle(self) -> None:
        """Wait for all queued work, and give back the memory that nothing holds."""


@dataclass(frozen=True)
class Reads(Generic[T]):
    """A value made from bytes that are on their way back."""

    parts: Sequence[Pending[Bytes]]
    build: Callable[..., T]

    def ready(self) -> bool:
        return all(part.ready() for part in self.parts)

    def result(self) -> T:
        return self.build(*(part.result() for part in self.parts))


def upload(device: Device, data: NDArray[Any]) -> Memory:
    memory = device.allocate(data.nbytes)
    device.write(memory, data)
    return memory


def upload_floats(device: Device, data: NDArray[Any] | None) -> Memory | None:
    return None if data is None else upload(device, np.asarray(data, np.float32))


def layout_of(**fields: str) -> np.dtype[np.void]:
    """The dtype of a C struct. A pointer is a "u8"."""
    return np.dtype(list(fields.items()), align=True)


def struct(layout: np.dtype[np.void], *values: Argument) -> NDArray[np.void]:
    return np.array([tuple(v.address if isinstance(v, Memory) else v or 0 for v in values)], layout)


def by_value(argument: Argument) -> np.generic | NDArray[np.void]:
    """An argument with the exact size of its parameter."""
    if argument is None or isinstance(argument, Memory):
        return np.uint64(argument.address if argument else 0)
    if isinstance(argument, np.ndarray):
        return argument
    return np.float32(argument) if isinstance(argument, float | np.floating) else np.int32(argument)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


@cache
def _read(file: str) -> str:
    return (Path(__file__).parent / file).read_text()
