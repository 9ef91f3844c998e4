"""A cluster and its gateway on a thread of their own, leaving the main thread to the terminal and signals."""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Coroutine, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from shardline.cli.terminal import Progress
from shardline.cluster.control.session import Session, open_cluster
from shardline.cluster.gateway.settings import GatewaySettings
from shardline.cluster.tokens import Change, RequestError
from shardline.config.errors import SetupError

if TYPE_CHECKING:
    from shardline.cluster.gateway.server import Gateway
    from shardline.config.rollout import Rollout

_T = TypeVar("_T")
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Host:
    """Its methods block the main thread, where a signal interrupts them and cancels their work."""

    cluster: Session
    gateway: "Gateway"

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._resources = contextlib.AsyncExitStack()
        self._turn = asyncio.Lock()  # so that closing waits for cancelled work to unwind
        threading.Thread(target=self._loop.run_forever, name="gateway", daemon=True).start()

    def open(self, settings: GatewaySettings, ray_address: str | None, state_dir: Path | None) -> None:
        async def enter() -> None:
            self.cluster = await self._resources.enter_async_context(open_cluster(ray_address, state_dir))
            from shardline.cluster.gateway.server import Gateway  # imported while Ray starts

            self.gateway = await self._resources.enter_async_context(Gateway(settings))
            await self.gateway.attach(self.cluster)

        self._wait(enter())

    def start(self, rollouts: Sequence["Rollout"], progress: Progress) -> Change:
        """Serve these models, and return the outcome."""

        async def follow() -> Change:
            async for change in self.cluster.start(rollouts):
                if change.outcome:
                    return change
                progress(change.message)
            return Change("", "done")

        return self._wait(follow())

    def has_models(self) -> bool:
        """Whether some model has had a revision promoted, even if it cannot answer just now."""
        models = self._wait(self.cluster.status())["models"]
        return any(model["phase"] not in ("loading", "deleting") for model in models)

    def delete_on_close(self, name: str) -> None:
        async def delete() -> None:
            with contextlib.suppress(RequestError, SetupError, TimeoutError):
                async with asyncio.timeout(30):
                    async for _ in self.cluster.delete(name):
                        pass

        self._resources.push_async_callback(delete)

    def drain(self) -> None:
        self._wait(self.gateway.drain())

    def close(self) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)  # the command is ending already
        self._wait(self._resources.aclose())
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    def _wait(self, work: Coroutine[Any, Any, _T]) -> _T:
        async def in_turn() -> _T:
            async with self._turn:
                return await work

        future = asyncio.run_coroutine_threadsafe(in_turn(), self._loop)
        try:
            while not future.done():
                # A signal that lands on another thread does not wake a wait that has no timeout.
                with contextlib.suppress(TimeoutError):
                    future.exception(0.2)
            return future.result()
        except RequestError as error:
            raise SetupError(str(error)) from None
        finally:
            future.cancel()


@contextlib.contextmanager
def hosted(settings: GatewaySettings, ray_address: str | None, state_dir: Path | None) -> Iterator[Host]:
    with contextlib.closing(Host()) as host:
        host.open(settings, ray_address, state_dir)
        yield host
