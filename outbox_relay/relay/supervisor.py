"""Runs a relay in a task of its own, and starts it again when it fails."""

import asyncio
import logging
from collections.abc import Mapping
from time import monotonic

from outbox_relay.handlers.definition import Handler
from outbox_relay.relay.engine import Engine
from outbox_relay.runtime.waiting import until_set
from outbox_relay.settings import Settings
from outbox_relay.telemetry.endpoint import serve_telemetry
from outbox_relay.telemetry.stats import Report, Stats

log = logging.getLogger(__name__)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30


class Supervisor:
    def __init__(
        self, settings: Settings, handlers: Mapping[str, Handler], drain: bool, restart: bool
    ) -> None:
        self._settings, self._handlers = settings, handlers
        self._drain, self._restart = drain, restart
        self._stats, self._stopping = Stats(), asyncio.Event()
        self._engine: Engine | None = None
        self._started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._run())

    async def wait_until_started(self) -> None:
        await asyncio.wait([self._started, self._task], return_when=asyncio.FIRST_COMPLETED)
        if not self._started.done():
            self._task.result()

    async def wait(self) -> None:
        """Until it has ended. Cancelling this does not cancel the requests in flight."""
        await asyncio.wait([self._task])

    def stop(self) -> None:
        self._stopping.set()

    async def finish(self) -> None:
        self.stop()
        await self._task

    def report(self) -> Report:
        if self._engine:
            return self._engine.report()
        return Report(self._stats, ready=False, listening=False, stuck=False)

    async def _run(self) -> None:
        async with serve_telemetry(self._settings, lambda: [self.report()]):
            pause = _FIRST_PAUSE
            while not (self._stopping.is_set() and self._started.done()):
                began = monotonic()
                try:
                    await self._run_once()
                except Exception:
                    if not self._started.done():
                        raise
                    if not self._restart:
                        log.critical("the relay has failed, and delivers no more")
                        raise
                    if monotonic() - began > _LONGEST_PAUSE:
                        pause = _FIRST_PAUSE
                    log.exception("the relay has failed, and starts again in %g s", pause)
                    await until_set(self._stopping, pause)
                    pause = min(2 * pause, _LONGEST_PAUSE)

    async def _run_once(self) -> None:
        self._engine = Engine(self._settings, self._handlers, self._stats, self._stopping)
        try:
            async with self._engine.connected():
                if not self._started.done():
                    self._started.set_result(None)
                await self._engine.serve(self._drain)
        finally:
            self._engine = None
