"""Model files of every supported format, opened as one kind of checkpoint."""

import hashlib
from dataclasses import dataclass, replace

from shardline.config.engine import ModelSource
from shardline.config.errors import SetupError
from shardline.kernels.backend import Progress
from shardline.workers.architecture import Architecture
from shardline.workers.checkpoints.apr import read_apr
from shardline.workers.checkpoints.containers import identify
from shardline.workers.checkpoints.flat import read_flat
from shardline.workers.checkpoints.gguf import read_gguf
from shardline.workers.checkpoints.locate import Location, absolute, locate
from shardline.workers.checkpoints.safetensors import read_safetensors
from shardline.workers.checkpoints.tensors import Contents, Tensors


@dataclass(frozen=True, eq=False)
class Checkpoint:
    source: ModelSource  # pinned, and with absolute paths
    architecture: Architecture
    tensors: Tensors

    def fetch(self, layers: tuple[int, int], progress: Progress) -> None:
        """Download the files that these layers need, and no others."""
        for file in dict.fromkeys(self.tensors[name].file for name in self.architecture.shapes(layers)):
            file.fetch(progress)


def open_checkpoint(source: ModelSource) -> Checkpoint:
    """Read and check the headers. Raises SetupError, also if the weights are not those that were pinned."""
    location = locate(source.model, source.pin)
    contents = _read(location)
    pin = location.folder.commit or _fingerprint(contents)
    if source.pin not in (None, pin):
        raise SetupError(
            f"{location.name}: the weights differ from those deployed (fingerprint {pin}, not {source.pin})"
        )
    pinned = replace(
        source, model=location.name, tokenizer=source.tokenizer and absolute(source.tokenizer), pin=pin
    )
    return Checkpoint(pinned, contents.architecture, contents.tensors)


def _read(location: Location) -> Contents:
    folder, name = location.folder, location.weights()
    match identify(folder, name):
        case "safetensors":
            return read_safetensors(folder, name)
        case "gguf":
            return read_gguf(folder, name)
        case "apr":
            return read_apr(folder.open(name))
        case "flat":
            return read_flat(folder.open(name))


def _fingerprint(contents: Contents) -> str:
    """Of content alone, so that copies on different nodes agree; and of samples, so that it is quick."""
    heads = contents.architecture.heads
    # Rounded, because the last bit of a power may differ between machines.
    rotary = [f"{value:.3g}" for value in (*heads.frequencies, heads.rotary_gain)]
    digest = hashlib.sha256(repr(vars(contents.architecture) | {"heads": (heads.size, rotary)}).encode())
    for name, tensor in sorted(contents.tensors.items()):
        digest.update(
            repr((name, tensor.format.name, tensor.gain, tensor.paired_rows)).encode() + tensor.sample()
        )
    return digest.hexdigest()[:16]
