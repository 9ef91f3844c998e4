"""Model files of every supported format, opened as one kind of checkpoint."""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace

from shardline.config.engine import ModelSource
from shardline.config.errors import SetupError
from shardline.kernels.backend import Progress
from shardline.workers.architecture import EMBEDDING, Architecture
from shardline.workers.checkpoints.apr import read_apr
from shardline.workers.checkpoints.containers import identify
from shardline.workers.checkpoints.files import MAX_HEADER_BYTES, TEMPLATE_FOLDER, Folder
from shardline.workers.checkpoints.flat import read_flat
from shardline.workers.checkpoints.gguf import read_gguf
from shardline.workers.checkpoints.locate import Location, absolute, locate
from shardline.workers.checkpoints.safetensors import read_safetensors
from shardline.workers.checkpoints.tensors import Contents, Tensors

_TEXT_FILE = re.compile(
    rf"(tokenizer(_config)?|special_tokens_map|generation_config)\.json|chat_template\.(json|jinja)"
    rf"|{TEMPLATE_FOLDER}/\w+\.jinja"
)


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
    # A local pin is "weights-text". Only the weights must match: a stage's node needs no tokenizer.
    if source.pin and source.pin.partition("-")[0] != pin:
        raise SetupError(
            f"{location.name}: the weights differ from those deployed (fingerprint {pin}, not {source.pin})"
        )
    tokenizer = source.tokenizer and absolute(source.tokenizer)
    if not (source.pin or location.folder.commit):
        pin += "-" + _text_fingerprint(location.folder, contents, tokenizer)
    pinned = replace(source, model=location.name, tokenizer=tokenizer, pin=source.pin or pin)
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


def _text_fingerprint(folder: Folder, contents: Contents, tokenizer: str | None) -> str:
    """Of the local files that the tokenizer and template can come from, so that an edit is a new revision."""
    first = contents.tensors[EMBEDDING].file  # a GGUF or APR header holds them
    header = min(tensor.offset for tensor in contents.tensors.values() if tensor.file is first)
    digest, chosen = hashlib.sha256(first.read(0, min(header, MAX_HEADER_BYTES))), None
    if tokenizer and os.path.exists(tokenizer):
        override = locate(tokenizer)
        folder, chosen = override.folder, override.file
    for name in sorted(folder.names):
        if name == chosen or _TEXT_FILE.fullmatch(name):
            with suppress(SetupError):  # loading the tokenizer reports it, if the file is needed
                file = folder.open(name)
                digest.update(name.encode(errors="replace") + file.read(0, min(file.size, MAX_HEADER_BYTES)))
    return digest.hexdigest()[:8]
