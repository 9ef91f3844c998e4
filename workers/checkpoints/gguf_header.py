"""The header of a GGUF file. String arrays are only skipped until someone asks, as stages never do."""

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardline.kernels.formats import FORMATS
from shardline.workers.checkpoints.files import MAX_HEADER_BYTES, File
from shardline.workers.checkpoints.tensors import Tensor
from shardline.workers.fields import Fields

MAGIC = b"GGUF"
MAX_ENTRIES = 1 << 16  # of tensors, and of metadata keys
_MAX_ARRAY = 1 << 22
_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")
TYPE_NAMES = {
    **{0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K"},
    **{
        11: "Q3_K",
        12: "Q4_K",
        13: "Q5_K",
        14: "Q6_K",
        15: "Q8_K",
        16: "IQ2_XXS",
        17: "IQ2_XS",
        18: "IQ3_XXS",
    },
    **{19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32"},
    **{27: "I64", 28: "F64", 29: "IQ1_M", 30: "BF16", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"},
    **{34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0"},
}


class Cursor:
    """Reads a header of unknown length from its start, fetching more of the file as it goes."""

    def __init__(self, file: File, start: int = 0) -> None:
        self.file, self.position = file, 0
        self._start, self._data = start, bytearray()

    def _reach(self, end: int) -> None:
        if end > len(self._data):
            limit = min(self.file.size - self._start, MAX_HEADER_BYTES)
            if end > limit:
                raise self.file.refuse(
                    f"the header is truncated or corrupt: it needs {self._start + end} bytes "
                    f"of a file that has {self.file.size}"
                )
            held = len(self._data)
            self._data += self.file.read(self._start + held, min(end + (1 << 18), limit) - held)

    def take(self, size: int) -> bytearray:
        self._reach(end := self.position + size)
        data, self.position = self._data[self.position : end], end
        return data

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def string(self, length_type: str = "Q") -> str:
        return self.take(*self.unpack(length_type)).decode(errors="replace")

    def strings(self, count: int) -> "Strings":
        start = position = self.position
        data, length_at = self._data, _LENGTH.unpack_from
        for _ in range(count):
            if position + 8 > len(data):
                self._reach(position + 8)
            position += 8 + length_at(data, position)[0]
        return Strings(self.take(position - start))


@dataclass(frozen=True, repr=False)
class Strings:
    data: bytearray

    def decode(self) -> list[str]:
        found, data, position = [], self.data, 0
        while position < len(data):
            start = position + 8
            position = start + _LENGTH.unpack_from(data, position)[0]
            found.append(data[start:position].decode(errors="replace"))
        return found


@dataclass(frozen=True)
class Header:
    file: File
    metadata: Fields  # arrays are `Strings` or NumPy's
    entries: list[tuple[str, tuple[int, ...], int, int]]  # name, shape, type, offset in the file

    def tensors(self) -> list[Tensor]:
        found = []
        for name, shape, kind, offset in self.entries:
            if (kind_name := TYPE_NAMES.get(kind, f"number {kind}")) not in FORMATS:
                supported = ", ".join(known for known in TYPE_NAMES.values() if known in FORMATS)
                raise self.file.refuse(
                    f"tensor {name[:200]!r} has type {kind_name}; {supported} are supported"
                )
            found.append(Tensor(name, self.file, FORMATS[kind_name], shape, offset).checked())
        return found


def read_header(file: File) -> Header:
    if (magic := file.opening()[:4]) != MAGIC:
        raise file.refuse(f"this is not a GGUF file: its magic is {magic!r}")
    cursor = Cursor(file)
    _, version, tensor_count, key_count = cursor.unpack("4sIQQ")
    if version not in (2, 3):
        raise file.refuse(f"GGUF version {version} is not supported; little-endian versions 2 and 3 are")
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise file.refuse(f"the header is corrupt: it claims {tensor_count} tensors and {key_count} keys")
    metadata = Fields(file.label, dict(_pair(cursor) for _ in range(key_count)))
    entries = [_entry(cursor) for _ in range(tensor_count)]
    alignment = metadata.count("general.alignment", 32)
    data = -(-cursor.position // alignment) * alignment
    for name, _, _, offset in entries:
        if offset % alignment:
            raise file.refuse(f"tensor {name[:200]!r} has offset {offset}, not a multiple of {alignment}")
    return Header(
        file, metadata, [(name, shape, kind, data + offset) for name, shape, kind, offset in entries]
    )


def _pair(cursor: Cursor) -> tuple[str, Any]:
    key, (kind,) = cursor.string(), cursor.unpack("I")
    if kind in _SCALARS:
        return key, cursor.unpack(_SCALARS[kind])[0]
    if kind == _STRING:
        return key, cursor.string()
    if kind == _ARRAY:
        kind, count = cursor.unpack("IQ")
        if count > _MAX_ARRAY:
            raise cursor.file.refuse(f"the header is corrupt: {key[:200]!r} claims {count} items")
        if kind == _STRING:
            return key, cursor.strings(count)
        if kind in _SCALARS:
            item = np.dtype(f"<{_SCALARS[kind]}")
            return key, np.frombuffer(cursor.take(count * item.itemsize), item)
    raise cursor.file.refuse(f"the header is corrupt: {key[:200]!r} has value type {kind}")


def _entry(cursor: Cursor) -> tuple[str, tuple[int, ...], int, int]:
    name, (rank,) = cursor.string(), cursor.unpack("I")
    if rank > 4:
        raise cursor.file.refuse(f"the header is corrupt: tensor {name[:200]!r} has {rank} dimensions")
    *sizes, kind, offset = cursor.unpack(f"{rank}QIQ")
    return name, tuple(reversed(sizes)), kind, offset
