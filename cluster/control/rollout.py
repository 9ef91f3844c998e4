"""One model's way from revision to revision: pure decisions over its record and what is observed.

The record says which replicas should exist and where requests should go. Nothing else matters after a crash,
so recovery is the ordinary path: a step that was under way starts its hold again.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from shardline.cluster.control import gates
from shardline.cluster.control.journal import Journal, Outcome
from shardline.cluster.control.records import ModelRecord, Phase, RevisionRecord, Transition
from shardline.cluster.control.scaling import Scaler
from shardline.cluster.routing.stats import RevisionStats
from shardline.config.engine import ModelSource
from shardline.config.errors import SetupError
from shardline.config.rollout import Rollout


@dataclass(frozen=True)
class Group:
    """The replicas of one revision."""

    ready: int = 0
    starting: int = 0
    draining: int = 0
    no_room: str | None = None  # why one more cannot be placed
    failure: str | None = None  # why the last one could not be loaded

    @property
    def problem(self) -> str | None:
        return self.failure or self.no_room


@dataclass(frozen=True)
class Observation:
    now: float
    groups: Mapping[int, Group] = field(default_factory=dict)
    stats: Mapping[int, RevisionStats] = field(default_factory=dict)
    router: str = ""  # a new router's counters start from zero

    def group(self, revision: int | None) -> Group:
        return self.groups.get(revision or 0, Group())

    def counted(self, revision: int | None) -> RevisionStats:
        return self.stats.get(revision or 0) or RevisionStats()

    @property
    def draining(self) -> bool:
        return any(group.draining for group in self.groups.values())


@dataclass(frozen=True)
class Probe:
    """A request to score a revision on the probe text."""

    revision: int
    text: str | None


class Model:
    def __init__(self, name: str, record: ModelRecord, journal: Journal, log: Callable[[str], None]) -> None:
        self.name, self.record, self._journal, self._log = name, record, journal, log
        self._scaler = Scaler()
        self._shift_start: Observation | None = None
        self._step_start: Observation | None = None
        self._requests = 0  # that the target finished in earlier steps

    def revision(self, number: int) -> RevisionRecord:
        return self.record.revisions[number - 1]

    @property
    def progress(self) -> object:
        """A value that changes whenever the rollout moves on."""
        return self.record.transition and self.record.transition.model_dump()

    def find(self, rollout: Rollout, source: ModelSource) -> int | None:
        """The number of the revision, serving or on its way, that this one repeats."""
        for number in (self.record.serving, self._incoming.target if self._incoming else None):
            known = self.revision(number) if number else None
            if known and known.source.pin == source.pin and known.rollout.same_revision(rollout):
                return number
        return None

    def apply(self, candidate: RevisionRecord, tickets: list[str]) -> int:
        """Head for this revision in place of any other, and return its number."""
        record = self.record
        if record.deleting is not None:
            self._journal.finish(record.deleting, f"{self.name} was applied again meanwhile", "refused")
            record.deleting = None
        if not (number := self.find(candidate.rollout, candidate.source)):
            number = len(record.revisions) + 1
            record.revisions.append(candidate.model_copy(update={"number": number}))
        self.revision(number).rollout = candidate.rollout
        self._head_for(number, tickets, gated=True, recreate=candidate.rollout.strategy.recreate)
        return number

    def rollback_target(self, to: int | None) -> int:
        record = self.record
        if to is None:
            if target := (record.serving if self._incoming else record.previous):
                return target
            raise SetupError(f"{self.name} has no earlier revision")
        if not 1 <= to <= len(record.revisions):
            raise SetupError(f"{self.name} has no revision {to}; its last is {len(record.revisions)}")
        return to

    def rollback(self, target: int, ticket: str, recreate: bool) -> None:
        if self._incoming and self._incoming.target == target:
            self._end("replaced by a rollback", "rolled_back")
        self._head_for(target, [ticket], gated=False, recreate=recreate)

    def delete(self, ticket: str) -> None:
        if self.record.transition:
            self._end("deleted before the change was finished", "rolled_back")
        self.record.deleting = [*(self.record.deleting or []), ticket]

    def wanted(self) -> dict[int, int]:
        """How many replicas each revision should have."""
        record, incoming = self.record, self._incoming
        if record.deleting is not None:
            return {}
        wanted = {record.serving: incoming.kept if incoming else record.count} if record.serving else {}
        if incoming and incoming.phase != "measuring":
            wanted[incoming.target] = self._goal(incoming)
        return wanted

    def full_count(self, number: int) -> int:
        """The replicas that a revision has once it serves alone."""
        bounds = self.revision(number).rollout.replicas
        return min(max(self.record.count, bounds.min), bounds.max)

    def shares(self) -> dict[int, float]:
        """The part of new requests that each revision should get."""
        record, incoming = self.record, self._incoming
        if not record.serving or record.deleting is not None or (incoming and not incoming.kept):
            return {}
        if not incoming or incoming.phase != "shifting":
            return {record.serving: 1.0}
        # While a step's replicas load, traffic stays at the step before.
        share = self._traffic(incoming, incoming.step - (self._step_start is None))
        return {record.serving: 1 - share, incoming.target: share}

    def probe(self) -> Probe | None:
        """The score that the rollout is waiting for, to be given to `scored`."""
        incoming = self._incoming
        if not incoming or incoming.phase not in ("measuring", "checking") or not self.record.serving:
            return None
        revision = self.record.serving if incoming.phase == "measuring" else incoming.target
        return Probe(revision, self.revision(incoming.target).rollout.strategy.gates.probe_text)

    def scored(self, probe: Probe, loss: float | str) -> None:
        """Take a loss per byte, or the reason that there is none."""
        if probe != self.probe() or not (change := self._incoming):
            return
        limits, old = self.revision(change.target).rollout.strategy.gates, change.baseline_loss
        if change.phase == "measuring":
            if isinstance(loss, str) or not math.isfinite(loss):
                self.say(f"revision {probe.revision} gave no loss to compare with: {loss}")
            else:
                change.baseline_loss = loss
            self._enter(change, "loading")
        elif isinstance(loss, str) or not math.isfinite(loss):
            self._reject(change, f"it failed on the probe text: {loss}")
        elif old is not None and (reason := gates.check_loss(limits, loss, old)):
            self._reject(change, reason)
        else:
            against = "" if old is None else f" against {old:.3f}"
            self.say(f"revision {change.target} has a loss of {loss:.3f} a byte{against}")
            self._enter(change, "shifting")

    def advance(self, seen: Observation) -> None:
        record = self.record
        if not (change := record.transition):
            if record.serving and record.deleting is None:
                self._autoscale(record.serving, seen)
        elif change.phase in ("finishing", "restoring"):
            self._settle(change, seen)
        elif change.phase == "measuring":
            if not (old := seen.group(record.serving)).ready and old.problem:
                self.scored(self.probe() or Probe(0, None), old.problem)
        elif failure := seen.group(change.target).failure:
            self._reject(change, failure)
        elif self._staffed(change, seen):
            if change.phase == "shifting":
                self._shift(change, seen)
            elif change.phase == "loading" and change.gated:
                self._enter(change, "checking")
            elif change.phase == "loading":
                self._promote(change)

    def say(self, message: str) -> None:
        self._log(message)
        if self.record.transition:
            self._journal.say(self.record.transition.tickets, f"{self.name}: {message}")

    @property
    def _incoming(self) -> Transition | None:
        """The transition, while its target is a candidate."""
        change = self.record.transition
        return change if change and change.phase not in ("finishing", "restoring") else None

    def _head_for(self, target: int, tickets: list[str], gated: bool, recreate: bool) -> None:
        record, change = self.record, self.record.transition
        if change and change.target == target and change.phase != "restoring":
            change.tickets += tickets
            record.count = self.full_count(record.serving) if record.serving else 0
            return
        if change and change.phase == "finishing":
            self._end(f"revision {change.target} is serving{change.summary}", "done")
        elif change:
            reason = (
                change.summary if change.phase == "restoring" else f"revision {target} was asked for instead"
            )
            self.revision(change.target).rejected = reason
            self._end(f"revision {change.target} was rolled back: {reason}", "rolled_back")
        if target == record.serving:
            record.count = self.full_count(target)
            record.transition = Transition(target=target, phase="finishing", tickets=tickets)
            return
        gated = gated and record.serving is not None
        record.transition = change = Transition(
            target=target, phase="loading", tickets=tickets, gated=gated, recreate=recreate, kept=record.count
        )
        measure = gated and self.revision(target).rollout.strategy.gates.max_loss_ratio is not None
        self._enter(change, "measuring" if measure else "loading")

    def _enter(self, change: Transition, phase: Phase) -> None:
        change.phase, change.step = phase, 0
        self._shift_start, self._step_start, self._requests = None, None, 0
        if phase == "loading":
            self.say(f"loading revision {change.target}: {self.revision(change.target).rollout.model}")

    def _traffic(self, change: Transition, step: int) -> float:
        steps = self.revision(change.target).rollout.strategy.steps
        return steps[min(step, len(steps) - 1)].traffic / 100 if steps and step >= 0 else 0.0

    def _goal(self, change: Transition) -> int:
        """The target's replicas grow with its traffic, so that a bad revision takes the room of few."""
        full = self.full_count(change.target)
        if not change.gated:
            return full
        if change.phase != "shifting":
            return 1
        if change.step >= len(self.revision(change.target).rollout.strategy.steps):
            return full
        return max(1, math.ceil(full * self._traffic(change, change.step)))

    def _staffed(self, change: Transition, seen: Observation) -> bool:
        """Whether the target has its replicas, or all that it can get. Frees room one replica at a time."""
        new, old = seen.group(change.target), seen.group(self.record.serving)
        if new.ready >= self._goal(change):
            return True
        if not new.no_room or new.starting or seen.draining or old.ready + old.starting > change.kept:
            return False
        # Past the last step, the promotion itself frees the old revision's last replica.
        if change.kept > 1 or (change.kept and change.recreate and not new.ready):
            change.kept -= 1
            self.say(f"stopping a replica of revision {self.record.serving} to make room")
        elif not new.ready:
            self._reject(change, new.no_room)
        return new.ready > 0 and self._incoming is not None and old.ready + old.starting <= change.kept

    def _shift(self, change: Transition, seen: Observation) -> None:
        strategy, serving = self.revision(change.target).rollout.strategy, self.record.serving
        old = seen.group(serving)
        if change.step >= len(strategy.steps) or not change.kept or (not old.ready and old.problem):
            change.summary = f"; the gates saw {self._requests} of its requests"
            self._promote(change)
            return
        step = strategy.steps[change.step]
        needed = strategy.gates.min_requests if step.traffic else 0
        if not self._shift_start or self._shift_start.router != seen.router:
            self._shift_start, self._step_start = seen, None
        if not self._step_start:
            self._step_start = seen
            span = f"for {step.hold:g} s" + f", and until it has finished {needed}" * bool(needed)
            self.say(f"sending {step.traffic:g}% of requests to revision {change.target} {span}")
        new = seen.counted(change.target).since(self._step_start.counted(change.target))
        usual = seen.counted(serving).since(self._shift_start.counted(serving))
        over = seen.now - self._step_start.now >= step.hold and new.requests >= needed
        if reason := gates.check_traffic(strategy.gates, new, usual, final=over):
            self._reject(change, f"{reason}; the gates saw {self._requests + new.requests} of its requests")
        elif over:
            self.say(f"revision {change.target} passed the gates on {new.requests} requests")
            self._requests += new.requests
            change.step, self._step_start = change.step + 1, None

    def _promote(self, change: Transition) -> None:
        record = self.record
        record.count = self.full_count(change.target)
        record.previous, record.serving = record.serving, change.target
        self.revision(change.target).rejected = None
        change.phase = "finishing"

    def _reject(self, change: Transition, reason: str) -> None:
        self.revision(change.target).rejected = change.summary = reason
        change.phase = "restoring"
        if not self.record.serving:
            self._journal.finish(change.tickets, reason, "refused")
            self.record.transition, self.record.deleting = None, []

    def _settle(self, change: Transition, seen: Observation) -> None:
        """End the transition once the serving revision has its replicas, or cannot get them."""
        record = self.record
        group = seen.group(record.serving)
        short = group.ready < record.count
        if short and (group.starting or not group.problem or (seen.draining and not group.failure)):
            return
        lack = f"; it has {group.ready} of {record.count} replicas: {group.problem}" if short else ""
        if change.phase == "restoring":
            serving = f"Revision {record.serving} is serving{lack}"
            self._end(f"revision {change.target} was rolled back: {change.summary}. {serving}", "rolled_back")
        else:
            outcome: Outcome = "refused" if short and not group.ready else "done"
            self._end(f"revision {change.target} is serving{change.summary}{lack}", outcome)

    def _end(self, message: str, outcome: Outcome) -> None:
        assert self.record.transition
        self._log(message)
        self._journal.finish(self.record.transition.tickets, f"{self.name}: {message}", outcome)
        self.record.transition = None

    def _autoscale(self, serving: int, seen: Observation) -> None:
        load, bounds = seen.counted(serving), self.revision(serving).rollout.replicas
        self.record.count = self._scaler.count(
            seen.now, bounds, self.record.count, seen.group(serving).ready, load.running, load.waiting
        )
