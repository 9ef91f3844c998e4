"""Compiles a module for a real GPU, which needs no driver."""

import re
from dataclasses import dataclass

from cuda.bindings import nvrtc

from shardline.kernels.cuda.device import COMPILER_OPTIONS

_CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")  # what CuPy adds to ours


@dataclass(frozen=True)
class Resources:
    registers: int
    local_bytes: int  # the stack frame, which holds spills and arrays that did not fit registers
    shared_bytes: int


def compile_module(module, architecture):
    """The cubin, and what each kernel uses."""
    options = [*COMPILER_OPTIONS, *_CUPY_OPTIONS, f"-arch={architecture}", "--ptxas-options=-v", "--no-cache"]
    _, program = nvrtc.nvrtcCreateProgram(module.source().encode(), module.file.encode(), 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    report = log.decode()
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, report
    cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    nvrtc.nvrtcDestroyProgram(program)
    pattern = (
        r"entry function '(\w+)'.*?(\d+) bytes stack frame.*?Used (\d+) registers(?:[^\n]*?(\d+) bytes smem)?"
    )
    return bytes(cubin), {
        name: Resources(int(registers), int(local), int(shared or 0))
        for name, local, registers, shared in re.findall(pattern, report, re.DOTALL)
    }
