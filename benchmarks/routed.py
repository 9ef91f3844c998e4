"""A real model behind a real router, without Ray or a gateway, for benchmarks of scheduling."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pydoc_data.topics import topics

from shardline.cluster.links.pipeline import StageAddress
from shardline.cluster.links.sockets import new_key
from shardline.cluster.links.stage_server import StageServer
from shardline.cluster.routing.client import RouterClient
from shardline.cluster.routing.router import Router
from shardline.cluster.tokens import Revision
from shardline.config.engine import ModelSource, SchedulingPolicy
from shardline.workers.checkpoints import open_checkpoint
from shardline.workers.stage import Stage, StageSpec
from shardline.workers.tokenizer import load_tokenizer

HOST = "127.0.0.1"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prose(source: ModelSource) -> tuple[int, ...]:
    """The tokens of the Python language reference."""
    return tuple(load_tokenizer(source).encode("\n".join(topics.values())))


@asynccontextmanager
async def routed(spec: StageSpec, policy: SchedulingPolicy) -> AsyncIterator[tuple[Router, RouterClient]]:
    key, vocabulary = new_key(), open_checkpoint(spec.source).architecture.vocabulary
    revision = Revision("bench", 1, spec.source, vocabulary, spec.max_context, spec.kv.tier)
    with (
        closing(Stage.load(spec)) as stage,
        closing(StageServer(stage, HOST, key)) as server,
        closing(RouterClient()) as client,
        closing(Router(HOST, key)) as router,
    ):
        stages = [StageAddress(server.address, stage.info)]
        router.add_replica("0", revision, stages, key, window=spec.kv.window, policy=policy).result()
        router.refuse(1, "the stage failed")  # from now on, for nothing will replace it
        client.connect(router.address, key)
        yield router, client
