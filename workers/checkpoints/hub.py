"""A Hugging Face repository at one commit. Headers are read by range; a file is downloaded when needed."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from shardline.config.errors import SetupError
from shardline.kernels.backend import Progress
from shardline.workers.checkpoints.files import File, Folder, LocalFile

T = TypeVar("T")
_PATIENCE = 30.0  # seconds to wait for the hub's answer,
_PATIENCE_IF_CACHED = 2.0  # and when the cache has one too
_BLOCK = 1 << 20
_SMALL_FILES = ["config.json", ".gitattributes"]  # a repository has one of them at least
_RANGED = (".safetensors", ".gguf")
_FAILURES = (OSError, ValueError, errors.HTTPError, errors.RevisionResolutionError, errors.XetDownloadError)


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        raise SetupError(f"{repo}: {_reason(error)}") from None


def _reason(error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError | errors.RevisionResolutionError):
        error = error.__cause__ or error
    if isinstance(error, errors.GatedRepoError):
        return "the model is gated; accept its terms on Hugging Face and set HF_TOKEN on every node"
    if isinstance(error, errors.RevisionNotFoundError):
        return "Hugging Face has no such revision"
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return (
            f"no such file or folder, and Hugging Face has no such model or denies access "
            f"(HTTP {error.response.status_code}); a private model needs HF_TOKEN"
        )
    if hub.is_offline_mode():
        return "the model is not wholly in the Hugging Face cache, and HF_HUB_OFFLINE is set"
    detail = next(iter(str(error).splitlines()), "") or "no answer in time"
    return f"the model could not be fetched from Hugging Face: {detail}"


def _within(seconds: float, call: Callable[[], T]) -> T:
    """The hub's metadata calls have no time limit of their own, and a name lookup cannot be given one."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result(seconds)


def _resolve(repo: str, revision: str | None) -> str:
    def ask() -> str:
        return hub.resolve_revision(repo, revision=revision).resolved

    try:
        cached = hub.resolve_revision(repo, revision=revision, local_files_only=True).resolved
    except errors.RevisionResolutionError:
        return _within(_PATIENCE, ask)
    if cached != revision and not hub.is_offline_mode():
        with suppress(*_FAILURES):
            return _within(_PATIENCE_IF_CACHED, ask)
    return cached


def _list_sizes(repo: str, commit: str) -> dict[str, int]:
    def cached() -> dict[str, int]:
        return {file.path: file.size for file in hub.get_cached_repo_tree(repo, revision=commit)}

    with suppress(errors.CachedRepoTreeNotFoundError):
        return cached()
    # Any snapshot stores the listing. Offline, this finds whatever another program has cached.
    snapshot = Path(
        _within(_PATIENCE, lambda: hub.snapshot_download(repo, revision=commit, allow_patterns=_SMALL_FILES))
    )
    with suppress(errors.CachedRepoTreeNotFoundError):
        return cached()
    return {
        str(path.relative_to(snapshot)): path.stat().st_size for path in snapshot.rglob("*") if path.is_file()
    }


class HubFolder(Folder):
    commit: str

    def __init__(self, repo: str, revision: str | None) -> None:
        self.label = repo
        with _explained(repo):
            self.commit = _resolve(repo, revision)
            self._sizes = _list_sizes(repo, self.commit)
        self.names = frozenset(self._sizes)

    def _open(self, name: str) -> File:
        return _HubFile(self.label, self.commit, name, self._sizes[name])


class _HubFile(File):
    def __init__(self, repo: str, commit: str, name: str, size: int) -> None:
        self.label, self.size = f"{repo}/{name}", size
        self._repo, self._commit, self._name = repo, commit, name
        self._local: LocalFile | None = None
        cached = hub.try_to_load_from_cache(repo, name, revision=commit)
        if isinstance(cached, str) or not name.endswith(_RANGED):
            self._download()

    def fetch(self, progress: Progress) -> None:
        if not self._local:
            progress(f"downloading {self.label} ({self.size / 2**20:,.0f} MiB)")
            self._download()

    def _download(self) -> None:
        with _explained(self._repo):
            self._local = LocalFile(Path(hub.hf_hub_download(self._repo, self._name, revision=self._commit)))
        if self._local.size != self.size:
            raise self._local.refuse(
                f"the cached file has {self._local.size} bytes, not {self.size}; delete it"
            )

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        if self._local:
            return self._local._read_into(buffer, offset)
        with _explained(self._repo):
            return self._block(offset // _BLOCK)._read_into(buffer, offset % _BLOCK)

    def _block(self, index: int) -> LocalFile:
        """Blocks are cached too: a node that holds only its own shards can then restart offline."""
        folder = hub.cached_assets_path("shardline", self._repo, self._commit)
        path = folder / f"{self._name.replace('/', '--')}.{index}"
        if not path.exists():
            data = self._request(index * _BLOCK, min((index + 1) * _BLOCK, self.size))
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as partial:
                partial.write(data)
            os.replace(partial.name, path)
        return LocalFile(path)

    def _request(self, start: int, stop: int) -> bytes:
        url = hub.hf_hub_url(self._repo, self._name, revision=self._commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        with http_stream_backoff("GET", url, headers=headers, timeout=_PATIENCE, max_retries=2) as response:
            hf_raise_for_status(response)
            skip = 0 if response.status_code == 206 else start  # a mirror may ignore the range
            for index, block in enumerate(response.iter_bytes(_BLOCK)):
                if index * _BLOCK == skip and len(block) == stop - start:
                    return block
        raise self.refuse("Hugging Face sent fewer bytes than the file has")
