"""Wires the relay's parts together, starts them, and stops them in order."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from time import monotonic
from typing import Any

import psycopg

from outbox_relay.db.executor import Executor
from outbox_relay.db.pool import OUTAGE
from outbox_relay.db.queries import load_queries
from outbox_relay.destinations import Destinations
from outbox_relay.destinations.contract import Resources
from outbox_relay.handlers.declaring import declare
from outbox_relay.handlers.definition import Handler
from outbox_relay.relay.claiming.backlog import Backlog
from outbox_relay.relay.claiming.claimer import Claimer
from outbox_relay.relay.claiming.demand import Demand
from outbox_relay.relay.claiming.listener import Listener
from outbox_relay.relay.claiming.poll_loop import PollLoop
from outbox_relay.relay.claiming.sweeper import Sweeper
from outbox_relay.relay.database import Database
from outbox_relay.relay.identity import Identity
from outbox_relay.relay.leases import LeaseKeeper
from outbox_relay.relay.maintenance.auditor import Auditor
from outbox_relay.relay.maintenance.heartbeat import Heartbeat
from outbox_relay.relay.maintenance.housekeeper import Housekeeper
from outbox_relay.relay.maintenance.pruner import Pruner
from outbox_relay.relay.open_files import fit_to_open_files
from outbox_relay.relay.sending.dispatcher import Dispatcher
from outbox_relay.relay.sending.loader import SubscriptionLoader
from outbox_relay.relay.sending.quarantine import Quarantine
from outbox_relay.relay.sending.queues import Queues
from outbox_relay.relay.sending.sender import Sender
from outbox_relay.relay.settling.outcome_buffer import OutcomeBuffer
from outbox_relay.relay.settling.settler import Settler
from outbox_relay.relay.tasks import Tasks
from outbox_relay.runtime.waiting import until_true
from outbox_relay.settings import Settings
from outbox_relay.subscriptions.keyring import Keyring
from outbox_relay.subscriptions.sealing import register_keys
from outbox_relay.telemetry.stats import Report, Stats

log = logging.getLogger(__name__)
_SETTLE_SECONDS = 3  # at shutdown
_STUCK_SECONDS = 30  # well over the deadline of a database call


class Engine:
    """One run of a relay. It ends when `stopping` is set, or when one of its parts fails."""

    def __init__(
        self,
        settings: Settings,
        handlers: Mapping[str, Handler],
        stats: Stats,
        stopping: asyncio.Event,
    ) -> None:
        settings, sockets = fit_to_open_files(settings)
        self._settings, self._stats, self._stopping = settings, stats, stopping
        self._handlers, self._started = handlers, False
        self._keyring = keyring = Keyring(settings.encryption_keys())
        self._database = database = Database(settings.database_url)
        self._tasks = tasks = Tasks(database)
        self._destinations = Destinations(Resources(settings, database.pools, handlers, sockets))
        self._identity = me = Identity(list(handlers), self._destinations.abilities)

        # Where work is: still in Postgres, claimed, and finished but not yet written.
        self._outcomes = outcomes = OutcomeBuffer()
        self._queues = queues = Queues(settings, outcomes)
        self._backlog = backlog = Backlog(queues.is_low)

        sender = Sender(queues, outcomes, Quarantine(database))
        self._dispatcher = dispatcher = Dispatcher(settings, queues, backlog, sender, tasks)
        loader = SubscriptionLoader(
            settings, database, keyring, self._destinations, queues, dispatcher, backlog, tasks
        )
        self._leases = LeaseKeeper(settings, database, me, queues, dispatcher, outcomes)

        self._sweeper = Sweeper(settings, database, me, backlog, queues, loader)
        self._listener = Listener(settings, me, backlog, self._look_around)
        demand = Demand(settings, backlog, queues, outcomes)
        claimer = Claimer(
            settings, database, me, backlog, demand, self._leases, loader, dispatcher, stats
        )
        self._poll_loop = PollLoop(
            settings, claimer, self._sweeper, self._listener, backlog, queues
        )

        self._settler = Settler(settings, database, outcomes, queues, backlog, claimer, stats)

        self._heartbeat = Heartbeat(
            settings, database, me, stats, self._listener, self._sweeper, queues
        )
        self._housekeeper = Housekeeper(database, keyring)
        self._auditor = Auditor(settings, database)

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Fails at once, and clearly, if the database or the keys are not right."""
        await self._database.check_schema()
        async with self._database.pools, aclosing(self._destinations):
            await self._destinations.check()
            await self._database.in_thread(self._prepare_database)
            yield

    def _prepare_database(self, conn: psycopg.Connection[Any]) -> None:
        conn.execute(load_queries("relay")["require_full_view"])
        register_keys(Executor(conn), self._keyring)
        declare(Executor(conn), self._handlers.values())

    async def serve(self, drain: bool) -> None:
        """With `drain`, it stops by itself once nothing is due."""
        async with self._tasks.group:
            polling = self._tasks.keep_trying(self._poll)
            for loop in (
                self._settler.run,
                self._sweeper.run,
                self._leases.keep_renewing,
                self._leases.keep_watch,
                self._dispatcher.keep_releasing_slow_queues,
                self._listener.run,
                self._listener.sweep_while_deaf,
                self._heartbeat.run,
                self._housekeeper.run,
                self._auditor.run,
                Pruner(self._settings, self._database).run,
                *([self._stop_when_drained] if drain else []),
            ):
                self._tasks.keep_trying(loop)
            self._started = True
            log.info("relay started", extra={"relay_id": self._identity.id})
            try:
                await self._stopping.wait()
                await self._wind_down(polling)
            finally:
                self._halt()
        log.info("relay stopped", extra={"relay_id": self._identity.id})

    def report(self) -> Report:
        silence = monotonic() - self._poll_loop.turned_at
        is_running = not self._stopping.is_set()
        return Report(
            self._stats,
            ready=is_running and self._started and self._database.reachable,
            listening=self._listener.listening,
            stuck=is_running and silence > _STUCK_SECONDS + self._settings.tick.total_seconds(),
        )

    async def _poll(self) -> None:
        await self._heartbeat.is_recorded.wait()  # or `sanitize` could miss a relay that is sending
        await self._poll_loop.run()

    def _look_around(self) -> None:
        self._sweeper.ask()
        self._housekeeper.ask()

    async def _stop_when_drained(self) -> None:
        while not self._stopping.is_set():
            await asyncio.sleep(0.02)
            if not self._queues.count and self._settler.is_idle:
                served = self._identity.abilities, self._backlog.suspended()
                is_drained, *_ = await self._database.call("is_drained", *served)
                if is_drained and not await self._auditor.audit():
                    await self._housekeeper.seal_all()
                    self._stopping.set()

    async def _wind_down(self, polling: asyncio.Task[None]) -> None:
        """Requests in flight finish and are settled. Unsent claims are released."""
        self._poll_loop.stop()
        self._dispatcher.close()
        longest = min(60, self._queues.longest_timeout())
        grace = max(self._settings.total_timeout.total_seconds(), longest)
        finished = await until_true(lambda: self._dispatcher.is_idle, grace + 1)
        loop = asyncio.get_running_loop()
        cutter = loop.call_later(_SETTLE_SECONDS + 1, self._database.pools.cut_off)
        if await until_true(lambda: polling.done() and not self._outcomes.count, _SETTLE_SECONDS):
            await until_true(lambda: self._settler.is_idle, 0.2)
            with suppress(*OUTAGE):
                await self._heartbeat.sign_off(finished)
        cutter.cancel()

    def _halt(self) -> None:
        self._poll_loop.stop()
        self._dispatcher.close()
        self._database.pools.cut_off()
        self._listener.close()
        if self._tasks.cancel():  # libraries and handlers can swallow a cancellation
            asyncio.get_running_loop().call_later(0.2, self._halt)
