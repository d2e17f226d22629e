"""Does what changes to subscriptions leave to be done: hastening, clearing up and sealing."""

import asyncio
import logging
from functools import partial

from outbox_relay.relay.database import Database
from outbox_relay.runtime.waiting import until_set
from outbox_relay.subscriptions.keyring import Keyring
from outbox_relay.subscriptions.sealing import seal_plain_slice

log = logging.getLogger(__name__)
_SECONDS = 3
_START = -(2**31) - 1  # below every subscription's number


class Housekeeper:
    def __init__(self, database: Database, keyring: Keyring) -> None:
        self._database, self._keyring = database, keyring
        self._asked = asyncio.Event()
        self._sealed_through: int | None = None  # None between passes
        self._has_warned = False

    def ask(self) -> None:
        self._asked.set()

    async def run(self) -> None:
        """A slice of each job in turn, so that a long one holds up no other."""
        while True:
            self._asked.clear()
            has_plain, has_removed, has_hastenings, *_ = await self._database.call("chores")
            more = False
            if has_hastenings:
                more |= (await self._database.call("hasten"))[0]
            if has_plain or self._sealed_through is not None:
                self._sealed_through = await self._seal_slice(self._sealed_through)
                more |= self._sealed_through is not None
            if has_removed:
                more |= (await self._database.call("clear_removed"))[0]
            if not more:
                await asyncio.sleep(0.1)
                await until_set(self._asked, _SECONDS)

    async def seal_all(self) -> None:
        through = await self._seal_slice(None)
        while through is not None:
            through = await self._seal_slice(through)

    async def _seal_slice(self, after: int | None) -> int | None:
        start = _START if after is None else after
        work = partial(seal_plain_slice, keyring=self._keyring, after=start)
        through, refused = await self._database.in_thread(work, seconds=10)
        if refused and not self._has_warned:
            self._has_warned = True
            log.error("some subscriptions break the table's rules, so secrets cannot be sealed")
        return through
