"""A real gateway, on real sockets, over a cluster whose replies and faults a test writes.

with Served(ScriptedCluster(model)) as served:
    served.cluster.reply = [token, ...]   # or a function of the TokenRequest
    served.client().generate("Hi")
"""

import asyncio
import json
import random
import threading
import time
import urllib.error
import urllib.request
from contextlib import ExitStack
from functools import cache

import numpy as np
import pytest
from tiny_models import CHAT_TEMPLATE, write_tokenizer

from shardline.client import Client
from shardline.cluster.gateway.server import Gateway
from shardline.cluster.gateway.settings import GatewaySettings
from shardline.cluster.tokens import Change, Fault, Logprob, RequestError, Revision, TokenEvent
from shardline.config.engine import ModelSource
from shardline.workers.tokenizer import load_tokenizer


@cache
def tokenizer_of(model):
    return load_tokenizer(ModelSource(str(model)))


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def http(url, body=None, headers=None, context=None):
    """(status, headers, text). A dict is posted as JSON, and bytes as they are."""
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    request = urllib.request.Request(url, data, {"Content-Type": "application/json", **(headers or {})})
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    try:
        response = urllib.request.build_opener(*handlers).open(request, timeout=60)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.headers, response.read().decode()


class ScriptedStream:
    def __init__(self, cluster, revision, request):
        self.revision, self.request = revision, request
        self.tokens = list(request.generated)
        self.closed = False
        self._cluster = cluster
        self._masks = asyncio.Queue()

    def allow(self, mask):
        assert len(mask) == (self.revision.vocabulary + 31) // 32 * 4
        self._masks.put_nowait(mask)

    def close(self):
        self.closed = True

    async def __aiter__(self):
        cluster, request = self._cluster, self.request
        script = cluster.reply(request) if callable(cluster.reply) else cluster.reply
        scored = () if request.prompt_logprobs is None else request.prompt[1:]
        prompt_logprobs = tuple(_logprob(token, request.prompt_logprobs) for token in scored)
        finish = None
        while not finish:
            await asyncio.sleep(0)
            while cluster.hold_at is not None and len(self.tokens) >= cluster.hold_at:
                if cluster.error:
                    raise cluster.error
                await asyncio.sleep(0.005)
            start = len(self.tokens)
            finish = "length" if start == request.max_tokens else None
            while not finish and len(self.tokens) - start < (1 if request.guided else cluster.batch):
                self.tokens.append(await self._next(script))
                if self.tokens[-1] in request.stop_ids:
                    finish = "stop"
                elif len(self.tokens) == request.max_tokens:
                    finish = "length"
            new = tuple(self.tokens[start:])
            logprobs = () if request.logprobs is None else tuple(_logprob(t, request.logprobs) for t in new)
            yield TokenEvent(new, logprobs, prompt_logprobs, cluster.cached_tokens, finish)
            prompt_logprobs = ()

    async def _next(self, script):
        """The script's token, then the end token. With no script, or against a mask, a seeded random one."""
        position, request, tokenizer = len(self.tokens), self.request, self._cluster.tokenizer
        wanted = None if script is None else script[position] if position < len(script) else tokenizer.eos_id
        chance = random.Random(f"{request.sampling.seed}/{request.choice}/{position}")
        if not request.guided:
            return chance.randrange(20, tokenizer.size) if wanted is None else wanted
        allowed = np.unpackbits(np.frombuffer(await self._masks.get(), np.uint8), bitorder="little")
        if wanted is not None and allowed[wanted]:
            return wanted
        return int(chance.choice(np.flatnonzero(allowed)))


def _logprob(token, top):
    return Logprob(-token / 1000, tuple((100 + rank, -rank / 100) for rank in range(top)))


