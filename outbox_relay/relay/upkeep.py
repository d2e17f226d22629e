"""Background chores: the heartbeat, sealing, clearing away and pruning."""

import asyncio
import os
import socket
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from uuid import UUID

from outbox_relay.keyring import Keyring
from outbox_relay.relay.database import Database
from outbox_relay.relay.lines import Lines
from outbox_relay.relay.waiting import until_set
from outbox_relay.schema import require_version
from outbox_relay.sealing import seal_plain_rows
from outbox_relay.settings import Settings
from outbox_relay.telemetry.stats import Stats
from outbox_relay.version import VERSION

_HEARTBEAT_SECONDS = 3


class Upkeep:
    def __init__(
        self,
        relay_id: UUID,
        settings: Settings,
        handlers: Sequence[str],
        database: Database,
        lines: Lines,
        stats: Stats,
        is_listening: Callable[[], bool],
    ) -> None:
        self._settings, self._database, self._lines = settings, database, lines
        self._stats, self._is_listening = stats, is_listening
        self._identity = (relay_id, socket.gethostname(), os.getpid(), VERSION, list(handlers))
        self._keyring = Keyring(settings.encryption_keys())
        self._tallied: tuple[float, ...] = (0, 0, 0.0)
        self.asked = asyncio.Event()

    async def keep_beating(self) -> None:
        while True:
            await self.beat()
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    async def beat(self) -> None:
        outcomes = self._stats.outcomes
        failed = outcomes["retry"] + outcomes["dead"]
        totals = (outcomes["delivered"], failed, self._stats.latency.total)
        news = [total - before for total, before in zip(totals, self._tallied, strict=True)]
        self._tallied = totals
        (version,) = await self._database.call(
            "heartbeat", *self._identity, self._is_listening(), *news, seconds=5
        )
        require_version(version)

    async def follow_subscriptions(self) -> None:
        while True:
            self.asked.clear()
            await self.tidy_subscriptions()
            await asyncio.sleep(0.1)
            await until_set(self.asked, _HEARTBEAT_SECONDS)

    async def tidy_subscriptions(self) -> None:
        plain, removed = await self._database.call("chores")
        if plain:
            await self._database.in_thread(partial(seal_plain_rows, keyring=self._keyring))
        while removed:
            (removed,) = await self._database.call("clear_removed")

    async def keep_pruning(self) -> None:
        retention = self._settings.retention
        while True:
            round_started, after = monotonic(), 0
            while after is not None:
                started = monotonic()
                after, _ = await self._database.call("prune", retention, after, seconds=60)
                await asyncio.sleep(monotonic() - started)  # half of the time is for routing
            await self._database.call("forget_old_records")
            self._lines.forget_idle()
            pause = min(60, max(1, retention.total_seconds() / 4))
            await asyncio.sleep(max(pause, min(600, monotonic() - round_started)))
