from dataclasses import replace
from itertools import combinations, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import write_model

from shardline.cluster.control.placement import (
    Demand,
    Node,
    NoRoomError,
    Slot,
    choose_device,
    make_room,
    place,
    token_capacity,
)
from shardline.cluster.control.planning import Inspected, inspect, plan_here, propose
from shardline.config.errors import SetupError
from shardline.config.rollout import Rollout
from shardline.workers.decoder import WeightSizes
from shardline.workers.footprint import Footprint

GIB = 1 << 30


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), num_hidden_layers=8, max_position_embeddings=8192)


@pytest.fixture(scope="module")
def model(small):
    """Eight layers of 1 GiB, an embedding of 1 GiB and a head of 2 GiB."""
    found = inspect(Rollout(name="m", model=str(small)))
    sizes = WeightSizes((GIB,) * 8, GIB, 2 * GIB, tied=False)
    footprint = Footprint(found.footprint.architecture, sizes, found.footprint.policies, 128)
    return lambda **keys: Inspected(Rollout(name="m", model="org/m", **keys), found.source, footprint)


def demand(found, device="cpu"):
    return Demand(found.rollout, found.footprint, 8192, device)


def cpus(*gibs, cores=8):
    nodes = [Node(f"n{i}", f"10.0.0.{i}", f"host{i}", cores) for i in range(len(gibs))]
    return [Slot(f"{n.id}/cpu", n, "cpu", int(gib * GIB)) for n, gib in zip(nodes, gibs, strict=True)]


def gpus(*gibs):
    node = Node("n", "10.0.0.1", "host", 8, len(gibs), has_cupy=True)
    return [Slot(f"n/gpu{i}", node, "cuda", gib * GIB) for i, gib in enumerate(gibs)]


def layers(plan):
    return [stage.layers for stage in plan]


def test_the_fewest_stages_that_fit_count_the_embedding_and_head(model):
    assert layers(place(demand(model()), cpus(12, 12))) == [(0, 8)]
    assert layers(place(demand(model()), cpus(10.5, 10.5))) == [(0, 5), (5, 8)]
    assert layers(place(demand(model()), cpus(3.5, 9.5))) == [(0, 2), (2, 8)]
    assert len(place(demand(model()), cpus(4.5, 4.5, 4.5, 4.5))) == 3


@settings(max_examples=40)
@given(st.lists(st.floats(1, 13), min_size=1, max_size=4))
def test_no_split_that_fits_has_a_faster_slowest_stage(model, gibs):
    found, slots = model(stages=len(gibs), kv={"memory": 64 << 20}), cpus(*gibs)
    footprint = found.footprint

    def fits(split):
        needs = [footprint.weight_bytes(s) + footprint.working_bytes(s, "cpu") + (64 << 20) for s in split]
        return all(need <= slot.capacity for need, slot in zip(needs, slots, strict=True))

    splits = [list(pairwise((0, *cuts, 8))) for cuts in combinations(range(1, 8), len(gibs) - 1)]
    if not (fitting := list(filter(fits, splits))):
        with pytest.raises(NoRoomError):
            place(demand(found), slots)
        return
    chosen = layers(place(demand(found), slots))
    assert chosen in fitting
    assert max(map(footprint.work, chosen)) == min(max(map(footprint.work, split)) for split in fitting)


def test_stages_on_one_node_share_its_cores_and_a_quarter_of_its_free_memory(model):
    plans = propose(model(stages=2, replicas=2), cpus(24)).plans
    stages = [stage for plan in plans for stage in plan]
    assert [stage.threads for stage in stages] == [4] * 4
    assert sum(stage.kv_bytes for stage in stages) <= 24 * GIB / 4
    assert sum(stage.kv_bytes + stage.fixed_bytes for stage in stages) <= 24 * GIB


def test_replicas_spread_over_nodes_and_pins_are_kept(model):
    assert [plan[0].slot.node.id for plan in propose(model(replicas=2), cpus(30, 30)).plans] == ["n0", "n1"]
    pins = [{"node": "host1", "layers": [0, 1]}, {"node": "10.0.0.0", "layers": [1, 8]}]
    plan = place(demand(model(placement=pins)), cpus(30, 30))
    assert [(stage.slot.node.id, stage.layers) for stage in plan] == [("n1", (0, 1)), ("n0", (1, 8))]


