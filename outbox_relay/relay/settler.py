"""Writes outcomes to the database in batches."""

import asyncio
from collections.abc import Callable

from msgspec import Struct, json

from outbox_relay.records import Delivery, Outcome
from outbox_relay.relay.database import Database
from outbox_relay.relay.waiting import until_set
from outbox_relay.settings import Settings

_LINGER = 0.02  # what a crash can repeat, beyond the requests in flight
_MOST = 1000


class _Health(Struct, gc=False):
    """Mirrors `outbox.health`."""

    subscription: int
    succeeded: bool = False
    failures: int = 0
    gone: bool = False
    troubled: bool = False  # it has failed, even if it has succeeded since


class Settler:
    def __init__(
        self, database: Database, settings: Settings, announce_change: Callable[..., None]
    ) -> None:
        """`announce_change(number, lower_floor, recovered)` hears of work that is claimable."""
        self._database, self._settings = database, settings
        self.announce_change = announce_change
        self.unsettled: list[Delivery] = []
        self._outcomes: list[Outcome] = []
        self._health: dict[int, _Health] = {}
        self._has_work = asyncio.Event()
        self._urgent = asyncio.Event()

    def add(self, delivery: Delivery, outcome: Outcome, urgent: bool) -> None:
        self.unsettled.append(delivery)
        self._outcomes.append(outcome)
        if (count := len(self._outcomes)) == 1:
            self._has_work.set()
        if urgent or count == _MOST:
            self._urgent.set()

    def note_success(self, number: int) -> None:
        health = self._health.get(number) or self._new_health(number)
        health.succeeded, health.failures = True, 0

    def note_failure(self, number: int, gone: bool) -> None:
        health = self._health.get(number) or self._new_health(number)
        health.failures += 1
        health.gone |= gone
        health.troubled = True

    def _new_health(self, number: int) -> _Health:
        self._has_work.set()
        return self._health.setdefault(number, _Health(number))

    @property
    def is_idle(self) -> bool:
        return not self._has_work.is_set()

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            if not self._urgent.is_set():
                await until_set(self._urgent, _LINGER)
            await self._settle()

    async def _settle(self) -> None:
        self._urgent.clear()
        outcomes, health, self._health = self._outcomes[:_MOST], self._health, {}
        deferred = list(health)
        try:
            changed, deferred = await self._database.call(
                "settle",
                json.encode(outcomes).decode(),
                json.encode(list(health.values())).decode(),
                self._settings.failure_threshold,
                self._settings.disable_after,
            )
        finally:
            for number in deferred:
                self._put_back(health.pop(number))
        del self._outcomes[: len(outcomes)], self.unsettled[: len(outcomes)]
        if len(self._outcomes) >= _MOST:
            self._urgent.set()
        elif not self._outcomes and not self._health:
            self._has_work.clear()

        verdicts = {(o.subscription, o.verdict) for o in outcomes if o.verdict != "delivered"}
        for number, verdict in verdicts:
            self.announce_change(number, lower_floor=verdict == "released")
        for number in changed:
            self.announce_change(number)
        for number, told in health.items():
            later = self._health.get(number)
            if told.troubled and not (later and later.troubled):
                self.announce_change(number, recovered=True)

    def _put_back(self, earlier: _Health) -> None:
        later = self._health.setdefault(earlier.subscription, earlier)
        if later is not earlier:
            later.failures += 0 if later.succeeded else earlier.failures
            later.succeeded |= earlier.succeeded
            later.gone |= earlier.gone
            later.troubled |= earlier.troubled
