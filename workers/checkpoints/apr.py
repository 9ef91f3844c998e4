"""APR version 2 files, aprender's model format."""

import math
import re
import struct
import zlib
from dataclasses import dataclass, replace
from typing import Any

from shardline.kernels.formats import FORMATS
from shardline.workers.architecture import EMBEDDING, layer_tensor
from shardline.workers.checkpoints.files import File
from shardline.workers.checkpoints.gguf import standard_name
from shardline.workers.checkpoints.gguf_header import MAX_ENTRIES, Cursor
from shardline.workers.checkpoints.tensors import (
    Contents,
    Tensor,
    Tensors,
    as_tensors_say,
    assemble,
    by_name,
    without_copied_head,
)
from shardline.workers.families import find_family, read_architecture
from shardline.workers.fields import Fields

MAGIC = b"APR\0"
_HEADER = struct.Struct("<4sBBHIQIQQI20x")
_REFUSED_FLAGS = {
    0x1: "compressed",
    0x2: "compressed",
    0x4: "encrypted",
    0x10: "sharded",
    0x800: "column-major",
}
_TYPES = {0: "F32", 1: "F16", 30: "BF16", 12: "Q4_K", 14: "Q6_K", 128: "APR_Q4", 129: "APR_Q8"}
_TYPES |= {8: "APR_Q4", 9: "APR_Q8"}  # their former numbers
_ADJACENT_PAIRS, _SPLIT_HALVES = 0, 2
_CHECKSUM_CHUNK = 4 << 20


@dataclass(frozen=True)
class AprHeader:
    metadata: Fields
    tensor_count: int
    index: int
    data: int


def read_apr_header(file: File) -> AprHeader:
    if (magic := file.opening()[:4]) != MAGIC:
        raise file.refuse(f"this is not an APR version 2 file: its magic is {magic!r}")
    raw = file.read(0, _HEADER.size)
    _, major, minor, flags, count, metadata_at, metadata_size, index, data, checksum = _HEADER.unpack(raw)
    if zlib.crc32(raw[:40] + raw[44:]) != checksum:
        raise file.refuse("the header's checksum is wrong")
    if (major, minor) != (2, 0):
        raise file.refuse(f"APR version {major}.{minor} is not supported; 2.0 is")
    for flag, meaning in _REFUSED_FLAGS.items():
        if flags & flag:
            raise file.refuse(f"{meaning} APR files are not supported")
    if count > MAX_ENTRIES:
        raise file.refuse(f"the header is corrupt: it claims {count} tensors")
    return AprHeader(file.fields(file.read(metadata_at, metadata_size).rstrip(b"\0")), count, index, data)


def read_apr(file: File) -> Contents:
    header = read_apr_header(file)
    metadata, cursor = header.metadata, Cursor(file, header.index)
    stored = [_entry(cursor, header.data) for _ in range(header.tensor_count)]
    tensors = without_copied_head(by_name((standard_name(tensor.name), tensor) for tensor in stored))
    config = _config(metadata, tensors)
    architecture = as_tensors_say(read_architecture(config), tensors)
    # Unless the file says, its rotary pairs lie as they do in the format that its names come from.
    from_gguf = tensors[EMBEDDING].name == "token_embd.weight"
    adjacent = from_gguf and find_family(config, architecture.family).gguf_adjacent_pairs
    pairing = metadata.get("rope_type", _ADJACENT_PAIRS if adjacent else _SPLIT_HALVES)
    if pairing not in (_ADJACENT_PAIRS, _SPLIT_HALVES):
        raise metadata.unsupported("rope_type")
    contents = assemble(file.label, architecture, tensors, pairing == _ADJACENT_PAIRS)
    _verify(file, end=max(tensor.offset + tensor.nbytes for tensor in stored))
    return contents


