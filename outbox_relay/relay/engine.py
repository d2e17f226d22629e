"""Wires the relay's parts together, starts them, and stops them in order."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from time import monotonic
from typing import Any

import psycopg

from outbox_relay.destinations import Destinations
from outbox_relay.destinations.handler import Handler
from outbox_relay.keyring import Keyring
from outbox_relay.queries import load_queries
from outbox_relay.relay.auditor import Auditor
from outbox_relay.relay.claimer import Claimer
from outbox_relay.relay.database import Database
from outbox_relay.relay.dispatcher import Dispatcher
from outbox_relay.relay.leases import LeaseKeeper
from outbox_relay.relay.listener import Listener
from outbox_relay.relay.opener import Opener
from outbox_relay.relay.pacer import Pacer
from outbox_relay.relay.pool import OUTAGE
from outbox_relay.relay.settler import Settler
from outbox_relay.relay.shared import Shared
from outbox_relay.relay.sweeper import Sweeper
from outbox_relay.relay.upkeep import Upkeep
from outbox_relay.relay.waiting import until_true
from outbox_relay.sealing import register_keys, seal_plain_rows
from outbox_relay.settings import Settings
from outbox_relay.telemetry.stats import Report, Stats

log = logging.getLogger(__name__)
_SETTLE_SECONDS = 3  # at shutdown
_STUCK_SECONDS = 30  # well over the deadline of a database call


class Engine:
    """One run of a relay."""

    def __init__(
        self,
        settings: Settings,
        handlers: Mapping[str, Handler],
        stats: Stats,
        stopping: asyncio.Event,
    ) -> None:
        self._group = asyncio.TaskGroup()
        self._tasks: set[asyncio.Task[None]] = set()
        self._started = False
        self.stopping = stopping

        self._settings, self._database = settings, Database(settings.database_url)
        keyring = Keyring(settings.encryption_keys())
        shared = Shared(settings, list(handlers), keyring, self._database, self._spawn, stats)
        self._shared = shared
        self._destinations = Destinations(settings, handlers, self._database.for_handlers.borrow)
        self._settler = settler = Settler(shared)
        self._dispatcher = dispatcher = Dispatcher(shared, settler)
        opener = Opener(shared, self._destinations, dispatcher)
        self._sweeper = Sweeper(shared, opener, dispatcher)
        self._leases = LeaseKeeper(shared, dispatcher, settler)
        claimer = Claimer(shared, self._sweeper, opener, dispatcher, settler, self._leases)
        self._listener = Listener(shared, self._look_around)
        self._pacer = Pacer(shared, claimer, self._listener, dispatcher)
        self._upkeep = Upkeep(shared, self._listener, self._sweeper)
        self._auditor = Auditor(self._database, settings.tick.total_seconds())

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Fails at once, and clearly, if the database or the keys are not right."""
        await self._database.check_schema()
        await self._database.in_thread(self._check_database)
        async with AsyncExitStack() as stack:
            for pool in self._database.pools:
                await stack.enter_async_context(pool)
            stack.push_async_callback(self._destinations.aclose)
            yield

    def _check_database(self, conn: psycopg.Connection[Any]) -> None:
        conn.execute(load_queries("relay")["require_full_view"])
        register_keys(conn, self._shared.keyring)
        seal_plain_rows(conn, self._shared.keyring)

    async def serve(self, drain: bool) -> None:
        """Runs until `stopping` is set. If any part dies, they all stop, and this raises."""
        async with self._group:
            claiming = self._spawn(self._keep_running(self._pacer.run))
            for loop in (
                self._settler.run,
                self._sweeper.run,
                self._auditor.run,
                self._leases.keep_renewing,
                self._leases.keep_watch,
                self._upkeep.keep_beating,
                self._upkeep.follow_subscriptions,
                self._upkeep.keep_pruning,
                self._listener.run,
                self._listener.sweep_while_deaf,
                *([self._wait_until_drained] if drain else []),
            ):
                self._spawn(self._keep_running(loop))
            self._started = True
            log.info("relay started", extra={"relay_id": self._shared.relay_id})
            try:
                await self.stopping.wait()
                await self._wind_down(claiming)
            finally:
                self._halt()
        log.info("relay stopped", extra={"relay_id": self._shared.relay_id})

    def report(self) -> Report:
        silence = monotonic() - self._pacer.turned_at
        return Report(
            self._shared.stats,
            ready=self._started and self._database.reachable and not self.stopping.is_set(),
            listening=self._listener.listening,
            stuck=silence > _STUCK_SECONDS + self._settings.tick.total_seconds()
            and not self.stopping.is_set(),
        )

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._group.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _keep_running(self, loop: Callable[[], Coroutine[Any, Any, None]]) -> None:
        try:
            await self._database.outlast_outages(loop)
        except asyncio.CancelledError:
            if not (task := asyncio.current_task()) or not task.cancelling():
                # Nobody asked for this, and a task group would let it pass in silence.
                raise RuntimeError(f"{loop.__qualname__} was cancelled") from None
            raise

    def _look_around(self) -> None:
        self._sweeper.asked.set()
        self._upkeep.asked.set()

    async def _wait_until_drained(self) -> None:
        while not self.stopping.is_set():
            await asyncio.sleep(0.02)
            if not self._dispatcher.held and self._settler.is_idle:
                served = self._shared.abilities, self._shared.lines.unusable()
                is_drained = (await self._database.call("is_drained", *served))[0]
                if is_drained and not await self._auditor.audit():
                    self.stopping.set()

    async def _wind_down(self, claiming: asyncio.Task[None]) -> None:
        """Requests in flight finish and are settled. Unsent claims are released."""
        dispatcher, settler = self._dispatcher, self._settler
        dispatcher.close()
        self._shared.lines.wake.set()
        timeouts = [line.opened.subscription.timeout for line in dispatcher.holding if line.opened]
        grace = max(self._settings.total_timeout.total_seconds(), min(60, max(timeouts, default=0)))
        finished = await until_true(lambda: not dispatcher.senders, grace + 1)
        cutter = asyncio.get_running_loop().call_later(_SETTLE_SECONDS + 1, self._database.cut_off)
        if await until_true(lambda: claiming.done() and not settler.unsettled, _SETTLE_SECONDS):
            await until_true(lambda: settler.is_idle, 0.2)
            with suppress(*OUTAGE):
                await self._upkeep.beat()
                await self._database.call("sign_off", self._shared.relay_id, finished, seconds=1)
        cutter.cancel()

    def _halt(self) -> None:
        self._dispatcher.closed = True
        self._database.cut_off()
        self._listener.close()
        for task in self._tasks:
            task.cancel()
        if self._tasks:  # libraries and handlers can swallow a cancellation
            asyncio.get_running_loop().call_later(0.2, self._halt)
