"""Telling model files apart."""

from typing import Literal

from shardline.workers.checkpoints import gguf_header
from shardline.workers.checkpoints.files import Folder
from shardline.workers.checkpoints.flat import is_flat
from shardline.workers.checkpoints.locate import SHARD_INDEX
from shardline.workers.checkpoints.safetensors import is_safetensors

Container = Literal["safetensors", "gguf", "apr", "flat"]
_CONTAINERS: tuple[Container, ...] = ("safetensors", "gguf", "apr")


def identify(folder: Folder, name: str) -> Container:
    """By content. Failing that by suffix, so that a damaged file gets its own format's complaint."""
    if name == SHARD_INDEX or name.endswith(".safetensors"):
        return "safetensors"  # config.json is judged first, before any weight file is touched
    file = folder.open(name)
    opening = file.opening()
    if opening.startswith(gguf_header.MAGIC):
        return "gguf"
    if opening.startswith(b"APR"):
        return "apr"
    if is_safetensors(opening):
        return "safetensors"
    for container in _CONTAINERS:
        if name.lower().endswith(f".{container}"):
            return container
    if is_flat(opening):
        return "flat"
    if opening.startswith((b"PK\3\4", b"\x80")):
        raise file.refuse("pickled PyTorch files are never loaded; convert this one to safetensors")
    raise file.refuse("this is not a safetensors, GGUF, APR or flat Llama file")