def _entry(cursor: Cursor, data: int) -> Tensor:
    name, (kind, rank) = cursor.string("H"), cursor.unpack("BB")
    *shape, offset, size = cursor.unpack(f"{rank + 2}Q")
    if kind not in _TYPES or rank > 8:
        raise cursor.file.refuse(f"tensor {name[:200]!r} has an unsupported type ({kind}) or rank ({rank})")
    tensor = Tensor(name, cursor.file, FORMATS[_TYPES[kind]], tuple(shape), data + offset)
    if tensor.format.name != "APR_Q8":
        return tensor.checked(size)
    tensor = replace(tensor, offset=tensor.offset + 4).checked(size - 4)
    (gain,) = struct.unpack("<f", cursor.file.read(data + offset, 4))
    if not math.isfinite(gain):
        raise tensor.refuse(f"has the scale {gain}")
    return replace(tensor, gain=gain)


def _config(metadata: Fields, tensors: Tensors) -> Fields:
    """Any key may be null. The tensors' shapes settle most of them."""

    def size(name: str, axis: int = 0) -> int:
        if name not in tensors:
            raise metadata.refuse(f"tensor {name!r} is missing")
        return tensors[name].shape[axis]

    family = _family(metadata, tensors)
    find_family(metadata, family)
    queries, keys = (size(layer_tensor(0, f"self_attn.{name}_proj.weight")) for name in "qk")
    head_size = metadata.count(
        "head_dim", 0 if "head_dim" in metadata else queries // metadata.count("num_heads")
    )
    layers = sum(name.endswith(".input_layernorm.weight") for name in tensors)
    qwen = family.startswith("qwen")
    like_llama_2 = size(EMBEDDING) <= 32_768 and metadata.count("max_position_embeddings", 1) <= 4096
    if "rope_theta" not in metadata and not (qwen or like_llama_2):
        raise metadata.refuse(
            "rope_theta is missing, and models with this vocabulary or context have no usual value; "
            "convert the model again with its config.json"
        )
    llama_3 = family == "llama" and metadata.positive("rope_theta", 1e4) == 5e5
    scaled = "rope_scaling" in metadata or "rope_parameters" in metadata
    if llama_3 and metadata.count("max_position_embeddings", 1) > 8192 and not scaled:
        raise metadata.refuse(
            "rope_scaling is missing, which Llama 3.1 and later need; use the safetensors or GGUF model"
        )
    config: dict[str, Any] = dict(metadata.values) | {
        "model_type": family,
        "head_dim": head_size,
        "hidden_size": metadata.count("hidden_size", size(EMBEDDING, -1)),
        "vocab_size": size(EMBEDDING),
        "intermediate_size": metadata.count("intermediate_size", size(layer_tensor(0, "mlp.up_proj.weight"))),
        "num_hidden_layers": metadata.count("num_layers", layers),
        "num_attention_heads": metadata.count("num_heads", queries // head_size),
        "num_key_value_heads": metadata.count("num_kv_heads", keys // head_size),
        "rope_theta": metadata.positive("rope_theta", 1e6 if qwen else 1e4),
        "rms_norm_eps": metadata.positive("rms_norm_eps", 1e-6 if qwen else 1e-5),
        "sliding_window": metadata.get("sliding_window"),
        "quantization": None,  # it describes the tensors' types, which the index gives too
    }
    return Fields(metadata.origin, config)


def _family(metadata: Fields, tensors: Tensors) -> str:
    if "architecture" in metadata:
        return re.sub(r"(\.\d|forcausallm)$", "", metadata.text("architecture").lower())
    if layer_tensor(0, "self_attn.q_norm.weight") in tensors:
        return "qwen3"
    return "qwen2" if layer_tensor(0, "self_attn.q_proj.bias") in tensors else "llama"


def _verify(file: File, end: int) -> None:
    """Check the file's own checksum, if it has one: four last bytes that follow only zero padding."""
    body = file.size - 4
    if not 0 <= body - end < 4096 or any(file.read(end, body - end)):
        return
    stated, checksum = int.from_bytes(file.read(body, 4), "little"), 0
    for start in range(0, body if stated else 0, _CHECKSUM_CHUNK):
        checksum = zlib.crc32(file.array(start, min(_CHECKSUM_CHUNK, body - start)).data, checksum)
    if checksum != stated:
        raise file.refuse("the file's checksum is wrong, so its weights are damaged")