class ScriptedCluster:
    def __init__(self, model, max_context=2048):
        self.tokenizer = tokenizer_of(model)
        self._first = Revision(
            "chat", 1, ModelSource(str(model)), self.tokenizer.size + 5, max_context, "exact"
        )
        self.reset()

    def reset(self):
        self.served = [self._first]  # new requests go to the last
        self.reply = None
        self.batch = 1  # tokens per event
        self.hold_at = None  # streams wait once they have this many tokens,
        self.error = None  # or raise this
        self.cached_tokens = 0
        self.ready = True
        self.streams = []
        self.changes = []

    def say(self, text):
        self.reply = self.tokenizer.encode(text, continues=True)

    def revisions(self):
        return self.served

    def choose(self, model, revision=None):
        for served in reversed(self.served):
            if model in (None, served.name) and revision in (None, served.number):
                return served
        raise RequestError(Fault.NOT_FOUND, f"{model!r} is not served")

    def generate(self, revision, request):
        self.streams.append(stream := ScriptedStream(self, revision, request))
        return stream

    def can_answer(self):
        return self.ready

    async def status(self):
        stage = {"kv_bytes_used": 25, "kv_bytes_total": 100, "kv_modes": {"M0/affine/4": {"bytes": 25}}}
        replica = {
            "revision": 1,
            "ready": True,
            "running": 2,
            "waiting": 3,
            "pages_held": 4,
            "stages": [stage],
        }
        totals = {"waiting": 3, "preemptions": 5, "recoveries": 6}
        return {"models": [{"name": served.name, **totals, "replicas": [replica]} for served in self.served]}

    async def plan(self, file):
        return {"name": file.name, "content": file.content.decode()}

    async def _change(self, *what):
        self.changes.append(what)
        yield Change("working")
        yield Change("finished", "done")

    def apply(self, file):
        return self._change("apply", file.name, file.content)

    def rollback(self, name, to):
        return self._change("rollback", name, to)

    def delete(self, name):
        return self._change("delete", name)


class Served(ExitStack):
    """A gateway on a thread of its own. `close` ends it at once, as a crash would."""

    def __init__(self, cluster, **settings):
        super().__init__()
        self.cluster = cluster
        self.gateway = Gateway(GatewaySettings(**{"grpc_port": 0, "http_port": 0, **settings}))
        self._loop = asyncio.new_event_loop()

    def __enter__(self):
        thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        try:
            self.start(self.gateway.__aenter__()).result()
        except BaseException:
            self.close()
            raise
        self.callback(lambda: self.start(self.gateway.__aexit__()).result())
        if self.cluster:
            self.start(self.gateway.attach(self.cluster)).result()
        self.address, self.url = self.gateway.grpc_address, f"http://{self.gateway.http_address}"
        return self

    def start(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def client(self, **options):
        return self.enter_context(Client(self.address, **{"max_retries": 0, "timeout": 60, **options}))


def write_text_model(folder, template=CHAT_TEMPLATE, *, plain=(), special=(), adds_bos=False, **generation):
    """The tiny byte-level tokenizer with more tokens, and `generation` as its generation_config.json."""
    write_tokenizer(folder, template)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    like = tokenizer["added_tokens"][0]
    for index, token in enumerate([*plain, *special], len(tokenizer["model"]["vocab"])):
        tokenizer["added_tokens"].append({**like, "id": index, "content": token, "special": token in special})
    if adds_bos:
        bos, text = {"SpecialToken": {"id": "bos", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
        tokens = {"bos": {"id": "bos", "ids": [1], "tokens": ["<|im_start|>"]}}
        processor = {
            "single": [bos, text],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": tokens,
        }
        tokenizer["post_processor"] = {"type": "TemplateProcessing", **processor}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


@pytest.fixture(scope="session")
def _smollm_gateway(smollm):
    with Served(ScriptedCluster(smollm)) as served:
        served.sdk = served.client()
        yield served


@pytest.fixture
def served(_smollm_gateway):
    """A shared gateway with SmolLM2's tokenizer. Whatever a test starts on it must end."""
    cluster = _smollm_gateway.cluster
    cluster.reset()
    yield _smollm_gateway
    wait_until(lambda: all(stream.closed for stream in cluster.streams))


@pytest.fixture
def serve(tmp_path):
    """Starts gateways of the test's own, over the tiny tokenizer unless given a cluster."""
    tiny = write_text_model(tmp_path / "tiny")
    with ExitStack() as stack:

        def start(cluster=None, **settings):
            cluster = cluster or ScriptedCluster(tiny)
            return stack.enter_context(Served(cluster, **settings))

        yield start
