"""Writes outcomes to the database in batches."""

import asyncio

from msgspec import json

from outbox_relay.records import Delivery, Outcome
from outbox_relay.relay.ledger import Attempt, Health, Ledger
from outbox_relay.relay.shared import Shared
from outbox_relay.relay.waiting import until_set

_LINGER = 0.02  # what a crash can repeat, beyond the requests in flight
_MOST = 1000  # in one call


class Settler:
    def __init__(self, shared: Shared) -> None:
        self._database, self._settings, self._lines = shared.database, shared.settings, shared.lines
        self._attempts: list[Attempt] = []
        self._ledger = Ledger(shared.stats)
        self._has_work = asyncio.Event()
        self._urgent = asyncio.Event()

    def add_attempt(self, attempt: Attempt, urgent: bool) -> None:
        if not self._attempts:
            self._has_work.set()
        self._attempts.append(attempt)
        if urgent:
            self._urgent.set()

    def add_unsent(self, delivery: Delivery, outcome: Outcome) -> None:
        self._ledger.enter(delivery, outcome)
        self._has_work.set()
        self._urgent.set()

    @property
    def unsettled(self) -> list[Delivery]:
        return self._up_to_date().deliveries

    @property
    def is_behind(self) -> bool:
        return len(self.unsettled) > 5 * _MOST

    @property
    def is_idle(self) -> bool:
        return not self._has_work.is_set()

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            if not self._urgent.is_set():
                await until_set(self._urgent, _LINGER)
            await self._settle()

    def _up_to_date(self) -> Ledger:
        """Attempts are entered many at a time, which takes half as long as between requests."""
        for attempt in self._attempts:
            self._ledger.enter_attempt(attempt)
        self._attempts.clear()
        return self._ledger

    async def _settle(self) -> None:
        self._urgent.clear()
        ledger = self._up_to_date()
        outcomes, health, ledger.health = ledger.outcomes[:_MOST], ledger.health, {}
        try:
            changed, deferred, *_ = await self._database.call(
                "settle",
                json.encode(outcomes).decode(),
                json.encode(list(health.values())).decode(),
                self._settings.failure_threshold,
                self._settings.disable_after,
            )
        except BaseException:
            for report in health.values():
                ledger.put_back(report)
            raise
        for key in [key for key in health if key[0] in deferred]:
            health[key].lease = None  # it stood, and is settled by now
            ledger.put_back(health.pop(key))
        del ledger.outcomes[: len(outcomes)], ledger.deliveries[: len(outcomes)]
        if len(self.unsettled) >= _MOST:
            self._urgent.set()
        elif not ledger.outcomes and not ledger.health:
            self._has_work.clear()
        self._announce(outcomes, changed, health)

    def _announce(
        self, outcomes: list[Outcome], changed: list[int], health: dict[tuple[int, int], Health]
    ) -> None:
        """Tells the lines of the work that has become claimable."""
        verdicts = {(o.subscription, o.verdict) for o in outcomes if o.verdict != "delivered"}
        for number, verdict in verdicts:
            self._lines.note_change(number, lower_floor=verdict == "released")
        for number in changed:
            self._lines.note_change(number)
        for key, told in health.items():
            later = self._ledger.health.get(key)
            if told.troubled and not (later and later.troubled):
                self._lines.note_change(told.subscription, recovered=True)
