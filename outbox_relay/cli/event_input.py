"""Reads events from JSON or JSON Lines, keeping each payload's text as it was written."""

import json
import re
from collections.abc import Iterator
from typing import Any
from uuid import UUID

import msgspec

from outbox_relay.admin.access import Access, Progress
from outbox_relay.errors import InvalidInput, OutboxError
from outbox_relay.producer.emit import emit_many_in_tx
from outbox_relay.producer.new_event import NewEvent
from outbox_relay.producer.payload import SCANNER
from outbox_relay.settings import Settings
from outbox_relay.times import parse_timestamp

_SPACE = re.compile(r"\s*")
_SLICE_EVENTS, _SLICE_BYTES = 1000, 16 * 1024 * 1024


class _Written(msgspec.Struct, forbid_unknown_fields=True):
    type: str
    payload: msgspec.Raw
    key: str | int | None = None
    tenant: str | int | None = None
    idempotency_key: str | int | None = None
    deliver_at: str | None = None


def read_events(text: str, event_type: str | None, labels: dict[str, Any]) -> list[NewEvent]:
    """`labels` apply to the events that have none of their own."""
    events = []
    for start, value in _values(text, unpack_arrays=event_type is None):
        try:
            events.append(_to_event(value.encode(), event_type, labels))
        except (OutboxError, msgspec.MsgspecError) as error:
            raise _bad_line(text, start, str(error)) from None
    if not events:
        raise InvalidInput("the input holds no events")
    if labels["idempotency_key"] and len(events) > 1:
        raise InvalidInput("--idempotency-key would make these events repeats of one another")
    return events


def emit_all(settings: Settings, events: list[NewEvent], progress: Progress) -> list[UUID]:
    ids: list[UUID] = []
    with Access(settings).session() as session, session.conn.transaction():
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


def _values(text: str, unpack_arrays: bool) -> Iterator[tuple[int, str]]:
    """Each JSON value's place and text."""
    place = _skip(text, 0)
    while place < len(text):
        if not (unpack_arrays and text[place] == "["):
            end = _end_of_value(text, place)
            yield place, text[place:end]
            place = _skip(text, end)
            continue
        place = _skip(text, place + 1)
        while not text.startswith("]", place):
            end = _end_of_value(text, place)
            yield place, text[place:end]
            place = _skip(text, end)
            if text.startswith(",", place):
                place = _skip(text, place + 1)
            elif not text.startswith("]", place):
                raise _bad_line(text, place, "expected a comma or the end of the array")
        place = _skip(text, place + 1)


def _end_of_value(text: str, start: int) -> int:
    try:
        end = SCANNER.raw_decode(text, start)[1]
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise _bad_line(
            text, start, f"not JSON: {error.msg.removesuffix(' at')} at {where}"
        ) from None
    except ValueError as error:
        raise _bad_line(text, start, str(error)) from None
    except RecursionError:
        raise _bad_line(text, start, "nested too deep") from None
    if not re.match(r"[ \t]*([\r\n,\]]|$)", text[end : end + 200]):  # 2027-01-02 is not 3 numbers
        raise _bad_line(text, end, "not JSON: there is more on the line after a value")
    return end


def _skip(text: str, place: int) -> int:
    space = _SPACE.match(text, place)
    return space.end() if space else place


def _bad_line(text: str, place: int, reason: str) -> InvalidInput:
    line = len(re.findall(r"\r\n?|\n", text[:place])) + 1
    return InvalidInput(f"line {line}: {reason}; nothing was emitted")
