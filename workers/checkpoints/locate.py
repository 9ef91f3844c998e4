"""From what a user calls a model to its folder, and the file in it that holds or lists the weights."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from shardline.config.errors import SetupError
from shardline.workers.checkpoints.files import Folder, LocalFolder

SHARD_INDEX = "model.safetensors.index.json"
GGUF_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?(:(?P<tag>.+))?", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".apr", ".safetensors", ".bin", ".json")
_DEFAULT_TAG = "Q4_K_M"


@dataclass(frozen=True)
class Location:
    name: str  # the user's, but the same from any working directory
    folder: Folder
    file: str | None = None  # if the user chose one

    def weights(self) -> str:
        if self.file:
            return self.file
        names = self.folder.names
        for usual in ("model.safetensors", SHARD_INDEX):
            if usual in names:
                return usual
        for suffix in (".safetensors", ".apr"):
            if len(found := _ending(self.folder, suffix)) == 1:
                return found[0]
        if ggufs := _ending(self.folder, ".gguf"):
            return ggufs[0] if len(ggufs) == 1 else _tagged(self.folder, _DEFAULT_TAG)
        if _ending(self.folder, ".safetensors"):
            raise SetupError(f"{self.name}: {SHARD_INDEX} is missing")
        pickled = any(name.startswith("pytorch_model") or name.endswith((".pt", ".pth")) for name in names)
        note = "; PyTorch's pickled files are never loaded, so convert them to safetensors" * pickled
        raise SetupError(f"{self.name}: found no safetensors, GGUF or APR weights{note}")


def absolute(name: str) -> str:
    """A name that means the same from any working directory."""
    path = os.path.abspath(os.path.expanduser(name))
    return path if os.path.lexists(path) or os.path.isdir(path.rpartition(":")[0]) else name


def locate(name: str, pin: str | None = None) -> Location:
    """A path that exists wins over a hub id, unless the pin is a hub commit."""
    hub_id = _HUB_ID.fullmatch(name)
    commit = pin if pin and re.fullmatch("[0-9a-f]{40}", pin) else None
    if name and not (hub_id and commit):
        path = Path(absolute(name))
        if os.path.isdir(path):
            return Location(str(path), LocalFolder(path))
        if os.path.lexists(path):
            return Location(str(path), LocalFolder(path.parent), path.name)
        parent, _, tag = str(path).rpartition(":")
        if parent and os.path.isdir(parent):
            local = LocalFolder(Path(parent))
            return Location(str(path), local, _tagged(local, tag))
    if not hub_id or (hub_id["repo"].endswith(_FILE_SUFFIXES) and not hub_id["tag"]):
        hint = "" if os.path.isabs(name) else "; a Hugging Face id is written org/repo or org/repo:Q4_K_M"
        raise SetupError(f"{name or repr(name)}: no such file or folder{hint}")

    from shardline.workers.checkpoints.hub import HubFolder  # slow to import

    folder = HubFolder(hub_id["repo"], commit or hub_id["revision"])
    return Location(name, folder, hub_id["tag"] and _tagged(folder, hub_id["tag"]))


def _ending(folder: Folder, suffix: str) -> list[str]:
    """The models with this suffix: each split GGUF once, and none of the GGUF files that are not models."""
    names = (name for name in sorted(folder.names, reverse=True) if name.lower().endswith(suffix))
    models = (name for name in names if not re.match(r"(.*/)?(\.|mmproj|imatrix)", name))
    return sorted({GGUF_PART.sub("", name): name for name in models}.values())


def _tagged(folder: Folder, tag: str) -> str:
    if tag in folder.names:
        return tag
    ggufs = _ending(folder, ".gguf")
    pattern = re.compile(rf"(^|[-._/]){re.escape(tag)}([-./]|$)", re.IGNORECASE)
    found = [name for name in ggufs if pattern.search(name)]
    if len(found) == 1:
        return found[0]
    if not ggufs:
        raise SetupError(f"{folder.label}: has no GGUF files, so none is {tag}")
    raise SetupError(
        f"{folder.label}: {len(found) or 'no'} GGUF files match {tag}; "
        f"put one of these, or its type, after a colon: {', '.join(found or ggufs)}"
    )
