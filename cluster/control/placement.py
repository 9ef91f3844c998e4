"""Which layers run on which device, with how much KV memory. Pure logic over integers."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from shardline.config.engine import Device
from shardline.config.errors import SetupError
from shardline.config.quantities import format_size
from shardline.config.rollout import Rollout, StagePin
from shardline.workers.footprint import Footprint, Layers

# Unless `max_context` is given, a split should leave room for the first of these, and must for the last.
_CONTEXTS = (4096, 256)
_POOL_SHARE = {"cpu": 0.25, "cuda": 0.92}  # of the free memory that a default pool takes
_SHRINK_TO = (1.0, 0.5, 0.2, 0.0)  # shares of a default pool
_MOST_FULL_CONTEXTS = 256  # a default pool larger than this could never be filled by running requests


class NoRoomError(SetupError):
    """The devices cannot hold a replica now. More or emptier ones could."""


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    hostname: str
    cores: int
    gpus: int = 0
    has_cupy: bool = False


@dataclass(frozen=True)
class Slot:
    """A device: one GPU, or a node's processors and main memory."""

    key: str
    node: Node
    device: Device
    capacity: int  # bytes for stages, those already there included


@dataclass(frozen=True)
class StagePlan:
    slot: Slot
    layers: Layers
    threads: int
    weight_bytes: int
    fixed_bytes: int  # weights and working memory
    kv_bytes: int
    least_kv_bytes: int  # what the pool may shrink to


@dataclass(frozen=True)
class Demand:
    """One revision's needs."""

    rollout: Rollout
    footprint: Footprint
    max_context: int  # the model's own, or the revision's once that is settled
    device: Device

    @property
    def layer_count(self) -> int:
        return self.footprint.architecture.layer_count


Plan = tuple[StagePlan, ...]


def choose_device(asked: str, nodes: Sequence[Node]) -> tuple[Device, str | None]:
    """The device to run on, and a note for the user if a GPU goes unused."""
    with_gpus = [node for node in nodes if node.gpus]
    if asked == "cpu" or (asked == "auto" and not with_gpus):
        return "cpu", None
    if not with_gpus:
        raise SetupError("device: cuda needs an NVIDIA GPU, and none was found; use cpu or auto")
    if any(node.has_cupy for node in with_gpus):
        return "cuda", None
    advice = f"{with_gpus[0].address} has a GPU but not CuPy; install it with: pip install 'shardline[cuda]'"
    if asked == "cuda":
        raise SetupError(f"device: {advice}")
    return "cpu", f"Running on the CPU: {advice}"


