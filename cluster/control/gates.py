"""Whether a new revision is worse than the one serving. Each check gives the reason it fails, or None."""

from shardline.cluster.routing.stats import RevisionStats
from shardline.config.rollout import Gates

# Before a step ends, a gate fails only on this much evidence.
_EARLY_REQUESTS = 20
_EARLY_GAPS = 500
_FEWEST_GAPS = 40  # fewer have no 95th percentile to speak of
_NOISE_SECONDS = 0.002  # the operating system's own jitter


def check_loss(gates: Gates, new: float, old: float) -> str | None:
    limit = gates.max_loss_ratio
    if limit is None or new <= limit * old:  # false for NaN
        return None
    return (
        f"its loss on the probe text is {new:.3f} a byte against {old:.3f}, over max_loss_ratio ({limit:g})"
    )


def check_traffic(gates: Gates, new: RevisionStats, old: RevisionStats, final: bool) -> str | None:
    rate, enough = gates.max_error_rate, final or new.requests >= _EARLY_REQUESTS
    # One failure among the first few requests can still be within the rate by the end of the step.
    if rate is not None and enough and new.errors > rate * new.requests + (0 if final else 2):
        return f"{new.errors} of its {new.requests} requests failed, over max_error_rate ({rate:g})"
    ratio = gates.max_latency_ratio
    if ratio is None or min(sum(new.gaps), sum(old.gaps)) < (_FEWEST_GAPS if final else _EARLY_GAPS):
        return None
    slow, usual = new.gap_quantile(0.95) or 0.0, old.gap_quantile(0.95) or 0.0
    if slow > ratio * usual and slow > usual + _NOISE_SECONDS:
        return (
            f"its p95 time between tokens is {slow * 1000:.1f} ms against {usual * 1000:.1f} ms, "
            f"over max_latency_ratio ({ratio:g})"
        )
    return None
