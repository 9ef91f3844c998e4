"""The tile sizes and thresholds of the CUDA kernels, which `gpu-check` can sweep."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardline.kernels.cuda.device import round_up

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
_ALLOWED: dict[str, Sequence[int]] = {
    "resident_warps": (4, 8, 16),
    "streamed_warps": (4, 8),
    "stages": range(2, 9),
    "decode_warps": range(1, 9),
    "decode_blocks": range(1, 9),
    "prompt_warps": range(2, 9),
}


@dataclass(frozen=True)
class Tuning:
    # Products
    resident_warps: int = 16  # per block at most, at 1 to 4 rows
    streamed_warps: int = 8  # per block, at more
    stages: int = 3  # slots in a warp's ring of weights
    ring_bytes: int = 64 << 10  # the most that a block's rings take; wide formats get fewer warps
    product_blocks: int = 1  # blocks per multiprocessor that the depth is split to reach
    own_rows: int = 128  # the most rows for the packed kernels and for graphs; cuBLAS takes more
    panel_bytes: int = 64 << 20  # the scratch tile of weights expanded for cuBLAS,
    panel_rows: int = 8192  # and its greatest height
    # Attention
    decode_warps: int = 4
    decode_blocks: int = 3  # resident per multiprocessor, which caps their registers
    decode_waves: int = 2  # the context is split until there are this many times as many blocks,
    decode_splits: int = 32  # into at most this many parts
    prompt_warps: int = 8  # each takes 16 query rows

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value not in _ALLOWED.get(name, range(1, 1 << 31)):
                allowed = ", ".join(map(str, _ALLOWED.get(name, ["a positive number"])))
                raise ValueError(f"{name} cannot be {value}; it takes {allowed}")

    def bucket(self, rows: int) -> int:
        """The row count that kernels are launched for. The spare rows hold nothing of use."""
        return next((bucket for bucket in (0, *BUCKETS) if bucket >= rows), round_up(rows, 64))
