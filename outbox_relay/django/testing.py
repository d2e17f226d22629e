"""The pytest fixture `outbox`, on Django's test database."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from asgiref.sync import async_to_sync
from django.db import transaction

from outbox_relay.django import conf
from outbox_relay.errors import InvalidInput
from outbox_relay.handlers.definition import Handler
from outbox_relay.handlers.event import Event
from outbox_relay.testing import deliver_until_idle, reset_schema
from outbox_relay.testing.fixture import Outbox


class DjangoOutbox(Outbox):
    def deliver_until_idle(self, **settings: Any) -> None:
        """Runs a real relay, with webhooks to loopback allowed, until nothing is due."""
        if self._tx.in_atomic_block:
            raise InvalidInput(
                "a relay sees only what is committed; use django_db(transaction=True)"
            )
        given = conf.outbox_settings(self._tx.alias)
        key = {name: given[name] for name in given.keys() & {"encryption_key"}}
        deliver_until_idle(given["database_url"], self._app, **key | settings)

    def flush(self) -> None:
        """As Django does for its own tables, after a test that commits."""
        if not self._tx.in_atomic_block:
            reset_schema(conf.database_url(self._tx.alias))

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


async def _awaited(handler: Handler, events: list[Event]) -> None:
    await handler.call((), events)
