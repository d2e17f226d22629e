"""The fixture `outbox`, on Django's test database."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from asgiref.sync import async_to_sync
from django.db import transaction

from outbox_relay.db.queries import load_queries
from outbox_relay.django import conf
from outbox_relay.django.handling import relay
from outbox_relay.errors import InvalidInput
from outbox_relay.handlers.definition import Handler
from outbox_relay.handlers.event import Event
from outbox_relay.testing import deliver_until_idle
from outbox_relay.testing.fixture import Outbox


class DjangoOutbox(Outbox):
    def deliver_until_idle(self, **settings: Any) -> None:
        """Runs a real relay, with webhooks to loopback allowed, until nothing is due."""
        if self._tx.in_atomic_block:
            raise InvalidInput(
                "a relay sees only what is committed; use django_db(transaction=True)"
            )
        self._tx.cursor().close()  # which fails unless the test may use this database
        given = conf.outbox_settings(self._tx.alias)
        key = {name: given[name] for name in given.keys() & {"encryption_key"}}
        deliver_until_idle(given["database_url"], self._app, **key | settings)

    def close(self) -> None:
        """Empties the outbox after a test that commits, as Django does its own tables."""
        if not self._tx.in_atomic_block:
            with self._tx.cursor() as cursor:  # Django's own, which only reaches a test database
                cursor.execute(load_queries("testing")["reset"])

    @asynccontextmanager
    async def _transaction(self) -> AsyncIterator[None]:
        with transaction.atomic(self._tx.alias):
            yield

    async def _call(self, handler: Handler, events: list[Event]) -> None:
        if not handler.runner:
            await super()._call(handler, events)
        elif handler.is_async:
            async_to_sync(_awaited)(handler, events)  # which runs its ORM calls on this thread
        else:
            handler.call((), events)
            self._tx.check_constraints()  # as a commit would; it also finds a swallowed error


class OutboxTestMixin:
    """Gives a `TestCase` or `TransactionTestCase` the fixture, as `self.outbox`."""

    def setUp(self: Any) -> None:
        super().setUp()  # type: ignore[misc]
        self.outbox = DjangoOutbox(conf.connection_for(), relay)
        self.addCleanup(self.outbox.close)


async def _awaited(handler: Handler, events: list[Event]) -> None:
    await handler.call((), events)
