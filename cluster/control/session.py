"""The way in: start or join a Ray cluster, find its controller, and act as a gateway's `Cluster`."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from shardline.cluster.tokens import Change, Cluster

if TYPE_CHECKING:
    from shardline.config.rollout import Rollout


class Session(Cluster, Protocol):
    def start(self, rollouts: Sequence["Rollout"]) -> AsyncIterator[Change]:
        """Serve what a command was started with. Ends once those models can answer.

        Unlike `apply`, stored state wins over a rollout that has not changed since it was last given.
        """


def open_cluster(
    address: str | None = None, state_dir: Path | None = None
) -> AbstractAsyncContextManager[Session]:
    """Join the Ray cluster at `address`, or start an embedded one that ends with the block.

    Raises SetupError. Installs no signal handler: cancel the task to stop.
    """
    raise NotImplementedError
