"""Does what others' transactions leave to be done, since they must not hold the queue's locks."""

import asyncio
import logging
from functools import partial

from outbox_relay.relay.database import Database
from outbox_relay.runtime.waiting import until_set
from outbox_relay.subscriptions.keyring import Keyring
from outbox_relay.subscriptions.sealing import seal_plain_slice

log = logging.getLogger(__name__)
_SECONDS = 3
_CHORES = ("hasten", "follow_events", "run_errand", "clear_removed")  # as in the query `chores`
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
            has_plain, *flags = await self._database.call("chores")
            more = False
            for chore, is_needed in zip(_CHORES, flags, strict=False):
                if is_needed:
                    more |= (await self._database.call(chore))[0]
            if has_plain or self._sealed_through is not None:
                self._sealed_through = await self._seal_slice(self._sealed_through)
                more |= self._sealed_through is not None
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