def place(
    demand: Demand,
    slots: Sequence[Slot],
    siblings: Sequence[Plan] = (),
    others: Sequence[Plan] = (),
    count: int = 1,
    index: int = 0,
) -> Plan:
    """Plan replica `index` of `count`, beside the revision's other replicas and whatever else is running.

    Raises NoRoomError, or SetupError if no cluster could run it.
    """
    rollout = demand.rollout
    _check(demand)
    pins = rollout.placement[index % len(rollout.placement)] if rollout.placement else ()
    room = _Room(demand, slots, siblings, others, count)
    asked = rollout.engine().stages
    lengths = [asked] if asked else range(1, min(len(room.slots), demand.layer_count) + 1)
    contexts = [rollout.max_context] if rollout.max_context else _CONTEXTS
    for context in (min(context, demand.max_context) for context in contexts):
        for length in lengths:
            for chain in room.chains(pins or (StagePin(),) * length):
                # Stages that share a device first try any split of it, and then equal parts.
                for equal in (False, True) if len(set(chain)) < len(chain) else (False,):
                    shares = [room.share(s, chain) // (chain.count(s) if equal else 1) for s in chain]
                    split = _split(demand, chain, shares, context, pins)
                    if split and (plan := _sized(demand, chain, split, room, context)):
                        return plan
    raise _explain(demand, room, context)


def token_capacity(demand: Demand, plan: Plan) -> int:
    return min(demand.footprint.tokens(stage.layers, stage.kv_bytes) for stage in plan)


def make_room(
    demand: Demand,
    slots: Sequence[Slot],
    siblings: Sequence[Plan],
    fixed: Sequence[Plan],
    elastic: Sequence[Plan],
    count: int,
    index: int = 0,
) -> tuple[Plan, list[Plan]]:
    """As `place`, but the default pools of `elastic` shrink if they must. Also returns those, as left."""
    found = None
    enough = min(demand.rollout.max_context or _CONTEXTS[0], demand.max_context)
    for share in _SHRINK_TO if elastic else _SHRINK_TO[:1]:
        try:
            others = [*fixed, *(_shrunk(plan, share, slots) for plan in elastic)]
            plan = place(demand, slots, siblings, others, count, index)
        except NoRoomError as error:
            refusal = error
            continue
        result = plan, [_shrunk(other, share, [stage.slot for stage in plan]) for other in elastic]
        if demand.rollout.kv.memory or token_capacity(demand, plan) >= enough:
            return result
        found = found or result
    if not found:
        raise refusal
    return found


def _shrunk(plan: Plan, share: float, slots: Sequence[Slot]) -> Plan:
    keys = {slot.key for slot in slots}
    return tuple(
        replace(s, kv_bytes=max(s.least_kv_bytes, int(s.kv_bytes * share))) if s.slot.key in keys else s
        for s in plan
    )


def _check(demand: Demand) -> None:
    rollout, layer_count = demand.rollout, demand.layer_count
    if (stages := rollout.engine().stages or 1) > layer_count:
        raise SetupError(f"stages: {stages} stages need as many layers, and the model has {layer_count}")
    if (rollout.max_context or 0) > demand.max_context:
        raise SetupError(f"max_context: {rollout.max_context} is above the model's {demand.max_context}")
    for pins in rollout.placement:
        if (last := pins[-1].layers) and last[1] != layer_count:
            raise SetupError(f"placement: the last stage ends at layer {last[1]}, and must at {layer_count}")


class _Room:
    """The slots that one replica may take, and what is left of each."""

    def __init__(
        self,
        demand: Demand,
        slots: Sequence[Slot],
        siblings: Sequence[Plan],
        others: Sequence[Plan],
        count: int,
    ) -> None:
        self.free = {slot.key: slot.capacity for slot in slots}
        self._siblings = Counter(key for plan in siblings for key in {stage.slot.key for stage in plan})
        self._load: Counter[str] = Counter()
        for stage in (stage for plan in (*siblings, *others) for stage in plan):
            if stage.slot.key in self.free:
                self.free[stage.slot.key] -= stage.fixed_bytes + stage.kv_bytes
                self._load[stage.slot.key] += 1
        self.to_come = max(1, count - len(siblings))
        self.slots = [slot for slot in slots if slot.device == demand.device]
        self._most = len(self.slots)
        if demand.device == "cuda":
            # Two replicas on one GPU would be slower than one. Each takes its own share of the cards.
            total, self.slots = len(self.slots), [s for s in self.slots if s.key not in self._siblings]
            if not self.slots:
                raise NoRoomError(f"replicas: {count} replicas need {count} GPUs, and {total} are available")
            self._most = max(1, len(self.slots) // self.to_come)
        elif not self.slots:
            raise NoRoomError("device: no node of the cluster offers CPUs")

    def chains(self, pins: Sequence[StagePin]) -> Iterator[list[Slot]]:
        """A slot for each stage: first the least busy ones, then the roomiest."""
        per_node = Counter(slot.node.id for slot in self.slots)
        idle = sorted(
            self.slots, key=lambda s: (self._siblings[s.key], self._load[s.key], -per_node[s.node.id], s.key)
        )
        if any(pin.node for pin in pins):
            chain: list[Slot] = []
            for pin in pins:
                chain.append(min(self._pinned(pin, idle), key=chain.count))
            yield chain
            return
        for ranked in (idle, sorted(idle, key=lambda slot: -self.free[slot.key])):
            chosen = ranked[: min(len(pins), self._most)]
            # Stages on one node are neighbours, so that a step crosses the network as seldom as it can.
            yield sorted(
                (chosen[i % len(chosen)] for i in range(len(pins))), key=lambda s: (s.node.id, s.key)
            )

    def _pinned(self, pin: StagePin, slots: Sequence[Slot]) -> list[Slot]:
        if found := [s for s in slots if pin.node in (None, s.node.address, s.node.hostname)]:
            return found
        usable = ", ".join(sorted({slot.node.address for slot in slots}))
        raise NoRoomError(f"placement: {pin.node} is not among the nodes that can take a stage: {usable}")

    def share(self, slot: Slot, chain: Sequence[Slot]) -> int:
        """One replica's part of a slot. Replicas still to come that must use the slot too get as much."""
        crowd = math.ceil(self.to_come * len(set(chain)) / len(self.slots)) if slot.device == "cpu" else 1
        return max(0, self.free[slot.key]) // crowd


def _fixed_bytes(demand: Demand, layers: Layers) -> int:
    return demand.footprint.weight_bytes(layers) + demand.footprint.working_bytes(layers, demand.device)


def _pools(demand: Demand, stages: Sequence[Layers], share: int) -> list[int]:
    """The bytes of each pool of stages that have `share` between them; 0 if that cannot hold them."""
    left = max(0, share - sum(_fixed_bytes(demand, layers) for layers in stages))
    if memory := demand.rollout.kv.memory:
        return [memory if memory * len(stages) <= left else 0] * len(stages)
    per_layer = left * _POOL_SHARE[demand.device] / sum(stop - start for start, stop in stages)
    return [int(per_layer * (stop - start)) for start, stop in stages]


def _threads(demand: Demand, slot: Slot, chain: Sequence[Slot]) -> int:
    return demand.rollout.threads or max(1, slot.node.cores // sum(s.node == slot.node for s in chain))


def _split(
    demand: Demand, chain: Sequence[Slot], shares: Sequence[int], context: int, pins: Sequence[StagePin]
) -> tuple[Layers, ...] | None:
    """The split whose slowest stage is fastest, among those that fit."""
    footprint = demand.footprint
    speeds = [_threads(demand, slot, chain) if demand.device == "cpu" else 1 for slot in chain]

    def options(stage: int, start: int) -> range:
        if pins and (pinned := pins[stage].layers):
            return range(pinned[1], pinned[1] + 1)
        most = demand.layer_count - (len(chain) - 1 - stage)
        return range(most if stage == len(chain) - 1 else start + 1, most + 1)

    @cache
    def needs(layers: Layers) -> tuple[int, int]:
        return footprint.kv_bytes(layers, context), footprint.work(layers)

    @cache
    def best(stage: int, start: int) -> tuple[list[float], tuple[Layers, ...]] | None:
        """The stages' times from slowest to fastest, and their layers."""
        if stage == len(chain):
            return [], ()
        found = []
        for stop in options(stage, start):
            pool, work = needs((start, stop))
            if pool > _pools(demand, [(start, stop)], shares[stage])[0]:
                break
            if rest := best(stage + 1, stop):
                found.append(
                    (sorted([work / speeds[stage], *rest[0]], reverse=True), ((start, stop), *rest[1]))
                )
        return min(found, default=None)

    found = best(0, 0)
    return found[1] if found else None


def _sized(
    demand: Demand, chain: Sequence[Slot], split: Sequence[Layers], room: _Room, tokens: int
) -> Plan | None:
    """The split with its pools, if each then holds a request of so many tokens."""
    footprint, context = demand.footprint, demand.rollout.max_context or demand.max_context
    stages = []
    for slot, layers in zip(chain, split, strict=True):
        together = [each for other, each in zip(chain, split, strict=True) if other == slot]
        pool = least = _pools(demand, together, room.share(slot, chain))[together.index(layers)]
        if pool < footprint.kv_bytes(layers, tokens):
            return None
        if not demand.rollout.kv.memory:
            pool = min(pool, footprint.kv_bytes(layers, context * _MOST_FULL_CONTEXTS, aged=False))
            least = min(pool, footprint.kv_bytes(layers, context))
        threads, weights = _threads(demand, slot, chain), footprint.weight_bytes(layers)
        stages.append(StagePlan(slot, layers, threads, weights, _fixed_bytes(demand, layers), pool, least))
    return tuple(stages)


def _explain(demand: Demand, room: _Room, context: int) -> SetupError:
    rollout, footprint, whole = demand.rollout, demand.footprint, (0, demand.layer_count)
    stages = rollout.engine().stages or min(len(room.slots), demand.layer_count)
    least = footprint.kv_bytes((0, math.ceil(demand.layer_count / stages)), context)
    if (memory := rollout.kv.memory) and memory < least:
        return SetupError(
            f"kv.memory: {format_size(memory)} is too small for one request of {context} tokens, "
            f"which needs {format_size(least)} on a stage"
        )
    free = sum(sorted((max(0, room.free[slot.key]) for slot in room.slots), reverse=True)[:stages])
    fixed = _fixed_bytes(demand, whole)
    pools = (
        memory * stages if memory else int(footprint.kv_bytes(whole, context) / _POOL_SHARE[demand.device])
    )
    if fixed >= free:
        key, advice = "model", "try q8_0 or q4_0 weights, or more devices"
    elif memory:
        key, advice = "kv.memory", "lower it"
    elif rollout.max_context:
        key, advice = "max_context", "lower it, or set the KV memory"
    else:
        key, advice = "model", "try q8_0 or q4_0 weights, other stages, or fewer replicas"
    devices = min(stages, len(room.slots))
    each = f" for each of {room.to_come} replicas" if room.to_come > 1 else ""
    return NoRoomError(
        f"{key}: {rollout.model} does not fit: it needs {format_size(fixed + pools)}{each} "
        f"({format_size(fixed)} for the model and {format_size(pools)} for the KV cache), "
        f"and {format_size(free)} is free on {devices} {demand.device} device(s); {advice}"
    )
