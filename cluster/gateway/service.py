"""What a gateway does, whichever API asks: admission, revisions, sessions, and a log line per request."""

import asyncio
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

from shardline.client import shardline_pb2 as pb
from shardline.cluster.gateway.access import Keys
from shardline.cluster.gateway.fields import FieldError, Fields, quote, token_ids
from shardline.cluster.gateway.job import Request, encode_prompts, prepare
from shardline.cluster.gateway.load import Load
from shardline.cluster.gateway.models import Model, Models
from shardline.cluster.gateway.run import Run
from shardline.cluster.gateway.sessions import Session, Sessions
from shardline.cluster.gateway.settings import GatewaySettings
from shardline.cluster.gateway.tally import Tally
from shardline.cluster.tokens import Cluster, Fault, RequestError, Revision
from shardline.config.errors import SetupError

_CHOICES_OF_REVISION = 3  # a rollout can retire one while a request is being prepared for it
log = logging.getLogger("shardline.gateway")


def new_request_id() -> str:
    return secrets.token_hex(16)


def as_request_error(error: Exception, request_id: str = "") -> RequestError:
    """What a caller is told. A fault of ours is logged, and its text kept from the caller."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, SetupError):
        return RequestError(Fault.INVALID_ARGUMENT, str(error))
    request_id = request_id or new_request_id()
    log.error("request %s met an internal error", request_id, exc_info=error)
    return RequestError(Fault.INTERNAL, f"internal error; the server's log has it under {request_id}")


class Service:
    def __init__(self, settings: GatewaySettings) -> None:
        self.keys = Keys(settings)
        self.sessions = Sessions(settings.max_sessions, settings.session_idle_seconds)
        self.models = Models()
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)  # "" for requests that reached no model
        self.load = Load()
        self._cluster: Cluster | None = None
        # Threads mostly wait in libraries that have let go of the GIL. There are enough that a few slow
        # templates or schemas leave room for other requests.
        self._threads = ThreadPoolExecutor(16, "shardline-prepare")

    def attach(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    @property
    def cluster(self) -> Cluster:
        if self._cluster is None:
            raise RequestError(Fault.UNAVAILABLE, "the server is starting", retry_after=1.0)
        return self._cluster

    @property
    def healthy(self) -> bool:
        cluster = self._cluster
        return (
            cluster is not None
            and not self.load.draining
            and cluster.can_answer()
            and not self.models.all_failed
        )

    def newest_revisions(self) -> list[Revision]:
        by_age = sorted(self.cluster.revisions(), key=lambda revision: (revision.name, revision.number))
        return list({revision.name: revision for revision in by_age}.values())

    @asynccontextmanager
    async def run(self, request: Request, request_id: str) -> AsyncIterator[Run]:
        """Check and start a request. Leaving cancels what is left of it. Every failure is a RequestError."""
        arrived, name, outcome = time.monotonic(), "", "cancelled"
        run: Run | None = None
        try:
            with self.load.admitted(1):
                session = self.sessions.begin(request.tenant, request.turn) if request.turn else None
                for _ in range(_CHOICES_OF_REVISION):
                    model = await self._model(request, session)
                    name = model.revision.name
                    after = self._session_tokens(session, model)
                    job = await self._off_loop(prepare, request, request_id, model, after)
                    if model.revision in self.cluster.revisions():
                        break
            with self.load.admitted(len(job.choices), draining_too=True):
                run = Run(job, self.tallies[name], self.load, arrived, request.resume)
                self.tallies[name].resumed += request.resume is not None
                if request.turn and session:
                    self._commit_when_finished(run, request.tenant, request.turn, session)
                run.start(self.cluster, request.deadline)
                yield run
        except Exception as error:
            failure = as_request_error(error, request_id)
            outcome = failure.fault.value
            raise failure from None
        finally:
            if run:
                run.close()
            if run and run.finished:
                outcome = "ok"
            else:
                self.tallies[name].failed[outcome] += 1
            _log(request_id, outcome, run, time.monotonic() - arrived)

    async def tokenize(self, request: Request) -> tuple[int, ...]:
        with self.load.admitted(1):
            model = await self._model(request, None)
            return (await self._off_loop(encode_prompts, request, model))[0]

    async def detokenize(self, fields: Fields) -> str:
        with self.load.admitted(1):
            text = (await self._model(Request(fields, b""), None)).text
            given = fields.get("token_ids", list, [])
            return await self._off_loop(
                lambda: text.tokenizer.decode(token_ids(given, "token_ids", text.vocabulary))
            )

    def _off_loop(self, function: Any, *arguments: Any) -> asyncio.Future[Any]:
        return asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    async def _model(self, request: Request, session: Session | None) -> Model:
        """A resumed stream never changes revision. A session does once its own is gone."""
        name = request.fields.get("model", str) or None
        if request.resume:
            origin = request.resume.start.origin
            if (model := await self._still_served(origin)) is None:
                problem = f"revision {origin.revision} of {quote(origin.model)} is no longer served"
                raise FieldError("resume", problem, Fault.FAILED_PRECONDITION)
            return model
        if session and (origin := session.state.origin).model:
            if name not in (None, origin.model):
                problem = f"the session belongs to {quote(origin.model)}; reset it to use another model"
                raise FieldError("model", problem, Fault.FAILED_PRECONDITION)
            if model := await self._still_served(origin):
                return model
            name = origin.model
        try:
            revision = self.cluster.choose(name)
        except RequestError as error:
            if error.fault in (Fault.NOT_FOUND, Fault.INVALID_ARGUMENT):
                raise FieldError("model", str(error).removeprefix("model: "), error.fault) from None
            raise
        return await self.models.get(revision)

    async def _still_served(self, origin: pb.Origin) -> Model | None:
        try:
            revision = self.cluster.choose(origin.model, origin.revision)
        except RequestError as error:
            if error.fault in (Fault.NOT_FOUND, Fault.FAILED_PRECONDITION):
                return None
            raise
        model = await self.models.get(revision)
        return model if model.origin == origin else None

    @staticmethod
    def _session_tokens(session: Session | None, model: Model) -> tuple[int, ...]:
        if not (session and session.state.token_ids):
            return ()
        if session.state.origin.vocabulary != model.origin.vocabulary:
            problem = f"its revision is gone, and revision {model.revision.number} has other tokens; reset it"
            raise FieldError("session", problem, Fault.FAILED_PRECONDITION)
        return tuple(session.state.token_ids)

    def _commit_when_finished(self, run: Run, tenant: bytes, turn: pb.Turn, began: Session) -> None:
        job = run.job

        def commit() -> None:
            state = pb.SessionState(
                origin=job.model.origin, token_ids=[*job.prompts[0], *job.choices[0].tokens]
            )
            self.sessions.commit(tenant, turn, began, state)

        run.on_finish = commit


def _log(request_id: str, outcome: str, run: Run | None, seconds: float) -> None:
    """Counts only: an error's message can quote the prompt."""
    if run is None:
        log.info("request %s %s seconds=%.3f", request_id, outcome, seconds)
    elif log.isEnabledFor(logging.INFO):
        revision, usage = run.job.model.revision, run.usage
        log.info(
            "request %s %s model=%r revision=%d prompt=%d cached=%d generated=%d seconds=%.3f",
            *(request_id, outcome, revision.name, revision.number),
            *(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens, seconds),
        )
