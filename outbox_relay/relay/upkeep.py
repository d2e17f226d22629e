"""Background chores: the heartbeat, sealing, clearing away and pruning."""

import asyncio
import os
import socket
from functools import partial
from time import monotonic
from typing import Any

from outbox_relay.relay.listener import Listener
from outbox_relay.relay.shared import Shared
from outbox_relay.relay.sweeper import Sweeper
from outbox_relay.relay.waiting import until_set
from outbox_relay.schema import Installed
from outbox_relay.sealing import seal_plain_rows
from outbox_relay.version import VERSION

_HEARTBEAT_SECONDS = 3


class Upkeep:
    def __init__(self, shared: Shared, listener: Listener, sweeper: Sweeper) -> None:
        self._shared, self._database, self._listener = shared, shared.database, listener
        process = (socket.gethostname(), os.getpid(), VERSION)
        serves = (shared.handler_names, shared.abilities)
        waits = (shared.settings.lease, shared.settings.total_timeout)
        self._identity, self._sweeper = (shared.relay_id, *process, *serves, *waits), sweeper
        self._tallied: tuple[float, ...] = (0, 0, 0.0)
        self.asked = asyncio.Event()

    async def keep_beating(self) -> None:
        while True:
            await self.beat()
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    async def beat(self) -> None:
        outcomes = self._shared.stats.outcomes
        failed = outcomes["retry"] + outcomes["dead"]
        totals = (outcomes["delivered"], failed, self._shared.stats.latency.total)
        news = [total - before for total, before in zip(totals, self._tallied, strict=True)]
        self._tallied = totals
        state = (self._listener.listening, self._sweeper.routing_floor)
        schema = await self._database.call("heartbeat", *self._identity, *state, *news, seconds=5)
        await self._database.note_schema(Installed(*schema[:2]))

    async def follow_subscriptions(self) -> None:
        while True:
            self.asked.clear()
            await self._tidy_subscriptions()
            await asyncio.sleep(0.1)
            await until_set(self.asked, _HEARTBEAT_SECONDS)

    async def _tidy_subscriptions(self) -> None:
        plain, removed = await self._database.call("chores")
        if plain:
            await self._database.in_thread(partial(seal_plain_rows, keyring=self._shared.keyring))
        while removed:
            removed, *_ = await self._database.call("clear_removed")

    async def keep_pruning(self) -> None:
        retention = self._shared.settings.retention
        while True:
            round_started = monotonic()
            for job in (["prune_erased"], ["prune", retention]):
                await self._prune(*job)
            await self._database.call("forget_old_records")
            self._shared.lines.forget_idle()
            pause = min(60, max(1, retention.total_seconds() / 4))
            await asyncio.sleep(max(pause, min(600, monotonic() - round_started)))

    async def _prune(self, *job: Any) -> None:
        after = 0
        while after is not None:
            started = monotonic()
            after, *_ = await self._database.call(*job, after, seconds=60)
            await asyncio.sleep(monotonic() - started)  # half of the time is for routing
