"""Sets the outbox up for a test, looks into it, and delivers what it holds."""

import asyncio
import json
import os
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, overload
from uuid import UUID

from outbox_relay.db.connections import connect
from outbox_relay.db.queries import load_queries
from outbox_relay.db.schema import migrate
from outbox_relay.drivers import run_in_tx
from outbox_relay.drivers.contract import AsyncTx, Call, Statement, SyncTx
from outbox_relay.errors import InvalidEvent
from outbox_relay.handlers.event import Event
from outbox_relay.producer.payload import encode_payload
from outbox_relay.relay import Relay
from outbox_relay.runtime.loops import run_on_thread
from outbox_relay.settings import parse_database_url

_SQL = load_queries("testing")
_TEST_KEY = "00" * 32


@dataclass(frozen=True)
class EmittedEvent:
    id: UUID
    type: str
    key: str | None
    tenant: str | None
    created_at: datetime
    payload: Any
    metadata: dict[str, str] = field(default_factory=dict)
    deliver_at: datetime | None = None
    raw_payload: bytes = field(default=b"", repr=False)

    def as_event(self, attempt: int = 1) -> Event:
        """As a handler gets it."""
        labels = self.id, self.type, self.key, self.tenant, self.created_at
        return Event(*labels, attempt, self.raw_payload, dict(self.metadata))


def install_schema(database_url: str) -> None:
    with connect(parse_database_url(database_url)) as conn:
        migrate(conn)


def reset_schema(database_url: str) -> None:
    """Deletes every event, subscription and inbox row."""
    with connect(parse_database_url(database_url)) as conn:
        conn.execute(_SQL["reset"])


@overload
def emitted(
    tx: AsyncTx,
) -> Coroutine[Any, Any, list[EmittedEvent]]: ...
@overload
def emitted(tx: SyncTx) -> list[EmittedEvent]: ...
def emitted(tx: object) -> list[EmittedEvent] | Coroutine[Any, Any, list[EmittedEvent]]:
    """What the transaction open on `tx` has emitted so far. Await it if `tx` is async."""
    return run_in_tx(tx, read_events("infinity"))


def committed(database_url: str) -> list[EmittedEvent]:
    """Every committed event, oldest first."""
    with connect(parse_database_url(database_url)) as conn, conn.transaction():
        events = run_in_tx(conn, read_events("-infinity"))
    assert isinstance(events, list)
    return events


def assert_emitted(events: Iterable[EmittedEvent], type: str, **fields: Any) -> EmittedEvent:
    """Returns the one event with this type and these fields, or fails, listing what there is."""
    events = list(events)
    wanted = {"type": type} | {name: _as_stored(name, value) for name, value in fields.items()}
    matches = [e for e in events if all(getattr(e, name) == v for name, v in wanted.items())]
    if len(matches) != 1:
        listing = "".join(f"\n  {event}" for event in events) or " nothing"
        raise AssertionError(f"{len(matches)} events match {wanted}, not 1. Emitted:{listing}")
    return matches[0]


def _as_stored(name: str, value: Any) -> Any:
    """So that a test can give what the code gave to the emit."""
    if name in ("key", "tenant") and isinstance(value, int | UUID):
        return str(value)
    if name == "payload":
        with suppress(InvalidEvent):  # it may hold something like unittest.mock.ANY
            return json.loads(encode_payload(value))
    return value


def deliver_until_idle(
    database_url: str, relay: Relay | None = None, *, timeout: float = 30, **settings: Any
) -> None:
    """Runs a relay, with `relay`'s handlers, until nothing is due. Loopback is allowed.

    It blocks, on an event loop of its own. Keywords are settings.
    """
    defaults = {
        "database_url": database_url,
        "listen_url": None,
        "metrics_address": None,
        "allow_networks": "127.0.0.0/8,::1/128",
        "encryption_key": os.environ.get("OUTBOX_ENCRYPTION_KEY") or _TEST_KEY,
    }
    run = (relay or Relay()).with_settings(**defaults | settings).run(drain=True)
    run_on_thread(asyncio.wait_for(run, timeout))


def read_events(since: datetime | str) -> Call[list[EmittedEvent]]:
    """The transaction's own events, and all that were emitted from `since` on."""
    return Call.of("emitted", Statement(_SQL["emitted"]), [str(since)], _parse)


def _parse(text: str) -> list[EmittedEvent]:
    return [
        EmittedEvent(
            UUID(id),
            *(type, key, tenant),
            created_at=datetime.fromisoformat(at),
            payload=json.loads(payload),
            metadata=metadata or {},
            deliver_at=due and datetime.fromisoformat(due),
            raw_payload=payload.encode(),
        )
        for id, type, key, tenant, at, payload, metadata, due in json.loads(text)
    ]
