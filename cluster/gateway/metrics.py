"""Prometheus metrics: this gateway's tallies, and the cluster's status. Names follow vLLM's."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.metrics_core import Metric

from shardline.cluster.gateway.service import Service
from shardline.cluster.gateway.tally import BOUNDS, Durations, Tally
from shardline.cluster.tokens import RequestError

CONTENT_TYPE = CONTENT_TYPE_PLAIN_0_0_4
_STATUS_SECONDS = 2.0
_FAMILIES = {
    "healthy": ("gauge", "1 while this gateway can answer a request."),
    "open_choices": ("gauge", "Choices that this gateway is preparing or streaming."),
    "prompt_tokens": ("counter", "Prompt tokens."),
    "generation_tokens": ("counter", "Generated tokens."),
    "prefix_cache_queries": ("counter", "Prompt tokens looked up in the prefix cache."),
    "prefix_cache_hits": ("counter", "Prompt tokens found in the prefix cache."),
    "request_success": ("counter", "Choices that finished."),
    "request_failure": ("counter", "Requests that were refused, failed or were cancelled."),
    "request_resumes": ("counter", "Broken streams that a client resumed here."),
    "time_to_first_token_seconds": ("histogram", "From a request's arrival to its first token."),
    "inter_token_latency_seconds": ("histogram", "Between a choice's tokens."),
    "e2e_request_latency_seconds": ("histogram", "From a request's arrival to its last token."),
    "num_requests_running": ("gauge", "Requests that hold pages."),
    "num_requests_waiting": ("gauge", "Requests in a queue."),
    "num_preemptions": ("counter", "Requests rewound for want of pages."),
    "num_recoveries": ("counter", "Requests rewound because a stage failed."),
    "replicas_ready": ("gauge", "Replicas that can answer."),
    "pages_held": ("gauge", "Pages that live requests hold."),
    "kv_cache_usage_perc": ("gauge", "The share of a stage's pool in use, from 0 to 1."),
    "kv_cache_capacity_bytes": ("gauge", "The size of a stage's pool."),
    "kv_cache_mode_bytes": ("gauge", "The bytes of a stage's pool that each mode holds."),
}

Sample = tuple[str, float | Durations, dict[str, str]]


async def scrape(service: Service) -> bytes:
    """A cluster that does not answer leaves out its own figures, and no others."""
    samples: list[Sample] = [
        ("healthy", service.healthy, {}),
        ("open_choices", service.load.open_choices, {}),
    ]
    try:
        models = (await asyncio.wait_for(service.cluster.status(), _STATUS_SECONDS))["models"]
    except (RequestError, TimeoutError):
        models = []
    for name, tally in ({model["name"]: Tally() for model in models} | service.tallies).items():
        samples += _gateway_samples(tally, {"model_name": name})
    for model in models:
        samples += _cluster_samples(model, {"model_name": model["name"]})
    return generate_latest(_Collected(samples))


def _gateway_samples(tally: Tally, labels: dict[str, str]) -> Iterator[Sample]:
    for reason, count in tally.failed.items():
        yield "request_failure", count, labels | {"reason": reason}
    if not labels["model_name"]:
        return
    for reason, count in tally.finished.items():
        yield "request_success", count, labels | {"finished_reason": reason}
    yield "prompt_tokens", tally.prompt_tokens, labels
    yield "generation_tokens", tally.generated_tokens, labels
    yield "prefix_cache_queries", tally.prompt_tokens, labels
    yield "prefix_cache_hits", tally.cached_tokens, labels
    yield "request_resumes", tally.resumed, labels
    yield "time_to_first_token_seconds", tally.first_token, labels
    yield "inter_token_latency_seconds", tally.token_gap, labels
    yield "e2e_request_latency_seconds", tally.latency, labels


def _cluster_samples(model: dict[str, Any], labels: dict[str, str]) -> Iterator[Sample]:
    replicas = model["replicas"]
    yield "num_requests_running", sum(replica["running"] for replica in replicas), labels
    yield "num_requests_waiting", model["waiting"], labels
    yield "num_preemptions", model["preemptions"], labels
    yield "num_recoveries", model["recoveries"], labels
    yield "replicas_ready", sum(replica["ready"] for replica in replicas), labels
    yield "pages_held", sum(replica["pages_held"] for replica in replicas), labels
    for number, replica in enumerate(replicas):
        for index, stage in enumerate(replica["stages"]):
            place = labels | {
                "revision": str(replica["revision"]),
                "replica": str(number),
                "stage": str(index),
            }
            if total := stage["kv_bytes_total"]:
                yield "kv_cache_usage_perc", stage["kv_bytes_used"] / total, place
                yield "kv_cache_capacity_bytes", total, place
            for mode, usage in stage["kv_modes"].items():
                yield "kv_cache_mode_bytes", usage["bytes"], place | {"mode": mode}


@dataclass
class _Collected:
    samples: list[Sample]

    def collect(self) -> list[Metric]:
        families = {
            name: Metric(f"shardline:{name}", about, kind) for name, (kind, about) in _FAMILIES.items()
        }
        for name, value, labels in self.samples:
            family = families[name]
            if isinstance(value, Durations):
                for bound, count in zip((*map(float, BOUNDS), "+Inf"), accumulate(value.counts), strict=True):
                    family.add_sample(f"{family.name}_bucket", labels | {"le": str(bound)}, count)
                family.add_sample(f"{family.name}_count", labels, sum(value.counts))
                family.add_sample(f"{family.name}_sum", labels, value.total)
            else:
                family.add_sample(family.name + "_total" * (family.type == "counter"), labels, value)
        return list(families.values())
