"""Turns a payload into the JSON text that is stored."""

import dataclasses
import json
import re
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from enum import Enum
from itertools import accumulate
from typing import Any, NoReturn
from uuid import UUID

from outbox_relay.errors import InvalidEvent

MOST_BYTES = 8 * 1024 * 1024
_MOST_DEPTH = 200
_TOO_DEEP = f"payload is nested over {_MOST_DEPTH} deep, or contains itself"
_TOO_LARGE = "payload is over 8 MiB"
_ALL_BUT_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"|[^"\[\]{}]++')


def encode_payload(payload: object) -> str:
    try:
        if isinstance(payload, bytes | bytearray | memoryview):
            if len(payload) > MOST_BYTES:
                raise InvalidEvent(_TOO_LARGE)
            text = bytes(payload).decode()
            SCANNER.decode(text)
        else:
            text = _ENCODER.encode(payload)
        size = len(text) if text.isascii() else len(text.encode())
    except RecursionError:
        raise InvalidEvent(_TOO_DEEP) from None
    except UnicodeError:
        raise InvalidEvent("payload holds text that is not valid UTF-8") from None
    except InvalidEvent:
        raise
    except (TypeError, ValueError) as error:
        reason = "NaN and infinity are not JSON" if "Out of range" in str(error) else error
        raise InvalidEvent(f"payload cannot be stored as JSON: {reason}") from None
    if size > MOST_BYTES:
        raise InvalidEvent(_TOO_LARGE)
    if text.count("[") + text.count("{") > _MOST_DEPTH and _depth(text) > _MOST_DEPTH:
        raise InvalidEvent(_TOO_DEEP)
    return text


def _depth(text: str) -> int:
    brackets = _ALL_BUT_BRACKETS.sub("", text)
    return max(accumulate(1 if bracket in "[{" else -1 for bracket in brackets), default=0)


def _to_plain(value: Any) -> Any:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal) and not value.is_finite():
        _refuse_constant(str(value))
    if isinstance(value, Decimal | UUID):
        return str(value)
    if isinstance(value, Enum):
        return value.value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError("NaN and infinity are not JSON")


# The standard encoder, because faster ones turn NaN into null without a word.
_ENCODER = json.JSONEncoder(
    ensure_ascii=False,
    allow_nan=False,
    check_circular=False,
    separators=(",", ":"),
    default=_to_plain,
)
# Numbers are left as text, since Python refuses to read very long ones.
SCANNER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=_refuse_constant)
