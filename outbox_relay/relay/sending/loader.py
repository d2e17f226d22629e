"""Takes in claimed deliveries, and loads their subscription if it is new or has changed."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from outbox_relay.destinations import Destinations
from outbox_relay.destinations.contract import Delivery
from outbox_relay.errors import OutboxError
from outbox_relay.relay.claiming.backlog import Backlog
from outbox_relay.relay.database import Database
from outbox_relay.relay.sending.dispatcher import Dispatcher
from outbox_relay.relay.sending.endpoint import Endpoint
from outbox_relay.relay.sending.queues import Queues
from outbox_relay.relay.sending.subscription_queue import SubscriptionQueue
from outbox_relay.relay.tasks import Tasks
from outbox_relay.settings import Settings
from outbox_relay.subscriptions.keyring import Keyring
from outbox_relay.subscriptions.loading import read_subscription, subscription_defaults
from outbox_relay.values.jsonable import from_json

log = logging.getLogger(__name__)
_RETRY_SECONDS = 10
Versions = dict[SubscriptionQueue, int | None]


class SubscriptionLoader:
    def __init__(
        self,
        settings: Settings,
        database: Database,
        keyring: Keyring,
        destinations: Destinations,
        queues: Queues,
        dispatcher: Dispatcher,
        backlog: Backlog,
        tasks: Tasks,
    ) -> None:
        self._defaults, self._database = subscription_defaults(settings), database
        self._keyring, self._destinations = keyring, destinations
        self._queues, self._dispatcher = queues, dispatcher
        self._backlog, self._tasks = backlog, tasks
        self._loading: Versions = {}

    def note_version(self, number: int, version: int | None) -> None:
        """What a queue holds was claimed under its old settings, so a change gives it back."""
        queue = self._queues.get(number)
        if version != queue.version:
            self._dispatcher.give_back(queue)
            queue.expect_version(version)
            self._backlog.suspend(number, 0)

    def accept(self, claimed: Mapping[int, list[Delivery]]) -> None:
        """Queues them for the dispatcher. Loading goes on behind, since it may have to ask KMS."""
        wanted: Versions = {}
        for number, deliveries in claimed.items():
            queue = self._queues.get(number)
            self._queues.add(queue, deliveries)
            self._dispatcher.review(queue)
            if not queue.endpoint and (queue, queue.version) not in self._loading.items():
                wanted[queue] = queue.version
        if wanted:
            self._loading |= wanted
            self._tasks.keep_trying(partial(self._load, wanted))
        self._dispatcher.start_requests()

    async def _load(self, wanted: Versions) -> None:
        numbers = [queue.number for queue in wanted]
        rows = dict(await self._database.fetch("subscriptions", numbers, *self._defaults))
        for queue, version in wanted.items():
            self._tasks.start(self._open(queue, version, rows.get(queue.number)))

    async def _open(
        self, queue: SubscriptionQueue, version: int | None, text: bytes | None
    ) -> None:
        endpoint = fault = None
        row: dict[str, Any] = {}
        try:
            row = from_json(text) if text else {}
            if row and row["version"] == version:
                subscription = read_subscription(row, self._keyring)
                endpoint = Endpoint(subscription, await self._destinations.open(subscription))
        except OutboxError as error:
            fault = str(error)
        except Exception as error:  # whatever one subscription holds, it must not stop the rest
            fault = f"cannot be set up: {type(error).__name__}"
        if (queue, version) in self._loading.items():
            del self._loading[queue]
        if queue.version != version:
            return

        if endpoint:
            queue.open(endpoint)
            self._dispatcher.resume(queue)
        else:
            self._backlog.suspend(queue.number, _RETRY_SECONDS if fault else 0)
            self._dispatcher.give_back(queue)
        if fault:
            log.error("subscription stopped: %s", fault, extra={"subscription_id": row.get("id")})
        if row.get("fault") != fault:
            record = partial(self._database.call, "set_fault", queue.number, version, fault)
            self._tasks.keep_trying(record)
