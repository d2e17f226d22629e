"""`emit_in_tx` and `emit_many_in_tx`: check the events, then send one statement."""

import json
from collections.abc import Coroutine, Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, overload
from uuid import UUID

from outbox_relay.db.queries import load_queries
from outbox_relay.drivers import run_in_tx
from outbox_relay.drivers.contract import AsyncTx, Call, Statement, SyncTx
from outbox_relay.errors import InvalidEvent
from outbox_relay.producer.new_event import COLUMNS, NewEvent, metadata_text, to_columns
from outbox_relay.producer.tracing import traced
from outbox_relay.values.labels import Label

_SQL = {name: Statement(text) for name, text in load_queries("in_tx").items()}
_MOST_BATCH_BYTES = 256 * 1024 * 1024  # well within the gigabyte that Postgres allows a value
_TOO_MANY = "the events come to over 256 MiB; split them between several calls"


@overload
def emit_in_tx(
    tx: AsyncTx,
    type: str,
    payload: object,
    *,
    key: Label | None = None,
    tenant: Label | None = None,
    idempotency_key: Label | None = None,
    deliver_at: datetime | None = None,
    metadata: Mapping[str, str] | None = None,
) -> Coroutine[Any, Any, UUID]: ...
@overload
def emit_in_tx(
    tx: SyncTx,
    type: str,
    payload: object,
    *,
    key: Label | None = None,
    tenant: Label | None = None,
    idempotency_key: Label | None = None,
    deliver_at: datetime | None = None,
    metadata: Mapping[str, str] | None = None,
) -> UUID: ...
def emit_in_tx(
    tx: object,
    type: str,
    payload: object,
    *,
    key: Label | None = None,
    tenant: Label | None = None,
    idempotency_key: Label | None = None,
    deliver_at: datetime | None = None,
    metadata: Mapping[str, str] | None = None,
) -> UUID | Coroutine[Any, Any, UUID]:
    """Adds an event to the transaction open on `tx`, and returns its id. Await it if `tx` is async.

    The event exists if and only if that transaction commits. Events with one tenant and `key`
    are delivered in order. A repeated `idempotency_key` returns the first event's id.
    """
    columns = to_columns(type, payload, key, tenant, idempotency_key, deliver_at)
    statement = _SQL["emit"]
    if notes := metadata_text(metadata):
        statement, columns = _SQL["emit_with_metadata"], (*columns, notes)
    return run_in_tx(tx, Call("emit_in_tx", statement, partial(traced, columns, type, 1), UUID))


@overload
def emit_many_in_tx(tx: AsyncTx, events: Iterable[NewEvent]) -> Coroutine[Any, Any, list[UUID]]: ...
@overload
def emit_many_in_tx(tx: SyncTx, events: Iterable[NewEvent]) -> list[UUID]: ...
def emit_many_in_tx(
    tx: object, events: Iterable[NewEvent]
) -> list[UUID] | Coroutine[Any, Any, list[UUID]]:
    """Like `emit_in_tx` for each event in turn, in one statement. Returns their ids, in order."""
    rows, size = [], 0
    for place, event in enumerate(events):
        rows.append(row := _to_row(place, event))
        size += len(row["payload"]) + len(row.get("metadata", ""))
        if size > _MOST_BATCH_BYTES:  # before the rest fill the memory
            raise InvalidEvent(_TOO_MANY)
    document = json.dumps(rows, ensure_ascii=False, check_circular=False)
    if len(document) > _MOST_BATCH_BYTES:
        raise InvalidEvent(_TOO_MANY)
    types = {row["type"] for row in rows}
    scope = partial(traced, (document,), types.pop() if len(types) == 1 else None, len(rows))
    has_metadata = any("metadata" in row for row in rows)
    statement = _SQL["emit_many_with_metadata" if has_metadata else "emit_many"]
    return run_in_tx(tx, Call("emit_many_in_tx", statement, scope, _to_ids))


def _to_row(place: int, event: NewEvent) -> dict[str, str]:
    try:
        if not isinstance(event, NewEvent):
            raise InvalidEvent(f"expected a NewEvent, not {type(event).__name__}")
        values = zip(COLUMNS, event.to_columns(), strict=True)
    except InvalidEvent as error:
        raise InvalidEvent(f"events[{place}]: {error}") from None
    return {column: value for column, value in values if value is not None}


def _to_ids(text: str) -> list[UUID]:
    return [UUID(event_id) for event_id in text.split()]
