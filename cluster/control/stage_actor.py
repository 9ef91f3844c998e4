"""The process of one stage. Ray starts and watches it; steps reach it over its own link."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

from shardline.cluster.links.pipeline import StageAddress
from shardline.cluster.links.stage_server import StageServer
from shardline.config.errors import SetupError
from shardline.workers.pool import Usage
from shardline.workers.stage import Stage, StageSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pulse:
    pid: int
    progress: str  # what loading is busy with
    address: StageAddress | None = None  # once loaded


class StageActor:
    def __init__(self, spec: StageSpec, host: str, key: bytes) -> None:
        self._progress = ""
        self._loading = ThreadPoolExecutor(1).submit(self._load, spec, host, key)

    def pulse(self) -> Pulse:
        """Waits a little for loading to end. Raises SetupError if it has failed."""
        if not wait([self._loading], timeout=0.5).done:
            return Pulse(os.getpid(), self._progress)
        stage, server = self._loading.result()
        return Pulse(os.getpid(), "", StageAddress(server.address, stage.info))

    def usage(self) -> Usage:
        return self._loading.result()[0].usage()

    def _load(self, spec: StageSpec, host: str, key: bytes) -> tuple[Stage, StageServer]:
        try:
            stage = Stage.load(spec, lambda message: setattr(self, "_progress", message))
            return stage, StageServer(stage, host, key)
        except SetupError:
            raise
        except Exception as error:
            log.exception("the stage failed to load")
            raise SetupError(f"{type(error).__name__}: {error}") from None
