"""Reads events from JSON or JSON Lines, keeping each payload's text as it was written."""

from collections.abc import Iterator
from typing import IO, Any
from uuid import UUID

import msgspec

from outbox_relay.admin.access import Access, Progress
from outbox_relay.cli.json_values import JsonValues
from outbox_relay.errors import InvalidInput, OutboxError
from outbox_relay.producer.emit import emit_many_in_tx
from outbox_relay.producer.new_event import NewEvent
from outbox_relay.settings import Settings
from outbox_relay.values.times import parse_timestamp

_SLICE_EVENTS, _SLICE_BYTES = 1000, 16 * 1024 * 1024


class _Written(msgspec.Struct, forbid_unknown_fields=True):
    type: str
    payload: msgspec.Raw
    key: str | int | None = None
    tenant: str | int | None = None
    idempotency_key: str | int | None = None
    deliver_at: str | None = None
    metadata: dict[str, str] | None = None


def read_events(file: IO[bytes], event_type: str | None, labels: dict[str, Any]) -> list[NewEvent]:
    """`labels` apply to the events that have none of their own."""
    events, values = [], JsonValues(file)
    for value in values.read(unpack_arrays=event_type is None):
        try:
            events.append(_to_event(value.encode(), event_type, labels))
        except (OutboxError, msgspec.MsgspecError) as error:
            raise values.refusal(str(error)) from None
    if not events:
        raise InvalidInput("the input holds no events")
    if labels["idempotency_key"] and len(events) > 1:
        raise InvalidInput("--idempotency-key would make these events repeats of one another")
    return events


def emit_all(settings: Settings, events: list[NewEvent], progress: Progress) -> list[UUID]:
    ids: list[UUID] = []
    with Access(settings).session() as session, session.transaction():
        for batch in _slices(events):
            ids += emit_many_in_tx(session.conn, batch)
            progress(len(ids), len(events))
    return ids


def _slices(events: list[NewEvent]) -> Iterator[list[NewEvent]]:
    start = size = 0
    for end, event in enumerate(events, 1):
        assert isinstance(event.payload, bytes)
        size += len(event.payload)
        if end - start == _SLICE_EVENTS or size >= _SLICE_BYTES or end == len(events):
            yield events[start:end]
            start, size = end, 0


def _to_event(value: bytes, event_type: str | None, labels: dict[str, Any]) -> NewEvent:
    fields: dict[str, Any] = labels | {"type": event_type, "payload": value}
    if event_type is None:
        written = msgspec.json.decode(value, type=_Written)
        fields |= {k: v for k, v in msgspec.structs.asdict(written).items() if v is not None}
        fields["payload"] = bytes(written.payload)
    if fields["deliver_at"] is not None:
        fields["deliver_at"] = parse_timestamp(fields["deliver_at"])
    event = NewEvent(**fields)
    event.to_columns()  # now, while its line is known
    return event
