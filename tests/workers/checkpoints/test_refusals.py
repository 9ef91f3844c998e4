import json
import os
import pickle
import random
import struct
import tracemalloc

import numpy as np
import pytest
from model_files import KINDS, seal_apr, write_apr, write_flat, write_gguf
from tiny_models import CONFIG, random_tensors, write_model

from shardline.config.engine import ModelSource
from shardline.config.errors import SetupError
from shardline.workers.checkpoints import open_checkpoint
from shardline.workers.decoder import build_program
from shardline.workers.tokenizer import load_tokenizer

LLAMA = CONFIG | {"head_dim": 32, "num_hidden_layers": 1}
TENSORS = random_tensors(LLAMA)
HEAD = "lm_head.weight"
WRITERS = {
    "safetensors": lambda folder: write_model(folder, **LLAMA) / "model.safetensors",
    "gguf": lambda folder: write_gguf(folder / "model.gguf", LLAMA, TENSORS),
    "apr": lambda folder: write_apr(folder / "model.apr", LLAMA, TENSORS, "APR_Q8", checksum=False),
    "flat": lambda folder: write_flat(folder / "model.bin", LLAMA, TENSORS),
}


def refused(model, message):
    with pytest.raises(SetupError, match=message):
        open_checkpoint(ModelSource(str(model)))


def patched(path, offset, data):
    content = path.read_bytes()
    path.write_bytes(content[:offset] + data + content[offset + len(data) :])
    return path


@pytest.fixture(params=WRITERS)
def model(request, tmp_path):
    return WRITERS[request.param](tmp_path)


def test_a_truncated_file_names_the_tensor_and_the_bytes(model):
    os.truncate(model, model.stat().st_size - 100)
    refused(model, rf"{model.name}: tensor '.+' has \d+ bytes, and needs \d+ .*truncated")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the file is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "this is a Git LFS pointer"),
        (b"<!DOCTYPE html><html><body>Sign in to download</body></html>" * 2, "this is not an? "),
    ],
)
def test_something_else_in_place_of_weights_is_named(model, content, message):
    model.write_bytes(content)
    refused(model, f"{model.name}: {message}")


def test_a_file_cut_short_during_a_load_is_an_error(model):
    matrix = open_checkpoint(ModelSource(str(model))).tensors[HEAD].matrix()
    os.truncate(model, 10)
    with pytest.raises(SetupError, match="shrank"):
        matrix.values()


@pytest.mark.parametrize("kind", ["safetensors", "gguf", "apr"])
def test_trailing_padding_is_fine(tmp_path, kind):
    model = WRITERS[kind](tmp_path)
    os.truncate(model, model.stat().st_size + 4)
    assert open_checkpoint(ModelSource(str(model))).architecture.layer_count == 1


def test_a_flat_file_must_have_exactly_its_size(tmp_path):
    model = WRITERS["flat"](tmp_path)
    os.truncate(model, (size := model.stat().st_size) + 4)
    refused(model, f"has {size + 4} bytes.* should have {size}")


def test_missing_things_are_named(tmp_path):
    refused(tmp_path / "absent", "absent: no such file or folder$")
    refused("models/absent.gguf", "no such file or folder; a Hugging Face id is written")
    refused("", "no such file or folder")
    refused(tmp_path, "found no safetensors, GGUF or APR weights")
    (write_model(tmp_path, shards=3) / "model-00002-of-00003.safetensors").unlink()
    refused(tmp_path, "model-00002-of-00003.safetensors is missing")
    (tmp_path / "config.json").unlink()
    refused(tmp_path, "config.json is missing")


def test_a_missing_or_renamed_gguf_part_is_named(tmp_path):
    write_gguf(tmp_path / "model.gguf", LLAMA, TENSORS, split_max_tensors=4)
    (tmp_path / "model-00002-of-00003.gguf").rename(tmp_path / "renamed.gguf")
    refused(tmp_path / "model-00001-of-00003.gguf", "model-00002-of-00003.gguf is missing")
    refused(tmp_path / "renamed.gguf", "this is part 2 of 3")


def test_a_shard_index_cannot_point_outside_its_folder(tmp_path):
    write_model(tmp_path / "other")
    index = write_model(tmp_path / "model", shards=2) / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {HEAD: "../other/model.safetensors"}}))
    refused(index.parent, "is missing")


def test_pickles_are_never_loaded(tmp_path):
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(TENSORS))
    refused(tmp_path, "pickled files are never loaded")
    refused(tmp_path / "pytorch_model.bin", "pickled PyTorch files are never loaded")


def test_a_named_pipe_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / "model.gguf")
    refused(tmp_path / "model.gguf", "empty")


