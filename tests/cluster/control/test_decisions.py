"""The rollout's decisions, against a simulated cluster with room for a fixed number of replicas."""

from collections import Counter, defaultdict
from copy import deepcopy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardline.cluster.control.gates import check_traffic
from shardline.cluster.control.journal import Journal
from shardline.cluster.control.records import ModelRecord, RevisionRecord, State, StateFile
from shardline.cluster.control.rollout import Group, Model, Observation
from shardline.cluster.control.table import Route
from shardline.cluster.routing.stats import RevisionStats
from shardline.config.engine import ModelSource
from shardline.config.errors import SetupError
from shardline.config.rollout import Gates, Rollout

STEPS = [{"traffic": 10, "hold": 3}, {"traffic": 50, "hold": 3}]


def revision(model, replicas=1, **strategy):
    rollout = Rollout(name="m", model=model, replicas=replicas, strategy={"steps": STEPS, **strategy})
    source = ModelSource(model, pin=model)
    return RevisionRecord(rollout=rollout, source=source, device="cpu", vocabulary=9, max_context=99)


class World:
    """Each second, 100 requests arrive, and each replica starts or drains. A model's name tells its fault."""

    def __init__(self, room, replicas=1, crash=False):
        self.room, self.crash, self.now, self.queue = room, crash, 0, 0
        self.journal = Journal()
        self.model = Model("m", ModelRecord(), self.journal, lambda _: None)
        self.groups, self.stats = {}, defaultdict(RevisionStats)
        self.tickets = 0
        self.outage = self.most = 0
        self.outcome(self.apply("good", replicas))
        self.outage = 0

    def ticket(self):
        self.tickets += 1
        self.journal.open(str(self.tickets))
        return str(self.tickets)

    def apply(self, *arguments, **strategy):
        self.model.apply(revision(*arguments, **strategy), [ticket := self.ticket()])
        return ticket

    def rollback(self, to=None):
        target = self.model.rollback_target(to)
        self.model.rollback(target, ticket := self.ticket(), recreate=False)
        return ticket

    def outcome(self, ticket):
        for _ in range(200):
            if (lines := self.journal.read(ticket, 0)) and lines[-1].outcome:
                return lines[-1]
            self.run(1)
        raise AssertionError(self.model.record.transition)

    def ready(self):
        return {number: group.ready for number, group in self.groups.items() if group.ready}

    def run(self, seconds):
        for _ in range(seconds):
            self.now += 1
            self._restart()
            self.model.advance(Observation(self.now, self.groups, deepcopy(self.stats)))
            self._reconcile()
            self._serve()

    def _restart(self):
        change = self.model.record.transition
        place = change and (change.target, change.phase, change.step)
        if self.crash and place != getattr(self, "_crashed", None):
            self._crashed = place
            record = ModelRecord.model_validate_json(self.model.record.model_dump_json())
            self.model = Model("m", record, self.journal, lambda _: None)

    def _reconcile(self):
        wanted, groups = self.model.wanted(), {}
        used = sum(group.ready + group.starting for group in self.groups.values())
        for number in sorted(wanted.keys() | self.groups.keys()):
            old, goal = self.groups.get(number, Group()), wanted.get(number, 0)
            if goal and self.model.revision(number).rollout.model == "unloadable":
                groups[number] = Group(failure="it cannot load")
                continue
            have = old.ready + old.starting
            starting = max(0, min(goal - have, self.room - used))
            used += starting
            no_room = "no room" if have + starting < goal else None
            groups[number] = Group(min(have, goal), starting, max(0, have - goal), no_room)
        self.groups, self.most = groups, max(self.most, used)

    def _serve(self):
        if (probe := self.model.probe()) and probe.revision in self.ready():
            name = self.model.revision(probe.revision).rollout.model
            self.model.scored(probe, {"corrupt": 3.0, "nan": float("nan"), "tuned": 1.2}.get(name, 1.0))
        shares = {number: share for number, share in self.model.shares().items() if share}
        self.outage += not shares or not set(shares) <= set(self.ready())
        for number, share in shares.items():
            name, stats = self.model.revision(number).rollout.model, self.stats[number]
            stats.requests += (count := round(100 * share))
            stats.errors += count // 10 * (name == "failing")
            stats.count_gaps(0.05 if name == "slow" else 0.01, count * 10)
            stats.running, stats.waiting = 8 * bool(self.queue), self.queue


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.parametrize(("room", "replicas"), [(2, 1), (8, 4), (4, 4), (2, 2)])
def test_a_good_revision_takes_over_without_an_outage(room, replicas, crash):
    world = World(room, replicas, crash)
    assert world.outcome(world.apply("tuned", replicas)).outcome == "done"
    assert (world.ready(), world.outage) == ({2: replicas}, 0)
    assert world.outcome(world.rollback()).outcome == "done"
    assert (world.ready(), world.outage) == ({1: replicas}, 0)


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.parametrize("room", [2, 4])
@pytest.mark.parametrize(
    ("name", "reason", "reached"),
    [
        ("corrupt", "max_loss_ratio", False),
        ("nan", "probe text", False),
        ("unloadable", "cannot load", False),
        ("slow", "max_latency_ratio", True),
        ("failing", "max_error_rate", True),
    ],
)
def test_a_bad_revision_is_rolled_back(name, reason, reached, room, crash):
    world = World(room, 2, crash)
    change = world.outcome(world.apply(name, 2))
    assert change.outcome == "rolled_back"
    assert reason in change.message
    assert (world.ready(), world.outage, world.stats[2].requests > 0) == ({1: 2}, 0, reached)


