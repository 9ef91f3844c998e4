import numpy as np
import pytest
from model_cases import EXPECTED
from model_files import logits_of
from tiny_models import write_model

from shardline.config.engine import ModelSource
from shardline.config.errors import SetupError
from shardline.kernels.program import Attend, Project
from shardline.workers.checkpoints import open_checkpoint
from shardline.workers.checkpoints.tensors import Tensor
from shardline.workers.decoder import build_program, weight_sizes
from shardline.workers.evaluate import log_softmax


def test_smollm_matches_float32_transformers(smollm):
    expected = np.load(EXPECTED / "smollm.npz")
    found = log_softmax(logits_of(smollm, expected["tokens"].tolist(), "cpu"))

    def shares(best_logprobs):
        """The probabilities of transformers' 16 best tokens, and of all the others together."""
        best = np.exp(best_logprobs.astype(np.float64))
        return np.column_stack([best, np.maximum(1 - best.sum(axis=1), 1e-5)])

    ids = expected["best_ids"].astype(int)
    theirs, ours = shares(expected["best_logprobs"]), shares(np.take_along_axis(found, ids, axis=1))
    assert len(ours) == 1000
    assert (theirs * np.log(theirs / ours)).sum(axis=1).mean() < 1e-3
    clear_winner = expected["best_logprobs"][:, 0] - expected["best_logprobs"][:, 1] > 0.1
    assert (found.argmax(axis=1) == ids[:, 0])[clear_winner].all()


@pytest.fixture(params=[False, True], ids=["untied", "tied"])
def checkpoint(tmp_path, request):
    folder = write_model(tmp_path, num_hidden_layers=5, dtype="BF16", tie_word_embeddings=request.param)
    return open_checkpoint(ModelSource(str(folder)))


def test_two_stages_hold_every_layer_once_and_the_last_has_the_head(checkpoint):
    whole, first, last = (build_program(checkpoint, layers, "stored") for layers in [(0, 5), (0, 3), (3, 5)])

    def products(*programs):
        return [m.name for p in programs for op in p.ops if isinstance(op, Project) for m in op.matrices]

    assert products(first, last) == products(whole)
    assert (first.embeds, first.logits, last.embeds) == (True, None, False)
    assert [op.layer for op in last.ops if isinstance(op, Attend)] == [0, 1]
    assert len(whole.matrices()) == 5 * 7 + (1 if checkpoint.architecture.tied else 2)


@pytest.mark.parametrize("weights", ["stored", "q8_0", "q4_0"])
@pytest.mark.parametrize("layers", [(0, 5), (0, 2), (2, 3), (3, 5)])
def test_sizes_are_those_of_the_program(checkpoint, weights, layers):
    matrices = sum(matrix.nbytes for matrix in build_program(checkpoint, layers, weights).matrices())
    norms = 2 * 64 * 4 * (layers[1] - layers[0])
    assert weight_sizes(checkpoint, weights).of(layers) == matrices + norms


def test_q4_0_keeps_the_embedding_and_head_at_eight_bits(checkpoint):
    for matrix in build_program(checkpoint, (0, 5), "q4_0").matrices():
        assert matrix.layout.bits == (4 if ".layers." in matrix.name else 8)


def test_building_a_program_reads_only_its_own_vectors(checkpoint, monkeypatch):
    read, planes = [], Tensor._planes
    monkeypatch.setattr(Tensor, "_planes", lambda self, *rows: read.append(self.name) or planes(self, *rows))
    build_program(checkpoint, (2, 3), "q8_0")
    assert read == [f"model.layers.2.{norm}_layernorm.weight" for norm in ("input", "post_attention")]


def test_layers_past_the_model_are_refused(checkpoint):
    with pytest.raises(SetupError, match=r"\[4, 6\] are not a range within the model's \[0, 5\]"):
        build_program(checkpoint, (4, 6), "stored")
