"""What the brokers have in common, as kinds of destination."""

import asyncio
import re
import weakref
from collections.abc import Iterator, Mapping
from contextlib import aclosing
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import MappingProxyType
from typing import Any, cast

from pydantic import TypeAdapter, ValidationError

from outbox_relay.destinations.brokers.client import Address, Client, Unavailable
from outbox_relay.destinations.brokers.destination import BrokerDestination
from outbox_relay.destinations.brokers.link import Link
from outbox_relay.destinations.brokers.messages import BadTopic, MessageWriter
from outbox_relay.destinations.contract import (
    Delivery,
    Destination,
    Kind,
    Preview,
    Problem,
    Resources,
)
from outbox_relay.errors import InvalidInput, OutboxError
from outbox_relay.runtime.loops import run_on_thread
from outbox_relay.settings import Settings
from outbox_relay.subscriptions.keyring import Keyring
from outbox_relay.subscriptions.loading import Subscription
from outbox_relay.subscriptions.sealing import open_row


class Broker(Kind):
    name: str  # of its extra, and of the module with its `Client`
    package: str  # that the extra installs
    topic_form: re.Pattern[str]
    own_headers: tuple[str, ...] = ()  # that only this broker or its client reads
    option_types: Mapping[str, type] = MappingProxyType({})
    checks = ("brokers",)

    def __init__(self, resources: Resources) -> None:
        self._links: set[Link] = set()

    @property
    def abilities(self) -> list[str]:
        return [self.name] if find_spec(self.package) else []

    async def open(self, subscription: Subscription) -> Destination:
        settings = subscription.settings
        link = await self._link_for(settings, subscription.timeout)
        writer = MessageWriter(subscription, self.topic_form, self.own_headers)
        destination = BrokerDestination(self.name, subscription, writer, link)
        self._links = {other for other in self._links if not other.is_closed} | {link}
        weakref.finalize(destination, link.close_soon).atexit = False
        return destination

    async def aclose(self) -> None:
        await asyncio.gather(*(link.aclose() for link in self._links))

    @classmethod
    async def _link_for(cls, settings: Mapping[str, Any], timeout: float) -> Link:
        if not find_spec(cls.package):
            raise InvalidInput(f"its client is not installed; install outbox-relay[{cls.name}]")
        # On a thread, since some clients take a good part of a second to import.
        module = await asyncio.to_thread(import_module, f"{__package__}.{cls.name}")
        address = Address(settings["url"], cls.read_options(settings["options"] or {}), timeout)
        make: type[Client] = module.CLIENT
        return Link(partial(make, address), address)

    @classmethod
    def preview(cls, subscription: Subscription, delivery: Delivery) -> Preview | None:
        try:
            message = MessageWriter(subscription, cls.topic_form, cls.own_headers).write(
                0, delivery
            )
        except BadTopic:
            return None
        return Preview(message.topic, message.headers, message.body)

    @classmethod
    def check_options(cls, options: Mapping[str, Any]) -> None:
        cls.read_options(options)

    @classmethod
    def read_options(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        """Only those that cannot weaken what a delivery means, each as the type that it needs."""
        read = {}
        for name, value in options.items():
            if not (kind := cls.option_types.get(name)):
                known = ", ".join(sorted(cls.option_types))
                raise InvalidInput(f"options: {cls.name} takes {known}, and not {name!r}")
            try:
                read[name] = str(value) if kind is str else TypeAdapter(kind).validate_python(value)
            except ValidationError as error:
                raise InvalidInput(f"options: {name}: {error.errors()[0]['msg']}") from None
        return read

    @classmethod
    def examine(cls, settings: Settings, subscriptions: list[Subscription]) -> Iterator[Problem]:
        async def connect(subscription: Subscription) -> Problem | None:
            try:
                keyring = Keyring(settings.encryption_keys())
                opened = open_row(cast(Mapping[str, Any], subscription.settings), keyring)
                async with aclosing(await cls._link_for(opened, timeout)) as link:
                    await link.client()
            except (OutboxError, Unavailable) as error:
                mend = "correct its url or options, or restore the broker"
                return Problem("brokers", f"{subscription.name}: {error}", mend)
            return None

        async def connect_all() -> list[Problem | None]:
            return await asyncio.gather(*map(connect, subscriptions))

        timeout = settings.connect_timeout.total_seconds()
        yield from filter(None, run_on_thread(connect_all()) if subscriptions else ())
