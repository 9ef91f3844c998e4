"""A model's files, read by position so that no mapping or whole copy of them stays in memory."""

import json
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from shardline.config.errors import SetupError
from shardline.kernels.backend import Progress
from shardline.kernels.formats import Bytes
from shardline.workers.fields import Fields

MAX_HEADER_BYTES = 128 << 20  # of any metadata; the largest real tokenizers take a quarter of this
TEMPLATE_FOLDER = "additional_chat_templates"  # the one subfolder that a local model may need
_LFS_POINTER = b"version https://git-lfs"


class File(ABC):
    label: str  # for messages
    size: int

    @abstractmethod
    def _read_into(self, buffer: memoryview, offset: int) -> int:
        """Fill the start of `buffer`, and say how far."""

    def fetch(self, progress: Progress) -> None:  # noqa: B027  (a local file has nothing to do)
        """Bring the whole file to this machine, ahead of reading much of it."""

    def refuse(self, reason: str) -> SetupError:
        return SetupError(f"{self.label}: {reason}")

    def array(self, offset: int, size: int) -> Bytes:
        if offset + size > self.size:
            raise self.refuse(f"the file is truncated: it has {self.size} bytes and needs {offset + size}")
        data, done = np.empty(size, np.uint8), 0
        while done < size:
            if not (count := self._read_into(data.data[done:], offset + done)):
                raise self.refuse("the file shrank while it was being read")
            done += count
        return data

    def read(self, offset: int, size: int) -> bytes:
        """Some metadata."""
        if size > MAX_HEADER_BYTES:
            raise self.refuse(f"{size} bytes of metadata is over the limit of {MAX_HEADER_BYTES}")
        return self.array(offset, size).tobytes()

    def opening(self) -> bytes:
        """The first bytes, which tell formats apart. Refuses files that only stand in for their content."""
        if not self.size:
            raise self.refuse("the file is empty")
        start = self.read(0, min(self.size, 64))
        if start.startswith(_LFS_POINTER):
            raise self.refuse("this is a Git LFS pointer, not the file itself; run `git lfs pull`")
        return start

    def text(self) -> str:
        self.opening()
        data = self.read(0, self.size)
        try:
            return data.decode(json.detect_encoding(data))  # editors add byte order marks
        except UnicodeError as error:
            raise self.refuse(f"the file is not UTF-8 text: {error}") from None

    def fields(self, content: str | bytes | None = None) -> Fields:
        """The JSON object that is the whole file, or else this part of it."""
        try:
            values = json.loads(self.text() if content is None else content)
        except (ValueError, RecursionError) as error:
            raise self.refuse(f"invalid JSON: {error}") from None
        if not isinstance(values, dict):
            raise self.refuse("expected a JSON object")
        return Fields(self.label, values)


@contextmanager
def reading(label: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"{label}: {error.strerror or error}") from None


class LocalFile(File):
    """Stays open, so that a file replaced by rename during a load cannot mix two models."""

    def __init__(self, path: Path) -> None:
        self.label = str(path)
        with reading(path):
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a named pipe must not hang
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        with reading(self.label):
            return os.preadv(self._descriptor, [buffer], offset)


class Folder(ABC):
    label: str
    names: frozenset[str]
    commit: str | None = None  # of a hub repository

    @abstractmethod
    def _open(self, name: str) -> File: ...

    def open(self, name: str) -> File:
        if name not in self.names:
            raise SetupError(f"{self.label}: {name} is missing")
        return self._open(name)

    def fields(self, name: str) -> Fields:
        """A JSON file that may be absent."""
        return self.open(name).fields() if name in self.names else Fields(f"{self.label}/{name}", {})


class LocalFolder(Folder):
    def __init__(self, path: Path) -> None:
        self.label, self._path = str(path), path
        with reading(path):
            templates = (f"{TEMPLATE_FOLDER}/{file.name}" for file in path.glob(f"{TEMPLATE_FOLDER}/*"))
            self.names = frozenset([*os.listdir(path), *templates])

    def _open(self, name: str) -> File:
        return LocalFile(self._path / name)
