"""The real Hugging Face client, against a small hub on loopback."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import numpy as np
import pytest
from huggingface_hub import constants, hf_api, hf_hub_download
from model_files import write_gguf
from tiny_models import CONFIG, random_tensors, write_model

from shardline.config.engine import ModelSource
from shardline.config.errors import SetupError
from shardline.workers.checkpoints import hub as hub_module
from shardline.workers.checkpoints import open_checkpoint
from shardline.workers.decoder import build_program, weight_sizes
from shardline.workers.tokenizer import load_tokenizer

FIRST, SECOND = "a" * 40, "b" * 40
MODEL = ModelSource("org/model")


class Handler(BaseHTTPRequestHandler):
    """Serves org/model, whose commits are the folders in `server.root`."""

    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        hub.requests += 1
        hub.awake.wait()
        found = re.fullmatch(r"(?:/api/models)?/org/model(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        if not found:
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        action, revision, name = found.groups()
        commit = hub.main if revision in (None, "main") else revision
        folder = hub.root / commit
        if not folder.exists():
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if action == "tree":
            sizes = {str(f.relative_to(folder)): f.stat().st_size for f in folder.rglob("*.*")}
            listing = [
                {"type": "file", "path": n, "size": size, "oid": "0" * 40} for n, size in sizes.items()
            ]
            return self.reply(200, json.dumps(listing).encode())
        if action != "resolve":
            return self.reply(200, json.dumps({"id": "org/model", "sha": commit}).encode())
        if hub.gated:
            return self.reply(403, b"{}", {"X-Error-Code": "GatedRepo"})
        data = (folder / name).read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            part = data[int(wanted[1]) : int(wanted[2]) + 1]
            return self.reply(206, part, headers) if hub.ranges else self.reply(200, data, headers)
        if self.command == "GET" and name.endswith((".safetensors", ".gguf")):
            hub.downloads.append(name)
        return self.reply(200, data, headers)

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for key, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    vars(server).update(root=tmp_path / "hub", main=FIRST, gated=False, ranges=True, requests=0, downloads=[])
    server.awake = threading.Event()
    server.awake.set()
    server.handle_error = lambda *_: None  # a client may hang up once it has the bytes that it wants
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_ASSETS_CACHE": str(tmp_path / "assets"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(hub_module, "_BLOCK", 50_000)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.awake.set()
    server.shutdown()
    server.server_close()


def load(source, layers):
    checkpoint = open_checkpoint(source)
    return {m.name: m.values() for m in build_program(checkpoint, layers, "stored").matrices()}


@pytest.mark.parametrize("ranges", [True, False])
def test_planning_downloads_no_weights_and_a_stage_only_its_own(hub, ranges):
    hub.ranges = ranges
    write_model(hub.root / FIRST, shards=3)
    checkpoint = open_checkpoint(MODEL)
    assert checkpoint.source.pin == FIRST
    assert len(weight_sizes(checkpoint, "q4_0").layers) == 3
    assert load_tokenizer(checkpoint.source).end_ids == (2,)
    assert hub.downloads == []
    found, expected = load(checkpoint.source, (2, 3)), random_tensors(CONFIG)
    assert hub.downloads == ["model-00002-of-00003.safetensors", "model-00003-of-00003.safetensors"]
    np.testing.assert_array_equal(found["lm_head.weight"], expected["lm_head.weight"])


def test_a_stage_that_has_loaded_once_needs_no_hub(hub, monkeypatch):
    write_model(hub.root / FIRST, shards=3)
    first = load(MODEL, (0, 1))
    hub.requests = 0
    assert load(ModelSource("org/model", pin=FIRST), (0, 1)).keys() == first.keys()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load(MODEL, (0, 1)).keys() == first.keys()
    assert hub.requests == 0
    with pytest.raises(SetupError, match=r"not wholly in the Hugging Face cache, and HF_HUB_OFFLINE is set"):
        load(MODEL, (2, 3))


def test_a_cached_model_starts_though_the_hub_never_answers(hub, monkeypatch):
    write_model(hub.root / FIRST)
    load(MODEL, (0, 3))
    monkeypatch.setattr(hub_module, "_PATIENCE_IF_CACHED", 0.05)
    monkeypatch.setattr(hub_module, "_PATIENCE", 0.05)
    hub.awake.clear()
    assert open_checkpoint(MODEL).source.pin == FIRST
    with pytest.raises(SetupError, match=r"org/other: .*no answer in time"):
        open_checkpoint(ModelSource("org/other"))


def test_files_that_another_program_cached_work_offline(hub, monkeypatch):
    write_model(hub.root / FIRST)
    for name in ("config.json", "model.safetensors"):
        hf_hub_download("org/model", name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "lm_head.weight" in load(MODEL, (0, 3))


def test_a_pin_outlasts_a_new_commit(hub):
    write_model(hub.root / FIRST)
    pinned = open_checkpoint(MODEL).source
    write_model(hub.root / SECOND, num_hidden_layers=2)
    hub.main = SECOND
    assert open_checkpoint(MODEL).architecture.layer_count == 2
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert open_checkpoint(pinned).architecture.layer_count == 3
    assert open_checkpoint(ModelSource(f"org/model@{FIRST}")).source.pin == FIRST


def test_a_type_picks_one_gguf_model_of_many(hub):
    folder = hub.root / FIRST
    (folder / "Q8_0").mkdir(parents=True)
    for name in ("m-Q4_K_M", "m-Q4_K_S", "m-BF16", "m-f16", "mmproj-f16"):
        write_gguf(folder / f"{name}.gguf", CONFIG, random_tensors(CONFIG))
    write_gguf(folder / "Q8_0" / "m-Q8_0.gguf", CONFIG, random_tensors(CONFIG), split_max_tensors=10)

    def chosen(model):
        return (
            open_checkpoint(ModelSource(model))
            .tensors["lm_head.weight"]
            .file.label.removeprefix("org/model/")
        )

    assert chosen("org/model:q4_k_s") == "m-Q4_K_S.gguf"
    assert chosen("org/model:F16") == "m-f16.gguf"
    assert chosen("org/model:m-BF16.gguf") == "m-BF16.gguf"
    assert chosen("org/model") == "m-Q4_K_M.gguf"
    assert load_tokenizer(ModelSource("org/model:Q8_0")).encode("hello") == [260, 266]
    load(ModelSource("org/model:Q8_0"), (0, 1))
    assert hub.downloads == ["Q8_0/m-Q8_0-00001-of-00003.gguf"]
    with pytest.raises(SetupError, match=r"no GGUF files match Q4_K; .*m-Q4_K_M.gguf, m-Q4_K_S.gguf"):
        chosen("org/model:Q4_K")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("org/absent", "no such file or folder, and Hugging Face has no such model"),
        ("org/model@absent", "no such revision"),
        ("org/model:Q4_0", "has no GGUF files"),
        ("org/model", "gated.*HF_TOKEN"),
    ],
)
def test_the_hubs_refusals_are_explained(hub, model, message):
    write_model(hub.root / FIRST)
    hub.gated = "gated" in message
    with pytest.raises(SetupError, match=message):
        open_checkpoint(ModelSource(model))
