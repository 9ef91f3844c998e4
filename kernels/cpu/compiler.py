"""Turns kernel generators into machine code through Numba, which keeps the result on disk."""

import hashlib
import os
import types
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numba
import numpy as np
from llvmlite import ir
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy.typing import NDArray

from shardline.kernels.cpu.ir import F32, I32, I64, Pointer, Type, Value
from shardline.kernels.cpu.isa import Isa, Vectors, supported

Arguments = Any  # a namespace with a Value or Pointer for each of a kernel's ARGUMENTS, and `next_task`
INT, REAL = "int", "real"


class Kernel:
    """A frozen dataclass whose fields are fixed at compile time, and whose `emit` writes one task's work."""

    ARGUMENTS: ClassVar[Mapping[str, Type]]  # INT, REAL, or the element type of an array

    def emit(self, code: Vectors, given: Arguments, task: Value, scratch: Pointer) -> None:
        raise NotImplementedError

    def scratch_bytes(self) -> int:
        return 0

    def pack(self, values: Mapping[str, Any]) -> NDArray[np.int64]:
        """The block of arguments that the compiled kernel reads. An array left as None is a null address."""
        words = []
        for name, kind in self.ARGUMENTS.items():
            value = values[name]
            if isinstance(value, np.ndarray):
                value = value.ctypes.data
            words.append(np.float32(value).view(np.int32) if kind is REAL else value or 0)
        return np.array(words, np.int64)


def generate(module: Any, kernel: Kernel, isa: Isa) -> Any:
    """Add `void kernel(arguments, task, next_task, scratch)` to an LLVM module.

    `next_task` is for prefetching: the one that this thread runs next, or this one if that is not known.
    """
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 4), _name(kernel, isa))
    function.attributes.add("noinline")
    code = Vectors(ir.IRBuilder(function.append_basic_block()), isa)
    body = function.append_basic_block()
    code.builder.branch(body)  # the entry block is kept for stack slots
    code.builder.position_at_end(body)
    block, task, next_task, scratch = (code.wrap(argument) for argument in function.args)
    given: dict[str, Value | Pointer] = {"next_task": next_task}
    for index, (name, kind) in enumerate(kernel.ARGUMENTS.items()):
        word = code.address(block, I64)[index]
        if kind is REAL:
            word = word.cast("trunc", I32).view(F32)
        given[name] = word if kind is INT or kind is REAL else code.address(word, kind)
    kernel.emit(code, types.SimpleNamespace(**given), task, code.address(scratch, F32))
    code.builder.ret_void()
    return function


def host_isas() -> list[Isa]:
    """What Numba's target allows, best first. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES narrow it."""
    return supported(_target()[2])


def cached(function: Callable[..., Any], name: str, scope: Mapping[str, Any]) -> Callable[..., Any]:
    """A copy of `function` that Numba will cache in a file of its own, under the user's cache folder.

    Numba only notices changes to the file that a function is in, and two processes that add to one function's
    cache can swap entries. So the file's name stands for all the sources, the target CPU and `name`.
    """
    if not numba.config.CACHE_DIR:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        os.environ["NUMBA_CACHE_DIR"] = numba.config.CACHE_DIR = str(home / "shardline" / "cpu")
    copy = types.FunctionType(function.__code__, {**function.__globals__, **scope})
    copy.__qualname__ = copy.__name__ = f"{name}_{_digest()}"
    return copy


@cache
def compiled(kernel: Kernel, isa: Isa) -> Any:
    """The kernel as a C callback; see its `address`."""

    @intrinsic
    def body(_: Any, block: Any, task: Any, next_task: Any, scratch: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            builder.call(generate(builder.module, kernel, isa), arguments)

        return numba.void(block, task, next_task, scratch), emit

    entry = cached(_entry, f"call_{_name(kernel, isa)}", {"_body": body})
    return numba.cfunc("void(int64, int64, int64, int64)", cache=True)(entry)


_body: Any = None  # each copy of `_entry` is given its own


def _entry(block: int, task: int, next_task: int, scratch: int) -> None:
    _body(block, task, next_task, scratch)


def _name(kernel: Kernel, isa: Isa) -> str:
    return f"{type(kernel).__name__}_{hashlib.sha256(repr((kernel, isa)).encode()).hexdigest()[:16]}"


def _target() -> tuple[str, str, str]:
    return cpu_target.target_context.codegen().magic_tuple()


@cache
def _digest() -> str:
    kernels = Path(__file__).parents[1]
    sources = [
        *kernels.glob("cpu/*.py"),
        kernels / "pages/layout.py",
        kernels / "weights.py",
        kernels / "batch.py",
    ]
    return hashlib.sha256(
        b"".join(map(Path.read_bytes, sorted(sources))) + repr(_target()).encode()
    ).hexdigest()[:16]
