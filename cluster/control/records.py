"""What the controller remembers across restarts, and the file it is kept in."""

import fcntl
import json
import os
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError, model_validator

from shardline.cluster.tokens import Revision
from shardline.config.engine import Device, ModelSource
from shardline.config.errors import SetupError
from shardline.config.rollout import Rollout

FORMAT = 1
Phase = Literal["measuring", "loading", "checking", "shifting", "finishing", "restoring"]


class RevisionRecord(BaseModel):
    number: int = 0
    rollout: Rollout
    source: ModelSource  # pinned
    device: Device
    vocabulary: int
    max_context: int
    rejected: str | None = None  # why it was rolled back

    def revision(self) -> Revision:
        rollout = self.rollout
        return Revision(
            rollout.name, self.number, self.source, self.vocabulary, self.max_context, rollout.kv.tier
        )


class Transition(BaseModel):
    """A change under way."""

    target: int
    phase: Phase
    tickets: list[str]  # of the commands that wait for it
    gated: bool = False
    recreate: bool = False
    step: int = 0
    kept: int = 0  # how many replicas the serving revision keeps meanwhile
    baseline_loss: float | None = None
    summary: str = ""  # what the gates saw, or why one failed


class ModelRecord(BaseModel):
    revisions: list[RevisionRecord] = []  # revision n is at n - 1
    serving: int | None = None
    previous: int | None = None
    count: int = 0  # replicas of the serving revision
    transition: Transition | None = None
    deleting: list[str] | None = None  # the tickets that wait for the model to be gone

    @model_validator(mode="after")
    def _names_its_own_revisions(self) -> Self:
        named = {self.serving, self.previous, self.transition and self.transition.target}
        if not named <= {None, *range(1, len(self.revisions) + 1)}:
            raise ValueError("it names a revision that it does not have")
        return self


class Given(BaseModel):
    """A rollout as a user last gave it, with the fingerprint of its model if that is local."""

    rollout: Rollout
    pin: str | None


class State(BaseModel):
    format: int = FORMAT
    models: dict[str, ModelRecord] = {}
    started: dict[str, Given] = {}  # to `serve`
    applied: dict[str, Given] = {}  # to `apply`, since; `serve` may be restarted with this file too

    def given(self, name: str) -> list[Given]:
        return [known[name] for known in (self.started, self.applied) if name in known]

    def forget_given(self, name: str) -> None:
        self.started.pop(name, None)
        self.applied.pop(name, None)


class StateFile:
    """One cluster at a time holds the folder."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "state.json"
        self._written: str | None = None
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder = os.open(folder, os.O_RDONLY)
        except FileExistsError:
            raise SetupError(f"--state-dir: {folder} is not a folder") from None
        except OSError as error:
            raise SetupError(f"--state-dir: {folder}: {error.strerror}") from None
        try:
            fcntl.flock(self._folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise SetupError(f"--state-dir: {folder} is in use by another cluster") from None

    def close(self) -> None:
        os.close(self._folder)

    def read(self) -> State:
        try:
            content = json.loads(self.path.read_bytes())
            if (found := content["format"]) != FORMAT:
                raise SetupError(f"{self.path}: has format {found}, and this Shardline reads format {FORMAT}")
            return State.model_validate(content)
        except FileNotFoundError:
            return State()
        except OSError as error:
            raise SetupError(f"{self.path}: {error.strerror}") from None
        except (ValueError, ValidationError, KeyError, TypeError):
            raise SetupError(f"{self.path}: is damaged; restore it, or move it away to start empty") from None

    def write(self, state: State) -> None:
        """A crash leaves the old file or the new one, whole."""
        if (text := state.model_dump_json(indent=1)) == self._written:
            return
        draft = self.path.with_suffix(".new")
        try:
            with draft.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path)
            os.fsync(self._folder)
        except OSError as error:
            raise SetupError(f"{self.path}: cannot be written: {error.strerror}") from None
        self._written = text
