"""Which GPUs this process can use, and how much of one the back end needs beyond weights and pages."""

from dataclasses import dataclass
from importlib.util import find_spec

from shardline.config.errors import SetupError
from shardline.kernels.batch import PAGE_TOKENS, Limits
from shardline.kernels.cuda.tuning import Tuning
from shardline.kernels.program import Heads

OLDEST_CAPABILITY = (8, 0)
_RUNTIME_BYTES = 900 << 20  # the context, cuBLAS, compiled code, graphs, partial sums and uploads in flight


@dataclass(frozen=True)
class GpuInfo:
    index: int
    name: str
    capability: tuple[int, int]
    free_bytes: int
    total_bytes: int


def has_cupy() -> bool:
    return find_spec("cupy") is not None


def gpus() -> list[GpuInfo]:
    """The GPUs that the back end can run on. Looking opens a context on each, which lasts until exit."""
    try:
        return require_gpus()
    except SetupError:
        return []


def require_gpus() -> list[GpuInfo]:
    """Like `gpus`, but raises SetupError saying why there is none."""
    if not has_cupy():
        raise SetupError("no GPU can be used, because CuPy is not installed: pip install 'shardline[cuda]'")
    try:
        found = _list_gpus()
    except (ImportError, RuntimeError) as error:  # no driver, one too old, or no device
        raise SetupError(f"no NVIDIA GPU was found: {str(error).strip() or type(error).__name__}") from None
    if usable := [gpu for gpu in found if gpu.capability >= OLDEST_CAPABILITY]:
        return usable
    names = ", ".join(gpu.name for gpu in found) or "none"
    raise SetupError(f"a GPU of compute capability 8.0 (Ampere) or later is needed; found {names}")


def working_bytes(limits: Limits, heads: Heads, hidden: int, mlp: int, vocabulary: int = 0) -> int:
    """A bound on the GPU memory of a stage besides its weights, arena and directory.

    `vocabulary` is 0 for a stage that does not sample.
    """
    tuning, queries = Tuning(), heads.queries * heads.size
    tokens, outputs = tuning.bucket(limits.tokens), tuning.bucket(limits.outputs)
    per_token = 4 * (hidden + mlp + 3 * queries + 2 * heads.kv * heads.size + tuning.panel_rows)
    per_token += 2 * max(hidden, mlp, queries)
    per_output = 4 * (hidden + vocabulary + limits.context // PAGE_TOKENS + 1)
    return tokens * per_token + outputs * per_output + tuning.panel_bytes + _RUNTIME_BYTES


def _list_gpus() -> list[GpuInfo]:
    import cupy

    found = []
    for index in range(cupy.cuda.runtime.getDeviceCount()):
        about = cupy.cuda.runtime.getDeviceProperties(index)
        capability = about["major"], about["minor"]
        found.append(GpuInfo(index, about["name"].decode(), capability, *cupy.cuda.Device(index).mem_info))
    return found
