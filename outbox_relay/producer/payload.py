"""Turns a payload into the JSON text that is stored."""

import json
from collections.abc import Iterable
from datetime import date, datetime
from decimal import Decimal
from functools import partial
from typing import Any, NoReturn
from uuid import UUID

from outbox_relay.errors import InvalidEvent
from outbox_relay.producer.bad_fields import describe_bad_field
from outbox_relay.producer.rich_values import NOT_FINITE, simplify
from outbox_relay.values.jsonable import MOST_DEPTH, is_too_deep

MOST_BYTES = 8 * 1024 * 1024
TOO_LARGE = "payload is over 8 MiB"
_TOO_DEEP = f"payload is nested over {MOST_DEPTH} deep, or contains itself"
_JSON_TEXT = (bytes, bytearray, memoryview)
_SHORT = frozenset({int, float, bool, type(None), date, datetime, Decimal, UUID})


def encode_payload(payload: object) -> str:
    try:
        if isinstance(payload, _JSON_TEXT):
            return _checked_text(payload)
        return _encoded(payload)
    except RecursionError:
        raise InvalidEvent(_TOO_DEEP) from None


def _encoded(payload: object) -> str:
    simplified: dict[int, tuple[object, object]] = {}
    try:
        _room_left((payload,), MOST_BYTES, 0, simplified)
        encoder = _new_encoder(default=partial(_recall, simplified)) if simplified else _ENCODER
        text = encoder.encode(payload)
        size = len(text) if text.isascii() else len(text.encode())
    except InvalidEvent:
        raise
    except (TypeError, ValueError) as error:
        reason = describe_bad_field(payload) or f"payload cannot be stored as JSON: {error}"
        raise InvalidEvent(reason) from None
    if size > MOST_BYTES:
        raise InvalidEvent(TOO_LARGE)
    return text


def _room_left(
    values: Iterable[Any], room: int, depth: int, simplified: dict[int, tuple[object, object]]
) -> int:
    """Takes off the fewest bytes that `values` can need, since the encoder copies all it is given.

    Every emit runs this, so the usual types come first. Rich values are kept in `simplified`.
    """
    if depth > MOST_DEPTH:
        raise InvalidEvent(_TOO_DEEP)
    if room >= 0:
        for value in values:
            kind = type(value)
            if kind is str:
                room -= len(value)
            elif kind in _SHORT:
                pass
            elif kind is dict or issubclass(kind, dict):
                for name in value:
                    room -= len(name) if type(name) is str else 1
                room = _room_left(value.values(), room, depth + 1, simplified)
            elif kind is list or issubclass(kind, (list, tuple)):
                room = _room_left(value, room - 2 * len(value), depth + 1, simplified)
            elif issubclass(kind, str):
                room -= len(value)
            elif not issubclass(kind, (int, float)):
                simplified[id(value)] = value, (simpler := simplify(value))
                room = _room_left((simpler,), room, depth, simplified)
    if room < 0:
        raise InvalidEvent(TOO_LARGE)
    return room


def _recall(simplified: dict[int, tuple[object, object]], value: object) -> object:
    return simplified[id(value)][1] if id(value) in simplified else simplify(value)


def _checked_text(data: bytes | bytearray | memoryview) -> str:
    if memoryview(data).nbytes > MOST_BYTES:
        raise InvalidEvent(TOO_LARGE)
    try:
        text = bytes(data).decode()
        SCANNER.decode(text)
    except UnicodeError:
        raise InvalidEvent("payload holds text that is not valid UTF-8") from None
    except ValueError as error:
        raise InvalidEvent(f"payload cannot be stored as JSON: {error}") from None
    if is_too_deep(text):
        raise InvalidEvent(_TOO_DEEP)
    return text


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(NOT_FINITE)


# The standard encoder, because faster ones turn NaN into null without a word.
_new_encoder = partial(
    json.JSONEncoder,
    ensure_ascii=False,
    allow_nan=False,
    check_circular=False,
    separators=(",", ":"),
)
_ENCODER = _new_encoder(default=simplify)
# Numbers are left as text, since Python refuses to read very long ones.
SCANNER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=_refuse_constant)
