import json
import shutil

import gguf
import numpy as np
import pytest
from model_files import (
    KINDS,
    apr_encode,
    gguf_names,
    interleaved,
    logits_of,
    write_apr,
    write_flat,
    write_gguf,
)
from tiny_models import CONFIG, random_tensors, write_model

from shardline.config.engine import ModelSource
from shardline.config.errors import SetupError
from shardline.kernels.formats import FORMATS
from shardline.workers.checkpoints import open_checkpoint

LLAMA = CONFIG | {"head_dim": 32}
TENSORS = random_tensors(LLAMA)
PROMPT = list(range(5, 75))
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def opened(model, pin=None):
    return open_checkpoint(ModelSource(str(model), pin=pin))


def values(model):
    tensors = opened(model).tensors
    return {name: t.matrix().values() if len(t.shape) == 2 else t.vector() for name, t in tensors.items()}


def split_gguf(folder):
    write_gguf(folder / "model.gguf", LLAMA, TENSORS, split_max_tensors=12)
    return folder / "model-00002-of-00003.gguf"


NULLS = dict.fromkeys(["architecture", "hidden_size", "num_layers", "num_kv_heads", "head_dim", "vocab_size"])
NULLS |= dict.fromkeys(
    ["intermediate_size", "max_position_embeddings", "rope_theta", "rope_type", "rms_norm_eps"]
)
WRITERS = {
    "shards": lambda f: write_model(f, shards=3, **LLAMA),
    "one shard named": lambda f: write_model(f, shards=3, **LLAMA) / "model-00002-of-00003.safetensors",
    "safetensors file": lambda f: write_model(f, **LLAMA) / "model.safetensors",
    "gguf": lambda f: write_gguf(f / "model.gguf", LLAMA, TENSORS),
    "gguf in a folder": lambda f: split_gguf(f).parent,
    "gguf by type": lambda f: f"{write_gguf(f / 'model.F32.gguf', LLAMA, TENSORS).parent}:f32",
    "split gguf": split_gguf,
    "apr": lambda f: write_apr(f / "model.apr", LLAMA, TENSORS),
    "apr without checksum": lambda f: write_apr(f / "model.apr", LLAMA, TENSORS, checksum=False),
    "apr adjacent pairs": lambda f: write_apr(f / "model.apr", LLAMA, interleaved(TENSORS, 32), rope_type=0),
    "apr of nulls": lambda f: write_apr(f / "model.apr", LLAMA, TENSORS, **NULLS),
    "apr from gguf": lambda f: write_apr(
        f / "model.apr", LLAMA, gguf_names(interleaved(TENSORS, 32)), **NULLS
    ),
    "flat": lambda f: write_flat(f / "model.bin", LLAMA, TENSORS),
}


@pytest.fixture(scope="module")
def from_safetensors(tmp_path_factory):
    return logits_of(write_model(tmp_path_factory.mktemp("model"), **LLAMA), PROMPT)


@pytest.mark.parametrize("way", WRITERS)
def test_a_model_answers_the_same_from_any_kind_of_file(tmp_path, from_safetensors, way):
    np.testing.assert_allclose(logits_of(WRITERS[way](tmp_path), PROMPT), from_safetensors, atol=1e-4)


@pytest.mark.parametrize("kind", ["F16", "BF16", "APR_Q4", "APR_Q8"])
def test_apr_tensors_have_the_values_that_were_stored(tmp_path, kind):
    found = values(write_apr(tmp_path / "model.apr", LLAMA, TENSORS, kind))
    for name, tensor in TENSORS.items():
        np.testing.assert_array_equal(found[name], apr_encode(tensor, kind)[1])


@pytest.mark.parametrize("kind", [name for name in FORMATS if name.startswith("Q")])
def test_any_band_of_quantized_query_rows_comes_in_split_halves(tmp_path, kind):
    config = CONFIG | {"hidden_size": 256, "num_hidden_layers": 1}
    raw = np.random.default_rng(0).integers(0, 64, (128, FORMATS[kind].nbytes(256)), np.uint8)
    stored = interleaved({"self_attn.q_": raw}, 64)["self_attn.q_"]
    extra = {"blk.0.attn_q.weight": (stored, KINDS[kind])}
    model = write_gguf(tmp_path / "model.gguf", config, random_tensors(config), extra=extra)
    matrix = opened(model).tensors["model.layers.0.self_attn.q_proj.weight"].matrix()
    assert matrix.layout == FORMATS[kind].layout
    for band in [(0, 128), (33, 34), (30, 97)]:
        np.testing.assert_array_equal(matrix.values(*band), gguf.dequantize(raw, KINDS[kind])[slice(*band)])


@pytest.mark.parametrize(("head", "tied"), [(EMBEDDING, True), (HEAD, False)])
def test_a_tied_model_uses_a_stored_head_only_if_it_differs(tmp_path, head, tied):
    folder = write_model(
        tmp_path, tensors=TENSORS | {HEAD: TENSORS[head]}, **LLAMA | {"tie_word_embeddings": True}
    )
    assert opened(folder).architecture.tied == tied


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_another_editor_reads_the_same(tmp_path, encoding):
    before = opened(write_model(tmp_path)).source.pin
    (tmp_path / "config.json").write_text(json.dumps(CONFIG, indent=2), encoding, newline="\r\n")
    assert opened(tmp_path).source.pin == before


def test_the_pin_follows_content_not_place(tmp_path):
    pin = opened(write_model(tmp_path / "here")).source.pin
    assert opened(shutil.copytree(tmp_path / "here", tmp_path / "there"), pin).source.pin == pin
    for changes in ({"seed": 1}, {"rope_theta": 2e4}):
        with pytest.raises(SetupError, match="differ from those deployed"):
            opened(write_model(tmp_path / "there", **changes), pin)


@pytest.mark.parametrize("place", ["folder", "header", "override"])
def test_a_new_template_is_a_new_pin_and_the_old_pin_still_opens(tmp_path, place):
    def source(template):
        if place == "header":
            return ModelSource(str(write_apr(tmp_path / "m.apr", LLAMA, TENSORS, chat_template=template)))
        text = str(write_model(tmp_path / "text", chat_template=template))
        return ModelSource(text) if place == "folder" else ModelSource(str(write_model(tmp_path / "m")), text)

    old = open_checkpoint(source("one")).source
    assert open_checkpoint(source("two")).source.pin != old.pin
    assert open_checkpoint(old).source == old


def test_the_pinned_source_works_from_any_directory(tmp_path, monkeypatch):
    write_model(tmp_path / "org" / "model")
    monkeypatch.chdir(tmp_path)
    source = open_checkpoint(ModelSource("org/model", tokenizer="org/model/tokenizer.json")).source
    assert (source.model, source.tokenizer) == (
        f"{tmp_path}/org/model",
        f"{tmp_path}/org/model/tokenizer.json",
    )


def test_a_file_replaced_during_a_load_is_not_mixed_in(tmp_path):
    checkpoint = opened(write_model(tmp_path / "old", **LLAMA))
    (write_model(tmp_path / "new", seed=1, **LLAMA) / "model.safetensors").rename(
        tmp_path / "old/model.safetensors"
    )
    np.testing.assert_array_equal(checkpoint.tensors[HEAD].matrix().values(), TENSORS[HEAD])
