"""The cluster's devices: finding them, reserving them through Ray, and asking its autoscaler for more."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import count, islice
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError
from ray.util import get_placement_group, placement_group, placement_group_table, remove_placement_group
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shardline.cluster.control.actors import call
from shardline.cluster.control.machines import inspect_machine
from shardline.cluster.control.placement import Slot
from shardline.config.errors import SetupError

_CLAIM = "shardline-device/"
_CONNECT_SECONDS = 1.5
_SURVEY_SECONDS = 30.0
_RESERVE_SECONDS = 20.0


async def answers(host: str, port: int, timeout: float = _CONNECT_SECONDS) -> bool:
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(host, port), timeout)
    except (OSError, TimeoutError):
        return False
    writer.close()
    return True


async def reachable(node_id: str) -> bool:
    """Ray takes up to a minute to give a node up, so knock on its raylet's port."""
    return any([await _is_up(node) for node in ray.nodes() if node["NodeID"] == node_id])


async def survey(claimed: Sequence[Slot], stage_pids: dict[str, list[int]]) -> list[Slot]:
    """Every device that can take a stage now. `claimed` are those that have one."""
    available = available_resources_per_node()

    async def slots(node: dict[str, Any]) -> list[Slot]:
        identity, offered = node["NodeID"], node["Resources"]
        cpus, gpus = math.ceil(offered.get("CPU", 0)), int(offered.get("GPU", 0))
        if not (cpus or gpus) or not await _is_up(node):
            return []
        pids = stage_pids.get(identity, [])
        try:
            if identity == ray.get_runtime_context().get_node_id():
                machine = await asyncio.to_thread(inspect_machine, pids)
            else:
                there = NodeAffinitySchedulingStrategy(identity, soft=False)
                task: Any = ray.remote(inspect_machine).options(
                    num_cpus=0, scheduling_strategy=there, max_retries=0
                )
                machine = await call(task.remote(pids), _SURVEY_SECONDS)
        except (RayError, TimeoutError):
            return []
        held = {slot.key: slot for slot in claimed if slot.node.id == identity and slot.device == "cuda"}
        spare = min(gpus - len(held), int(available.get(identity, {}).get("GPU", 0)))
        unused = (key for i in count() if (key := f"{identity}/gpu{i}") not in held)
        keys = list(islice(unused, max(0, spare)))
        return [*held.values(), *machine.slots(identity, node["NodeManagerAddress"], cpus, gpus, keys)]

    return [slot for found in await asyncio.gather(*map(slots, ray.nodes())) for slot in found]


async def claim(slot: Slot) -> PlacementGroup:
    """A device's placement group. It holds a whole GPU, so that the stages put in it are all on that card."""
    try:
        group = get_placement_group(_CLAIM + slot.key)
    except ValueError:
        group = placement_group(
            [{"GPU": 1} if slot.device == "cuda" else {"CPU": 0.01}],
            name=_CLAIM + slot.key,
            lifetime="detached",
            bundle_label_selector=[{"ray.io/node-id": slot.node.id}],
        )
    try:
        async with asyncio.timeout(_RESERVE_SECONDS):
            while (state := placement_group_table(group)["state"]) in ("PENDING", "PREPARED"):
                await asyncio.sleep(0.02)
    except TimeoutError:
        state = "PENDING"
    if state != "CREATED":
        raise SetupError(f"Ray could not reserve its {slot.device} device; another job may hold it")
    return group


def release_all_but(claimed: Sequence[Slot]) -> None:
    kept = {_CLAIM + slot.key for slot in claimed}
    for group in placement_group_table().values():
        if group["name"].startswith(_CLAIM) and group["name"] not in kept and group["state"] != "REMOVED":
            with suppress(ValueError):
                remove_placement_group(get_placement_group(group["name"]))


def request_capacity(bundles: list[dict[str, int]]) -> None:
    """Have the autoscaler, if there is one, keep the cluster large enough for all of these."""
    from ray.autoscaler.sdk import request_resources  # slow to import, and most clusters never need it

    request_resources(bundles=bundles)


async def _is_up(node: dict[str, Any]) -> bool:
    if node["NodeID"] == ray.get_runtime_context().get_node_id():
        return True
    return node["Alive"] and await answers(node["NodeManagerAddress"], node["NodeManagerPort"])