@pytest.mark.parametrize(
    ("keys", "extra", "message"),
    [
        (
            {},
            {"output.weight": (np.zeros((267, 36), np.uint8), KINDS.IQ4_NL)},
            "'output.weight' has type IQ4_NL",
        ),
        ({}, {"output.weight": np.zeros((266, 64), np.float32)}, r"shape \[266, 64\]; the model needs \[267"),
        ({}, {"blk.0.ffn_up.bias": np.zeros(96, np.float32)}, "'blk.0.ffn_up.bias' is no part of this llama"),
        ({}, {"rope_freqs.weight": np.zeros(16, np.float32)}, "must hold 16 positive numbers"),
        ({"block_count": 2}, {}, "'model.layers.1.input_layernorm.weight' is missing"),
        ({"expert_count": 8}, {}, "mixture-of-experts"),
        ({"rope.dimension_count": 16}, {}, "rope.dimension_count = 16 is not supported"),
        ({"logit_scale": 0.5}, {}, "logit_scale = 0.5 is not supported"),
        ({"attention.head_count": [2, 4]}, {}, "attention.head_count must be a whole number"),
    ],
)
def test_gguf_contents_that_cannot_be_run_are_refused(tmp_path, keys, extra, message):
    refused(write_gguf(tmp_path / "model.gguf", LLAMA, TENSORS, keys, extra), f"model.gguf: .*{message}")


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (("F32", (0, 64), b""), "is empty"),
        (("F32", (267, 64), b""), "has 0 bytes, and needs 68352"),
        (("APR_Q4", (267, 64), bytes(100)), "has 100 bytes, and needs 9612"),
        (("F32", (2**40, 2**40), bytes(64)), "has a shape whose size overflows"),
        (("Q4_K", (267, 64), bytes(64)), "has rows of 64 values, which are not whole Q4_K blocks"),
        (("APR_Q8", (267, 64), b"\xff" * (4 + 267 * 64)), "has the scale nan"),
        ((77, (267, 64), bytes(64)), r"has an unsupported type \(77\)"),
    ],
)
def test_bad_tensors_are_refused_by_name(tmp_path, head, message):
    refused(
        write_apr(tmp_path / "model.apr", LLAMA, TENSORS | {HEAD: head}), f"apr: tensor '{HEAD}' {message}"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [(1, "compressed"), (2, "compressed"), (4, "encrypted"), (0x10, "sharded"), (0x800, "column-major")],
)
def test_apr_variants_are_refused(tmp_path, flags, message):
    refused(write_apr(tmp_path / "model.apr", LLAMA, TENSORS, flags=flags), message)


@pytest.mark.parametrize(
    ("offset", "data", "message"),
    [
        (0, b"APRN", "its magic is b'APRN'"),
        (0, b"APR1", "its magic is b'APR1'"),
        (50, b"x", "the header's checksum is wrong"),
        (100_000, b"flip", "the file's checksum is wrong"),
    ],
)
def test_a_wrong_apr_magic_or_checksum_is_refused(tmp_path, offset, data, message):
    refused(patched(write_apr(tmp_path / "model.apr", LLAMA, TENSORS), offset, data), message)


def load_or_refuse(model):
    """Whether the model loads, to its last weight. Anything but a SetupError that names it fails the test."""
    source, loaded = ModelSource(str(model)), False
    try:
        checkpoint = open_checkpoint(source)
        with np.errstate(all="ignore"):
            for matrix in build_program(checkpoint, (0, 1), "stored").matrices():
                assert matrix.values().shape == (matrix.rows, matrix.columns)
        assert np.isfinite(checkpoint.architecture.heads.frequencies).all()
        loaded = True
        text = load_tokenizer(source)
        text.decode(text.encode("hello <|im_end|>", control=False))
    except SetupError as error:
        assert str(model.parent) in str(error)
    return loaded


def mutate(rng, content, header_size):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        # Half of the changes go to the two ends, where the counts and the tensor index lie.
        at = rng.choice(
            [rng.randrange(header_size)] * 2 + [rng.randrange(64), header_size - rng.randrange(700)]
        )
        extreme = struct.pack("<Q", rng.choice([0, 1, 2**31 - 1, 2**32 - 1, 2**40, 2**63, 2**64 - 1]))
        change = rng.choice([rng.randbytes(1), extreme, extreme[:4], rng.choice([b"0", b"9", b"-", b"null"])])
        content[at % header_size : at % header_size + len(change)] = change
    return bytes(content[: rng.randrange(header_size)] if rng.random() < 0.03 else content)


MUTATIONS = int(os.environ.get("SHARDLINE_MUTATIONS", 300))


def test_mutated_headers_are_refused_cleanly_or_load(model):
    rng, original = random.Random(0), model.read_bytes()
    header_size = min(tensor.offset for tensor in open_checkpoint(ModelSource(str(model))).tensors.values())
    outcomes = set()
    tracemalloc.start()
    try:
        for _ in range(MUTATIONS):
            content = mutate(rng, original, header_size)
            model.write_bytes(seal_apr(content) if model.suffix == ".apr" else content)
            outcomes.add(load_or_refuse(model))
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
    assert outcomes == {False, True}


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", "generation_config.json"])
def test_any_value_in_a_config_is_refused_cleanly_or_loads(tmp_path, name):
    model = write_model(tmp_path, **LLAMA) / "model.safetensors"
    original = json.loads((tmp_path / name).read_text()) if (tmp_path / name).exists() else {"top_k": 1}
    keys = [*original, "rope_scaling", "layer_types", "auto_map", "added_tokens_decoder", "eos_token_id"]
    outcomes = set()
    for key in keys:
        for value in [None, True, -1, 0, 0.5, 10**400, float("inf"), "x", "\ud800", [[]], {"type": {}}]:
            (tmp_path / name).write_text(json.dumps(original | {key: value}))
            outcomes.add(load_or_refuse(model))
    assert True in outcomes


@pytest.mark.parametrize("larger", [{"max_position_embeddings": 8192}, {"vocab_size": 49152}])
def test_an_apr_model_unlike_llama_2_must_state_its_rope_theta(tmp_path, larger):
    config = LLAMA | larger
    refused(
        write_apr(tmp_path / "m.apr", config, random_tensors(config), rope_theta=None),
        "rope_theta is missing",
    )


def test_a_long_context_llama_3_apr_without_its_rope_scaling_is_refused(tmp_path):
    config = LLAMA | {"rope_theta": 500_000.0, "max_position_embeddings": 131_072}
    refused(write_apr(tmp_path / "m.apr", config, random_tensors(config)), "rope_scaling is missing")
