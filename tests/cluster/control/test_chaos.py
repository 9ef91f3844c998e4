import chaos
from tiny_models import write_model


def test_streams_survive_one_fault_of_each_kind(tmp_path):
    chaos.run(write_model(tmp_path), faults=len(chaos.FAULTS), tokens=400, pause=0.05)
