"""KVInfer's flat files: eight numbers, then a Llama's float32 tensors end to end."""

import struct

from shardline.kernels.formats import FORMATS
from shardline.workers.checkpoints.files import File
from shardline.workers.checkpoints.tensors import Contents, Tensor, Tensors, assemble
from shardline.workers.families import MAX_LAYERS, read_architecture
from shardline.workers.fields import Fields

_HEADER = struct.Struct("<7if")
_KEYS = (
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "hidden_size", "intermediate_size"),
    *("vocab_size", "max_position_embeddings", "rope_theta"),
)


def is_flat(opening: bytes) -> bool:
    """The format has no magic, so this asks whether the numbers could be a model's."""
    if len(opening) < _HEADER.size:
        return False
    layers, heads, kv_heads, width, *rest = _HEADER.unpack_from(opening)
    return 0 < layers <= MAX_LAYERS and 0 < kv_heads <= heads <= width and min(rest) > 0


def read_flat(file: File) -> Contents:
    config = dict(zip(_KEYS, _HEADER.unpack(file.read(0, _HEADER.size)), strict=True))
    architecture = read_architecture(
        Fields(file.label, config | {"model_type": "llama", "rms_norm_eps": 1e-5})
    )
    tensors: Tensors = {}
    offset = _HEADER.size
    for name, shape in architecture.shapes().items():  # the order of use is the file's order
        tensors[name] = Tensor(name, file, FORMATS["F32"], shape, offset).checked()
        offset += tensors[name].nbytes
    if offset != file.size:
        raise file.refuse(f"the file has {file.size} bytes, and as a flat Llama file it should have {offset}")
    return assemble(file.label, architecture, tensors, adjacent_pairs=True)
