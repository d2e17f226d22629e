"""Loads a subscription when it first has work here, and again whenever it changes."""

import logging
from collections.abc import Iterable
from functools import partial
from typing import Any

from outbox_relay.db.rows import WorkLeft
from outbox_relay.destinations import Destinations
from outbox_relay.errors import OutboxError
from outbox_relay.relay.claiming.backlog import Backlog
from outbox_relay.relay.database import Database
from outbox_relay.relay.sending.dispatcher import Dispatcher
from outbox_relay.relay.sending.loaded_subscription import LoadedSubscription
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

    def note(self, news: WorkLeft) -> None:
        """What waits in a queue is released if its settings have changed, or it has been held."""
        queue = self._queues.get(news.subscription)
        if news.version != queue.version:
            self._dispatcher.release_waiting(queue)
            queue.expect_version(news.version)
            self._backlog.suspend(queue.number, 0)
        elif news.is_held:
            self._dispatcher.release_waiting(queue)

    def load_missing(self, numbers: Iterable[int]) -> None:
        """In the background, since a key may have to come from KMS."""
        wanted = {
            queue: queue.version
            for queue in map(self._queues.get, numbers)
            if not queue.loaded and (queue, queue.version) not in self._loading.items()
        }
        if wanted:
            self._loading |= wanted
            self._tasks.keep_trying(partial(self._load, wanted))

    async def _load(self, wanted: Versions) -> None:
        numbers = [queue.number for queue in wanted]
        rows = dict(await self._database.fetch("subscriptions", numbers, *self._defaults))
        for queue, version in wanted.items():
            self._tasks.start(self._open(queue, version, rows.get(queue.number)))

    async def _open(
        self, queue: SubscriptionQueue, version: int | None, text: bytes | None
    ) -> None:
        loaded = fault = None
        row: dict[str, Any] = {}
        try:
            row = from_json(text) if text else {}
            if row and row["version"] == version:
                subscription = read_subscription(row, self._keyring)
                loaded = LoadedSubscription(
                    subscription, await self._destinations.open(subscription)
                )
        except OutboxError as error:
            fault = str(error)
        except Exception as error:  # whatever one subscription holds, it must not stop the rest
            fault = f"cannot be set up: {type(error).__name__}"
        if (queue, version) in self._loading.items():
            del self._loading[queue]
        if queue.version != version:
            return

        if loaded:
            queue.open(loaded)
            self._dispatcher.resume(queue)
        else:
            self._backlog.suspend(queue.number, _RETRY_SECONDS if fault else 0)
            self._dispatcher.release_waiting(queue)
        if fault:
            log.error("subscription stopped: %s", fault, extra={"subscription_id": row.get("id")})
        if row.get("fault") != fault:
            record = partial(self._database.call, "set_fault", queue.number, version, fault)
            self._tasks.keep_trying(record)
