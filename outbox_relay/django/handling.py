"""The project's relay. Its handlers take only the event, and run inside `atomic()`."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any

from django.db import OperationalError, connections

from outbox_relay.django import conf
from outbox_relay.relay import Relay
from outbox_relay.settings import Settings


class DjangoRelay(Relay):
    @property
    def settings(self) -> Settings:
        with ThreadPoolExecutor(1) as thread:  # Django refuses to connect on an event loop
            thread.submit(_ask_django_first).result()
        return Settings(**conf.outbox_settings() | self._overrides)

    def _own_runner(self, transactional: bool) -> Callable[..., Any]:
        return _atomic_runner if transactional else _plain_runner


def _ask_django_first() -> None:
    """A test that has no test database must not reach the real one, and Django's runners say so."""
    with suppress(OperationalError), closing(connections[conf.alias_of()]) as connection:
        connection.ensure_connection()


# Only a process that runs the relay imports these.
def _atomic_runner(resources: Any) -> Any:
    from outbox_relay.django.runners import Atomic

    return Atomic(resources)


def _plain_runner(resources: Any) -> Any:
    from outbox_relay.django.runners import NotAtomic

    return NotAtomic(resources)


relay = DjangoRelay()