def test_the_last_replica_stops_only_for_a_recreate_and_a_failed_one_is_undone():
    world = World(room=1)
    assert world.outcome(world.apply("tuned")).outcome == "rolled_back"
    assert world.outage == 0
    assert world.outcome(world.apply("corrupt", recreate=True)).outcome == "rolled_back"
    assert world.outage > 0
    assert world.ready() == {1: 1}
    assert world.outcome(world.apply("tuned", recreate=True)).outcome == "done"
    assert world.ready() == {4: 1}


def test_a_step_waits_for_its_requests():
    world = World(room=2)
    ticket = world.apply("tuned", steps=[{"traffic": 10, "hold": 0}], gates={"min_requests": 200})
    world.outcome(ticket)
    assert any("until it has finished 200" in line.message for line in world.journal.read(ticket, 0))
    assert world.now > 20


def test_the_same_apply_twice_is_one_rollout():
    world = World(room=2)
    first = world.apply("tuned")
    world.run(5)
    assert world.outcome(world.apply("tuned")) == world.outcome(first)
    assert len(world.model.record.revisions) == 2


@given(
    st.integers(2, 6),
    st.lists(
        st.tuples(
            st.sampled_from(["good", "tuned", "corrupt", "slow", "unloadable", None]), st.integers(0, 15)
        ),
        max_size=6,
    ),
)
def test_any_run_of_commands_ends_serving_with_every_command_answered(room, commands):
    world, tickets = World(room, replicas=2), []
    for name, seconds in commands:
        record = world.model.record
        if name or record.previous:
            tickets.append(world.apply(name, 2) if name else world.rollback())
        world.run(seconds)
    assert all(world.outcome(ticket).outcome != "refused" for ticket in tickets)
    world.run(5)
    serving = world.model.record.serving
    assert (world.ready(), world.outage) == ({serving: 2}, 0)
    assert world.model.revision(serving).rollout.model in ("good", "tuned")


def test_replicas_follow_the_queue_within_their_bounds():
    world = World(room=9, replicas={"min": 1, "max": 3})
    world.queue = 20
    world.run(3)
    assert world.ready() == {1: 1}
    world.run(60)
    assert world.ready() == {1: 3}
    world.queue = 0
    world.run(60)
    assert world.ready() == {1: 3}
    world.run(300)
    assert world.ready() == {1: 1}


def test_one_early_error_does_not_decide_a_step():
    early = RevisionStats(requests=25, errors=1)
    assert check_traffic(Gates(), early, RevisionStats(), final=False) is None
    assert "1 of its 25" in check_traffic(Gates(), early, RevisionStats(), final=True)


@given(st.integers(0, 10**6), st.integers(1, 99))
def test_any_run_of_requests_is_shared_as_stated(first, percent):
    route = Route(None, {1: "old", 2: "new"}, frozenset(), {1: 1 - percent / 100, 2: percent / 100}, True, "")
    chosen = Counter(route.choose("m", None, turn) for turn in range(first, first + 200))
    assert abs(chosen["new"] - 2 * percent) <= 3


def test_stored_state_round_trips_and_a_damaged_or_newer_file_is_refused(tmp_path):
    world = World(room=2)
    world.apply("tuned")
    file, state = StateFile(tmp_path), State(models={"m": world.model.record})
    file.write(state)
    assert file.read() == state
    whole = file.path.read_text()
    damaged = whole[:99], "[]", whole.replace('"serving": 1', '"serving": 7')
    for text, cause in [*((text, "damaged") for text in damaged), ('{"format": 2}', "format 2")]:
        file.path.write_text(text)
        with pytest.raises(SetupError, match=cause):
            file.read()
