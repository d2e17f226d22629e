"""Seals the secrets that plain SQL has written, and clears up after deleted subscriptions."""

import asyncio
from functools import partial

from outbox_relay.relay.database import Database
from outbox_relay.runtime.waiting import until_set
from outbox_relay.subscriptions.keyring import Keyring
from outbox_relay.subscriptions.sealing import seal_plain_rows

_SECONDS = 3


class Housekeeper:
    def __init__(self, database: Database, keyring: Keyring) -> None:
        self._database, self._keyring = database, keyring
        self._asked = asyncio.Event()

    def ask(self) -> None:
        self._asked.set()

    async def run(self) -> None:
        while True:
            self._asked.clear()
            has_plain, has_removed, *_ = await self._database.call("chores")
            if has_plain:
                await self._database.in_thread(partial(seal_plain_rows, keyring=self._keyring))
            while has_removed:
                has_removed, *_ = await self._database.call("clear_removed")
            await asyncio.sleep(0.1)
            await until_set(self._asked, _SECONDS)
