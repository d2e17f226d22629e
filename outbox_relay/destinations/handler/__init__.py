"""Python handlers. `destination.py` judges each run, and a `Runner` gives it its transaction."""

import asyncio
from collections.abc import Callable

from outbox_relay.destinations.contract import Destination, Kind, Resources
from outbox_relay.destinations.handler.destination import HandlerDestination
from outbox_relay.destinations.handler.own_connections import AsyncConnections, BlockingConnections
from outbox_relay.destinations.handler.runner import NoTransaction, Runner, check_same_database
from outbox_relay.handlers.definition import Handler
from outbox_relay.subscriptions.loading import Subscription


class Handlers(Kind):
    untestable = "a handler runs only in its relay; emit an event to try it"

    def __init__(self, resources: Resources) -> None:
        self._url = resources.settings.database_url
        self._handlers = {handler.url: handler for handler in resources.handlers.values()}
        # Handlers that get the same kind of transaction share its connections.
        makers = {url: _runner_for(handler) for url, handler in self._handlers.items()}
        self._shared = {make: make(resources) for make in set(makers.values())}
        self._runners = {url: self._shared[make] for url, make in makers.items()}

    @property
    def abilities(self) -> list[str]:
        return list(self._handlers)

    async def check(self) -> None:
        for url, handler in self._handlers.items():
            _ = handler.reader  # raises if its payload's type cannot be used
            if theirs := await self._runners[url].identify(handler):
                await asyncio.to_thread(check_same_database, handler, theirs, self._url)

    async def open(self, subscription: Subscription) -> Destination:
        url = subscription.settings["url"]
        handler = self._handlers[url]
        destination = HandlerDestination(subscription, handler, self._runners[url])
        hosts = [self._runners[h.url].slots(h)[0] for h in self._handlers.values()]
        # One that is declared in code has only this subscription.
        destination.is_alone_on_host = bool(handler.declared) and hosts.count(destination.host) == 1
        return destination

    async def aclose(self) -> None:
        for runner in self._shared.values():
            await runner.aclose()


def _runner_for(handler: Handler) -> Callable[[Resources], Runner]:
    if handler.runner:
        return handler.runner
    if not handler.transactional:
        return NoTransaction
    if handler.session is None:
        return AsyncConnections if handler.is_async else BlockingConnections
    from outbox_relay.destinations.handler.sessions import Sessions

    return Sessions
