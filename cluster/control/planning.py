"""Whether and how a rollout would run on some devices. It reads headers only, and starts no Ray."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from shardline.cluster.control.machines import inspect_machine
from shardline.cluster.control.placement import (
    Demand,
    NoRoomError,
    Plan,
    Slot,
    StagePlan,
    choose_device,
    make_room,
    token_capacity,
)
from shardline.cluster.control.records import Given, RevisionRecord
from shardline.config.engine import Device, EngineSettings, ModelSource
from shardline.config.errors import SetupError
from shardline.config.rollout import Rollout
from shardline.workers.checkpoints import open_checkpoint
from shardline.workers.footprint import Footprint
from shardline.workers.tokenizer import load_tokenizer

_SPARE_IDS = 1.01  # a tokenizer may have some padding or added tokens that the model lacks


@dataclass(frozen=True)
class Inspected:
    rollout: Rollout
    source: ModelSource  # pinned
    footprint: Footprint

    @property
    def given(self) -> Given:
        return Given(rollout=self.rollout, pin=self.source.pin if os.path.isabs(self.source.model) else None)


@dataclass(frozen=True)
class Proposal:
    record: RevisionRecord
    demand: Demand
    plans: list[Plan]  # as they will be once the model's old replicas are gone
    note: str | None

    def describe(self, action: str) -> dict[str, Any]:
        record = self.record
        replicas = [
            {"tokens": token_capacity(self.demand, plan), "stages": [describe_stage(stage) for stage in plan]}
            for plan in self.plans
        ]
        return {
            "name": record.rollout.name,
            "model": record.source.model,
            "pin": record.source.pin,
            "action": action,
            "max_context": record.max_context,
            "kv_tier": record.rollout.kv.tier,
            "note": self.note,
            "replicas": replicas,
        }


def describe_stage(stage: StagePlan) -> dict[str, Any]:
    return {
        "layers": list(stage.layers),
        "node": stage.slot.node.address,
        "device": stage.slot.device,
        "threads": stage.threads,
        "weight_bytes": stage.weight_bytes,
        "kv_bytes_total": stage.kv_bytes,
    }


@contextmanager
def naming(rollout: Rollout, among: Sequence[object]) -> Iterator[None]:
    """Say which of a file's several rollouts a refusal is about."""
    try:
        yield
    except SetupError as error:
        raise SetupError(f"{error} (in {rollout.name})" if len(among) > 1 else str(error)) from None


def inspect(rollout: Rollout, pin: str | None = None) -> Inspected:
    """Open the model and pin it. A model that has no pin yet must also have a tokenizer that works."""
    engine, key = rollout.engine(pin), "model"
    try:
        checkpoint = open_checkpoint(engine.source)
        key = "tokenizer" if rollout.tokenizer else key
        if pin is None:
            ids, rows = load_tokenizer(checkpoint.source).size, checkpoint.architecture.vocabulary
            if rollout.tokenizer and ids > rows * _SPARE_IDS:
                raise SetupError(f"it has {ids} tokens and the model has {rows}, so it is another model's")
    except SetupError as error:
        raise SetupError(f"{key}: {error}") from None
    return Inspected(rollout, checkpoint.source, Footprint.of(checkpoint, engine.weights, engine.kv))


def propose(
    model: Inspected,
    slots: Sequence[Slot],
    others: Sequence[Plan] = (),
    serving: Sequence[Plan] = (),
    recreate: bool = False,
) -> Proposal:
    """Plan a revision beside other models' replicas, and check that it can take over from `serving`."""
    rollout, architecture = model.rollout, model.footprint.architecture
    device, note = choose_device(rollout.device, [slot.node for slot in slots])
    slots = [slot for slot in slots if slot.device == "cpu" or slot.node.has_cupy]
    demand = Demand(rollout, model.footprint, architecture.max_context, device)
    plans: list[Plan] = []
    for index in range(count := rollout.replicas.min):
        plan, others = make_room(demand, slots, plans, (), others, count, index)
        plans.append(plan)
    first = plans[0]
    if serving:
        try:
            first, _ = make_room(demand, slots, (), (), [*others, serving[0]], count)
        except NoRoomError as error:
            if not recreate:
                raise SetupError(
                    "strategy.recreate: there is no room for a new replica beside one that is serving, so "
                    f"this change means downtime; set it to true to allow that ({error})"
                ) from None
    fits = min(token_capacity(demand, plan) for plan in (first, *plans))
    context = rollout.max_context or min(architecture.max_context, fits)
    if not rollout.max_context and context < architecture.max_context:
        lowered = f"max_context is lowered from {architecture.max_context} to the {context} tokens that fit"
        note = f"{note}\n{lowered}" if note else lowered
    record = RevisionRecord(
        rollout=rollout,
        source=model.source,
        device=device,
        vocabulary=architecture.vocabulary,
        max_context=context,
    )
    return Proposal(record, replace(demand, max_context=context), plans, note)


def plan_here(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    """What `serve` would do with these rollouts on this machine alone."""
    slots, models = _slots_here(), []
    taken: list[Plan] = []
    for rollout in rollouts:
        with naming(rollout, rollouts):
            proposal = propose(inspect(rollout), slots, taken)
        taken += proposal.plans
        models.append(proposal.describe("create"))
    return {"models": models}


def device_here(settings: EngineSettings) -> tuple[Device, int, str | None]:
    """The device and threads for one stage on this machine, and a note for the user if a GPU goes unused."""
    node = _slots_here()[0].node
    device, note = choose_device(settings.device, [node])
    return device, settings.threads or node.cores, note


def _slots_here() -> list[Slot]:
    machine = inspect_machine()
    cards = [f"here/gpu{i}" for i in range(len(machine.gpu_memory))]
    return machine.slots("here", "127.0.0.1", machine.cores, len(cards), cards)
