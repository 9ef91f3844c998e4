"""The text side of each revision, loaded ahead of its requests and dropped after them."""

import asyncio
import hashlib
import logging
import time
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from shardline.client import shardline_pb2 as pb
from shardline.cluster.gateway.text import ModelText
from shardline.cluster.tokens import Fault, RequestError, Revision
from shardline.config.errors import SetupError

if TYPE_CHECKING:
    from shardline.cluster.gateway.template import ChatTemplate

_RETRY_SECONDS = 5.0
log = logging.getLogger("shardline.gateway")


class Model:
    """Making one reads files, so it is done on a thread, as are its heavy imports."""

    def __init__(self, revision: Revision) -> None:
        from shardline.cluster.gateway.template import ChatTemplate
        from shardline.workers.tokenizer import load_tokenizer

        source = revision.source
        self.revision = revision
        self.text = text = ModelText(load_tokenizer(source), revision.vocabulary)
        weights = hashlib.blake2b(repr((source.model, source.pin)).encode(), digest_size=8).hexdigest()
        self.origin = pb.Origin(
            model=revision.name, revision=revision.number, weights=weights, vocabulary=text.digest
        )
        self._compile = cache(lambda template: ChatTemplate(template, text))
        with suppress(RequestError):  # a model without a usable template still takes plain prompts
            self.template(with_tools=False)

    def template(self, with_tools: bool) -> "ChatTemplate":
        tokenizer = self.text.tokenizer
        return self._compile((with_tools and tokenizer.tool_template) or tokenizer.chat_template)


class Models:
    def __init__(self) -> None:
        self._loads: dict[Revision, asyncio.Task[Model | str]] = {}  # a failed load gives its reason
        self._failed: dict[Revision, float] = {}  # when

    @property
    def all_failed(self) -> bool:
        return bool(self._failed) and self._failed.keys() >= self._loads.keys()

    def keep(self, revisions: list[Revision]) -> None:
        """Hold just these. Running requests keep their own model alive."""
        self._loads = {revision: self._loading(revision) for revision in revisions}
        self._failed = {revision: when for revision, when in self._failed.items() if revision in self._loads}

    async def get(self, revision: Revision) -> Model:
        load = self._loading(revision)
        model = load.result() if load.done() else await asyncio.shield(load)
        if isinstance(model, str):
            message = f"this gateway cannot load the model's tokenizer: {model}"
            raise RequestError(Fault.UNAVAILABLE, message, retry_after=_RETRY_SECONDS)
        return model

    def _loading(self, revision: Revision) -> asyncio.Task[Model | str]:
        load, now = self._loads.get(revision), time.monotonic()
        if load is None or (load.done() and self._failed.get(revision, now) < now - _RETRY_SECONDS):
            load = self._loads[revision] = asyncio.create_task(self._load(revision))
        return load

    async def _load(self, revision: Revision) -> Model | str:
        try:
            model = await asyncio.to_thread(Model, revision)
        except Exception as error:
            if revision not in self._failed:
                unexpected = not isinstance(error, SetupError)
                log.error("cannot load the tokenizer of %r: %s", revision.name, error, exc_info=unexpected)
            self._failed[revision] = time.monotonic()
            return str(error)
        self._failed.pop(revision, None)
        return model
