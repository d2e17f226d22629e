"""Hears notifications, and holds the lock that asks producers to send them."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Annotated
from uuid import UUID

import msgspec
import psycopg
from tenacity import AsyncRetrying, retry_if_exception_type, wait_random

from outbox_relay.db.connections import cut_off, describe
from outbox_relay.db.listening import PATIENCE_SECONDS, Connection, execute, listening
from outbox_relay.relay.claiming.backlog import Backlog
from outbox_relay.relay.identity import Identity
from outbox_relay.runtime.waiting import until_set
from outbox_relay.settings import Settings

log = logging.getLogger(__name__)
# Any role can notify, so nothing in an offer is passed on to Postgres unchecked.
_Moment = Annotated[float, msgspec.Meta(ge=0, le=1e11)]
_Number = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
_OFFER = msgspec.json.Decoder(tuple[UUID, _Moment, list[_Number]])


class Listener:
    """Uses two direct connections, so that the listening one is never too busy to drain."""

    def __init__(
        self, settings: Settings, identity: Identity, backlog: Backlog, sweep: Callable[[], None]
    ) -> None:
        self._id, self._backlog, self._sweep = identity.id, backlog, sweep
        self._url = settings.listen_url or settings.database_url
        self._ping = f"ping {self._id}"
        self._echoed = asyncio.Event()
        self._wants_sleep = False
        self._changed = asyncio.Event()
        self._connections: list[Connection] = []
        self._failures = 0
        self._closed = False
        self.listening = False
        self.asleep = False  # producers notify
        self.notified_at = 0.0

    def want_sleep(self, wanted: bool) -> None:
        if wanted != self._wants_sleep:
            self._wants_sleep, self.asleep = wanted, False
            self._changed.set()

    def close(self) -> None:
        self._closed = True
        self._cut_off()

    def _cut_off(self) -> None:
        for conn in self._connections:
            cut_off(conn)

    async def run(self) -> None:
        jitter = wait_random(0.1, 0.5)
        await AsyncRetrying(
            retry=retry_if_exception_type(psycopg.Error),
            wait=lambda state: jitter(state) * min(self._failures, 20),
        )(self._serve)

    async def sweep_while_deaf(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            if not self.listening:
                self._sweep()

    async def _serve(self) -> None:
        try:
            async with listening(self._url) as (ears, voice):
                self._connections = [ears, voice]
                await execute(ears, "never_time_out")
                await execute(voice, "time_out_if_silent")
                await self._listen(ears, voice)
        except psycopg.Error as error:
            if self._closed:
                raise asyncio.CancelledError from None
            if not self._failures:
                log.warning("LISTEN is not working, so polling instead: %s", describe(error))
            self._failures += 1
            raise
        finally:
            self.listening = self.asleep = False
            self._backlog.wake.set()

    async def _listen(self, ears: Connection, voice: Connection) -> None:
        if self._failures:
            log.info("LISTEN is working again")
        self.listening, self._failures = True, 0
        self._sweep()  # for whatever was said meanwhile
        self._changed.set()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._hear(ears))
                group.create_task(self._hold_lock(voice))
                group.create_task(self._keep_pinging(voice))
        except ExceptionGroup as errors:  # before Python 3.11.4, `except*` would wrap it again
            raise errors.exceptions[0] from None

    async def _hear(self, ears: Connection) -> None:
        async for notification in ears.notifies():
            message = notification.payload
            if not message:  # from a producer
                self.notified_at = monotonic()
                self._backlog.wake.set()
            elif message == self._ping:
                self._echoed.set()
            elif message == "sweep":
                self._sweep()
            else:
                with suppress(msgspec.DecodeError):
                    self._note_offer(*_OFFER.decode(message))

    def _note_offer(self, sender: UUID, since: float, numbers: list[int]) -> None:
        """Another relay has routed work for these subscriptions, and has not claimed it all."""
        if sender != self._id:
            for number in numbers:
                self._backlog.lower_cursor(number, since)
                self._backlog.mark_due(number)

    async def _hold_lock(self, voice: Connection) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            if not self._wants_sleep:
                await asyncio.sleep(0.002)  # the delivery that woke the relay goes first
                await execute(voice, "wake")
            elif not await execute(voice, "sleep"):
                # A producer is committing.
                asyncio.get_running_loop().call_later(0.05, self._changed.set)
                self.asleep = False
            elif not self._changed.is_set() and not self.asleep:
                self.asleep = True
                self._backlog.wake.set()  # to look once more

    async def _keep_pinging(self, voice: Connection) -> None:
        """A dropped connection can stay quiet for ever."""
        while True:
            await asyncio.sleep(PATIENCE_SECONDS)
            self._echoed.clear()
            await execute(voice, "echo", self._ping)
            if not await until_set(self._echoed, PATIENCE_SECONDS):
                self._cut_off()
                raise psycopg.OperationalError("the connection has gone silent")
            self._changed.set()  # in case the relay that held the lock has died
