"""Instruction sets, and the few vector operations that differ between them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

from llvmlite import ir

from shardline.kernels.cpu.ir import F32, HALF, I8, I16, I32, Code, Operand, Pointer, Value, like

LOG2_E = math.log2(math.e)
WHOLE, WHOLE_BITS = 1.5 * 2**23, 0x4B400000  # adding this float rounds to an integer, left in the low bits
_EXP2 = (1.0, 0.69314718, 0.24022212, 0.05550327, 0.00967077, 0.00133953)  # 2^x within 3e-6 for |x| <= 0.5


@dataclass(frozen=True)
class Isa:
    name: str
    features: tuple[str, ...]  # what LLVM calls the instructions it needs
    lanes: int
    registers: int
    dot: Literal["vnni", "maddubs", "sdot", "widen"]
    converts_half: bool = True
    fuses: bool = True  # whether a multiply-add rounds once
    bfloat_dot: bool = False

    def dot_removes_zero(self, bits: int) -> bool:
        """Whether `Vectors.dot` has already taken 128 from each code."""
        return bits == 8 and self.dot != "vnni"


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
ISAS = {  # best first
    isa.name: isa
    for isa in (
        Isa("avx512-bf16", (*_AVX512, "avx512bf16"), 16, 32, "vnni", bfloat_dot=True),
        Isa("avx512-vnni", _AVX512, 16, 32, "vnni"),
        Isa("avx-vnni", (*_AVX2, "avxvnni"), 8, 16, "vnni"),
        Isa("avx2", _AVX2, 8, 16, "maddubs"),
        Isa("arm-dot", ("neon", "dotprod"), 4, 32, "sdot"),
        Isa("portable", (), 4, 16, "widen", converts_half=False, fuses=False),
    )
}


def supported(features: str) -> list[Isa]:
    """The instruction sets that an LLVM feature string such as `+avx2,-sse4a` allows, best first."""
    present = set(features.split(","))
    return [isa for isa in ISAS.values() if all(f"+{name}" in present for name in isa.features)]


class Vectors(Code):
    """`Code` for one instruction set."""

    def __init__(self, builder: Any, isa: Isa) -> None:
        super().__init__(builder, isa.lanes)
        self.isa = isa
        self.bytes = ir.VectorType(I8, 4 * isa.lanes)

    def dot(self, total: Value, pairs: Sequence[tuple[Value, Value]], bits: int) -> Value:
        """For each pair, add each lane's four unsigned `bits`-wide codes times its four signed bytes."""
        if self.isa.dot == "vnni":
            for codes, inputs in pairs:
                total = self.call(
                    f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}", self.ints, total, codes, inputs
                )
            return total
        if bits == 8:  # these instructions cannot take a full unsigned byte
            pairs = [(codes ^ 0x80808080, inputs) for codes, inputs in pairs]
        as_bytes = [(codes.view(self.bytes), inputs.view(self.bytes)) for codes, inputs in pairs]
        if self.isa.dot == "maddubs":
            return self._dot_in_halves(total, as_bytes, bits)
        for codes, inputs in as_bytes:
            if self.isa.dot == "sdot":
                total = self.call("llvm.aarch64.neon.sdot.v4i32.v16i8", self.ints, total, codes, inputs)
            else:
                products = (codes.cast("sext", I16) * inputs.cast("sext", I16)).cast("sext", I32)
                total = sum((products.shuffle(range(i, 4 * self.lanes, 4)) for i in range(4)), total)
        return total

    def _dot_in_halves(self, total: Value, pairs: list[tuple[Value, Value]], bits: int) -> Value:
        shorts = ir.VectorType(I16, 2 * self.lanes)
        if bits == 8:
            sign = "llvm.x86.avx2.psign.b"
            pairs = [(self.call(sign, self.bytes, w, w), self.call(sign, self.bytes, x, w)) for w, x in pairs]
        products = [self.call("llvm.x86.avx2.pmadd.ub.sw", shorts, *pair) for pair in pairs]
        run = max(1, 128 >> bits)  # so many sums of two products fit in 16 bits
        for start in range(0, len(products), run):
            # A saturating add, though it never saturates, keeps LLVM from regrouping the sum and spilling.
            part = reduce(lambda a, b: self.math("sadd.sat", a, b), products[start : start + run])
            total += self.call("llvm.x86.avx2.pmadd.wd", self.ints, part, self.convert(1, shorts))
        return total

    def bfloat_dot(self, total: Value, a: Value, b: Value) -> Value:
        return self.call("llvm.x86.avx512bf16.dpbf16ps.512", self.reals, total, a, b)

    def from_half(self, bits: Value) -> Value:
        if self.isa.converts_half:
            return bits.view(like(bits.type, HALF)).cast("fpext", F32)
        wide, reals = bits.cast("zext", I32), like(bits.type, F32)
        size = (wide & 0x7FFF) << 13
        finite = (size.view(reals) * 2.0**112).view(wide.type)
        return (self.select(size < 0x7C00 << 13, finite, size | 0x7F800000) | (wide & 0x8000) << 16).view(
            reals
        )

    def to_half(self, value: Value) -> Value:
        if self.isa.converts_half:
            return value.cast("fptrunc", HALF).view(like(value.type, I16))
        ints = like(value.type, I32)
        size = abs(value).view(ints)
        normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
        tiny = (abs(value) + 0.5).view(ints) - 0x3F000000  # the addition rounds to a multiple of 2^-24
        rounded = self.select(size < 113 << 23, tiny, self.min(normal, 0x7C00))
        return (rounded | value.view(ints) >> 16 & 0x8000).cast("trunc", I16)

    def halves(self, source: Pointer, offset: Operand = 0) -> Value:
        return self.from_half(source.to(I16).vector(offset))

    def round(self, value: Value) -> Value:
        """To the nearest whole number, for sizes below 2^22."""
        return value + WHOLE - WHOLE

    def whole_times(self, biased: Value, scale: Value) -> Value:
        """An integer below 2^22 that has WHOLE_BITS added, times a scale of at most 22 significant bits.

        As a float it is WHOLE plus the integer, so it needs no conversion, and no bit of the result changes.
        """
        real = biased.view(self.reals)
        return self.fma(real, scale, scale * -WHOLE) if self.isa.fuses else (real - WHOLE) * scale

    def exp2(self, x: Value, floor: float = -125.0) -> Value:
        """2^x for x up to 126, and exactly 0 below `floor`."""
        shifted = x + WHOLE
        fraction = x - (shifted - WHOLE)
        power = reduce(
            lambda total, term: self.fma(total, fraction, term), _EXP2[-2::-1], self.splat(_EXP2[-1])
        )
        scaled = (power.view(self.ints) + (shifted.view(self.ints) << 23)).view(self.reals)
        return self.select(x >= floor, scaled, 0.0)

    def hadamard(self, parts: Sequence[Value]) -> list[Value]:
        """Rotate the head that these vectors make up, as `pages.layout.hadamard` does."""
        size = len(parts) * self.lanes
        block, result = size & -size, list(parts)
        for stride in (1 << level for level in range(block.bit_length() - 1)):
            if stride < self.lanes:
                signs = self.constant([-1.0 if lane & stride else 1.0 for lane in range(self.lanes)])
                partners = [lane ^ stride for lane in range(self.lanes)]
                result = [self.fma(part, signs, part.shuffle(partners)) for part in result]
            else:
                far = stride // self.lanes
                result = [
                    result[i ^ far] - x if i & far else x + result[i ^ far] for i, x in enumerate(result)
                ]
        return [part * block**-0.5 for part in result]

    def store_some(self, target: Pointer, value: Value, count: Value) -> None:
        """Store the first `count` lanes, which may be none or all."""
        with self.either(count >= self.lanes) as (whole, part):
            with whole:
                target[0] = value
            with part, self.loop(0, count) as lane:
                target[lane] = value[lane]