def test_stages_share_a_gpu_and_replicas_do_not(model):
    assert len({stage.slot for stage in place(demand(model(stages=2), "cuda"), gpus(80))}) == 1
    plans = propose(model(stages=2, replicas=2), gpus(80, 80)).plans
    assert [{stage.slot.key for stage in plan} for plan in plans] == [{"n/gpu0"}, {"n/gpu1"}]


def test_a_default_pool_shrinks_for_another_revision_and_a_set_one_does_not(model):
    slots, newcomer = gpus(25), demand(model(), "cuda")
    # Pools as large as a real model's, which take most of a card.
    (stage,) = place(newcomer, slots)
    large = replace(stage, kv_bytes=12 * GIB)
    plan, [(smaller,)] = make_room(newcomer, slots, [], [], [(large,)], 1)
    assert stage.least_kv_bytes <= smaller.kv_bytes < large.kv_bytes
    assert sum(s.fixed_bytes + s.kv_bytes for s in (*plan, smaller)) <= 25 * GIB
    fixed = place(demand(model(kv={"memory": "12GiB"}), "cuda"), slots)
    with pytest.raises(NoRoomError):
        make_room(newcomer, slots, [], [], [fixed], 1)


def test_the_context_is_lowered_to_what_fits_and_reported(model):
    proposal = propose(model(kv={"memory": "4MiB", "tier": "exact"}), cpus(30))
    assert proposal.record.max_context == token_capacity(proposal.demand, proposal.plans[0]) < 8192
    assert str(proposal.record.max_context) in proposal.note


def test_downtime_is_refused_unless_it_is_asked_for(model):
    serving = propose(model(), cpus(14)).plans
    with pytest.raises(SetupError, match=r"^strategy\.recreate"):
        propose(model(weights="q8_0"), cpus(14), serving=serving)
    assert propose(model(weights="q8_0"), cpus(14), serving=serving, recreate=True).plans
    both = propose(model(replicas=2), cpus(14, 14)).plans
    assert len(propose(model(replicas=2, weights="q8_0"), cpus(14, 14), serving=both).plans) == 2


@pytest.mark.parametrize(
    ("keys", "slots", "message"),
    [
        ({}, cpus(4, 4), r"^model: .*needs 11.* GiB .*8.* GiB is free"),
        ({"stages": 9}, cpus(30), "^stages: 9 stages .* has 8"),
        ({"replicas": 3}, gpus(80, 80), "^replicas: 3 replicas need 3 GPUs, and 2 are"),
        ({"device": "cuda"}, cpus(30), "^device: cuda needs an NVIDIA GPU"),
        ({"kv": {"memory": "64KiB"}}, cpus(30), "^kv.memory: 64.* KiB is too small for one request"),
        ({"kv": {"memory": "1TiB"}}, cpus(30), "^kv.memory: .* does not fit"),
        ({"max_context": 9000}, cpus(30), "^max_context: 9000 .* 8192"),
        ({"placement": [{"node": "absent"}]}, cpus(30), "^placement: absent .* 10.0.0.0"),
        ({"placement": [{"layers": [0, 5]}]}, cpus(30), "^placement: .* layer 5, and must at 8"),
        ({}, [], "^device: no node"),
    ],
)
def test_what_cannot_run_is_refused_with_its_numbers(model, keys, slots, message):
    with pytest.raises(SetupError, match=message):
        propose(model(**keys), slots)


def test_a_gpu_without_cupy_names_the_extra():
    nodes = [Node("n", "10.0.0.1", "host", 8, gpus=1)]
    device, note = choose_device("auto", nodes)
    assert device == "cpu"
    assert "shardline[cuda]" in note
    with pytest.raises(SetupError, match=r"shardline\[cuda\]"):
        choose_device("cuda", nodes)


def test_a_plan_for_this_machine_needs_no_cluster(small):
    (planned,) = plan_here([Rollout(name="m", model=str(small), stages=2, device="cpu")])["models"]
    first, second = (stage["layers"] for stage in planned["replicas"][0]["stages"])
    assert (first[0], first[1], second[1], planned["max_context"]) == (0, second[0], 8, 8192)


def test_a_tokenizer_far_larger_than_the_model_is_refused(small, smollm):
    inspect(Rollout(name="m", model=str(small), tokenizer=str(small)))
    with pytest.raises(SetupError, match=r"^tokenizer: it has 49152 tokens and the model has \d+"):
        inspect(Rollout(name="m", model=str(small), tokenizer=smollm))
