"""Loads a subscription when its line first has work, and again whenever it changes."""

import logging
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

from outbox_relay.destinations import Destinations
from outbox_relay.errors import OutboxError
from outbox_relay.jsonable import from_json
from outbox_relay.relay.dispatcher import Dispatcher
from outbox_relay.relay.line import Line, Opened
from outbox_relay.relay.shared import Shared
from outbox_relay.sealing import read_subscription, subscription_defaults

log = logging.getLogger(__name__)
_RETRY_SECONDS = 10


class Opener:
    def __init__(self, shared: Shared, destinations: Destinations, dispatcher: Dispatcher) -> None:
        self._shared, self._database = shared, shared.database
        self._destinations, self._dispatcher = destinations, dispatcher
        self._loading: dict[Line, int | None] = {}  # the version that each is waiting for

    def note_version(self, line: Line, version: int | None) -> None:
        """What a line holds was claimed under its old settings, so a change gives it back."""
        if version != line.version:
            self._dispatcher.give_back(line)
            line.version, line.opened = version, None
            line.unusable_until = line.failures = 0

    def open(self, lines: Iterable[Line]) -> None:
        """In the background, since a key may have to come from KMS."""
        wanted = {
            line: line.version
            for line in lines
            if not line.opened and self._loading.get(line, 0) != line.version
        }
        if wanted:
            self._loading |= wanted
            self._shared.spawn(self._database.outlast_outages(partial(self._load, wanted)))

    async def _load(self, wanted: dict[Line, int | None]) -> None:
        numbers = [line.number for line in wanted]
        found = await self._database.fetch(
            "subscriptions", numbers, *subscription_defaults(self._shared.settings)
        )
        rows = dict(found)
        for line, version in wanted.items():
            self._shared.spawn(self._open(line, version, rows.get(line.number)))

    async def _open(self, line: Line, version: int | None, text: bytes | None) -> None:
        opened = fault = None
        row: dict[str, Any] = {}
        try:
            row = from_json(text) if text else {}
            if row and row["version"] == version:
                subscription = read_subscription(row, self._shared.keyring)
                destination = await self._destinations.open(subscription)
                label = self._shared.stats.subscriber(subscription.id)
                opened = Opened(subscription, destination, label)
        except OutboxError as error:
            fault = str(error)
        except Exception as error:  # whatever one subscription holds, it must not stop the rest
            fault = f"cannot be set up: {type(error).__name__}"
        if self._loading.get(line, 0) == version:
            del self._loading[line]
        if line.version != version:
            return

        line.opened = opened
        if opened:
            self._dispatcher.reopen(line)
        else:
            line.unusable_until = time.monotonic() + _RETRY_SECONDS if fault else 0
            self._dispatcher.give_back(line)
        if fault:
            log.error("subscription stopped: %s", fault, extra={"subscription_id": row.get("id")})
        if row.get("fault") != fault:
            await self._database.outlast_outages(
                partial(self._database.call, "set_fault", line.number, version, fault)
            )
