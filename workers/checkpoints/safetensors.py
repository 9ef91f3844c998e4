"""Hugging Face checkpoints: config.json beside one safetensors file, or beside an index of several."""

import re
from collections.abc import Iterator
from dataclasses import replace

from shardline.kernels.formats import FORMATS
from shardline.workers.architecture import HEAD
from shardline.workers.checkpoints.files import File, Folder
from shardline.workers.checkpoints.locate import SHARD_INDEX
from shardline.workers.checkpoints.tensors import Contents, Tensor, assemble, by_name, without_copied_head
from shardline.workers.families import read_architecture

_TYPES = ("F32", "F16", "BF16")
_SHARD = re.compile(r"-\d+-of-\d+\.safetensors$")


def read_safetensors(folder: Folder, name: str) -> Contents:
    architecture = read_architecture(folder.open("config.json").fields())
    names = [name]
    if name == SHARD_INDEX or _SHARD.search(name):
        shards = folder.open(SHARD_INDEX).fields().section("weight_map")
        names = sorted({shards.text(tensor) for tensor in shards.values})
    files = [folder.open(name) for name in names]
    tensors = by_name((tensor.name, tensor) for file in files for tensor in _tensors(file))
    if architecture.tied:
        tensors = without_copied_head(tensors)
        architecture = replace(architecture, tied=HEAD not in tensors)
    return assemble(folder.label, architecture, tensors, adjacent_pairs=False)


def is_safetensors(opening: bytes) -> bool:
    return opening[4:9] == b"\0\0\0\0{"


def _tensors(file: File) -> Iterator[Tensor]:
    if not is_safetensors(opening := file.opening()):
        raise file.refuse("this is not a safetensors file")
    length = int.from_bytes(opening[:8], "little")
    header = file.fields(file.read(8, length))
    for name in header.values:
        if name == "__metadata__" or name.endswith("rotary_emb.inv_freq"):  # config.json gives those
            continue
        entry = header.section(name)
        shape, extent = entry.items("shape", int), entry.items("data_offsets", int)
        if (kind := entry.text("dtype")) not in _TYPES:
            raise file.refuse(f"tensor {name!r} has type {kind}; {', '.join(_TYPES)} are supported")
        if len(extent) != 2 or not 0 <= extent[0] < 2**64 or len(shape) > 8:
            raise file.refuse(f"tensor {name!r} has invalid offsets or an invalid shape")
        tensor = Tensor(name, file, FORMATS[kind], tuple(shape), 8 + length + extent[0])
        yield tensor.checked(extent[1] - extent[0])
