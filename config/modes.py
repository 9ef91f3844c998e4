"""The ways a KV tile can be encoded, and their `MODE/SCHEME/BITS[/ESCAPE_DTYPE]` spelling."""

from dataclasses import dataclass
from enum import IntEnum


class Scheme(IntEnum):
    """Numbered for the kernels, which read a scheme from each directory entry."""

    FLOAT16 = 0
    FLOAT32 = 1
    AFFINE = 2
    SYMMETRIC = 3
    LUT = 4
    TURBO3 = 5
    INT8 = 6
    SKETCH = 7
    PROJECT = 8


_ESCAPES = {Scheme.FLOAT16: 16, Scheme.FLOAT32: 32, Scheme.INT8: 8}
_CODED = {  # scheme: its family and the code widths it takes
    Scheme.AFFINE: ("M0", range(2, 9)),
    Scheme.SYMMETRIC: ("M0", range(2, 9)),
    Scheme.LUT: ("M1", range(2, 5)),
    Scheme.SKETCH: ("M2", range(2, 9)),
    Scheme.PROJECT: ("M4", range(2, 9)),
    Scheme.TURBO3: ("T3", range(3, 4)),
}


@dataclass(frozen=True)
class Mode:
    scheme: Scheme
    bits: int

    @classmethod
    def parse(cls, text: str) -> "Mode":
        """Read a mode in any letter case. Raises ValueError saying what is wrong with it."""
        family, *rest = (part.strip().lower() for part in text.split("/"))
        if family == "m3":
            return cls._parse_escape(text, rest)
        schemes = {s.name.lower(): s for s, (name, _) in _CODED.items() if name.lower() == family}
        if not schemes:
            raise ValueError(f"{text!r} is not a mode: it must start with M0, M1, M2, M3, M4 or T3")
        if len(rest) != 2 or rest[0] not in schemes:
            raise ValueError(f"{text!r} is not a mode: write {family.upper()}/{'|'.join(schemes)}/BITS")
        widths = [str(bits) for bits in _CODED[schemes[rest[0]]][1]]
        if rest[1] not in widths:
            raise ValueError(f"{text!r} is not a mode: its bits must be one of {', '.join(widths)}")
        return cls(schemes[rest[0]], int(rest[1]))

    @classmethod
    def _parse_escape(cls, text: str, rest: list[str]) -> "Mode":
        # An escape has no scheme or bits of its own, so the long spelling's middle parts say nothing.
        if len(rest) >= 2 and rest[0] in ("affine", "symmetric") and rest[1].isdecimal():
            rest = rest[2:]
        for scheme, bits in _ESCAPES.items():
            if (rest or ["float16"]) == [scheme.name.lower()]:
                return cls(scheme, bits)
        raise ValueError(f"{text!r} is not a mode: write M3/float16, M3/float32 or M3/int8")

    @property
    def tag(self) -> int:
        """The byte that stands for this mode in the page directory."""
        return self.scheme << 4 | self.bits & 15

    @classmethod
    def from_tag(cls, tag: int) -> "Mode":
        scheme = Scheme(tag >> 4)
        return cls(scheme, _ESCAPES.get(scheme, tag & 15))

    def __str__(self) -> str:
        name = self.scheme.name.lower()
        return f"M3/{name}" if self.scheme in _ESCAPES else f"{_CODED[self.scheme][0]}/{name}/{self.bits}"


FLOAT16 = Mode(Scheme.FLOAT16, 16)
FLOAT32 = Mode(Scheme.FLOAT32, 32)
