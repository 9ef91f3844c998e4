"""A rollout file named on the command line."""

from functools import partial
from pathlib import Path

from shardline.cli.terminal import read_bytes


class RolloutSource:
    """Read and checked here, so that a mistake is found with no server. Raises SetupError."""

    def __init__(self, path: Path) -> None:
        from shardline.config.documents import MAX_BYTES
        from shardline.config.loader import load_rollouts, locate_in_file

        self.content = read_bytes(path, MAX_BYTES + 1)
        self.rollouts = load_rollouts(str(path), self.content)
        self.located = partial(locate_in_file, str(path), self.content)
