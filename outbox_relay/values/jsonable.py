"""JSON for `--json`, the API and subscriptions, in which numbers keep all their digits."""

import json
import os
import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import accumulate
from typing import Any, NoReturn
from uuid import UUID

_MARK = os.urandom(8).hex()  # the encoder cannot write a number from text; nobody can forge this
_MARKED = re.compile(f'"{_MARK}([^"]+)"')
_LONGEST_INT = 4000  # digits; Python refuses to read much more
_ALL_BUT_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"|[^"\[\]{}]++')
MOST_DEPTH = 200  # well within Python's recursion limit


class ExactNumber(Decimal):
    """A JSON number that an int or a float would not hold."""


def from_json(text: str | bytes) -> Any:
    return json.loads(text, parse_int=_read_int, parse_float=_read_float, parse_constant=_refuse)


def from_stored_json(data: str | bytes) -> Any:
    """Plain SQL can store a document that is too deep for Python. That comes back as its text."""
    text = data if isinstance(data, str) else data.decode()
    return text if is_too_deep(text) else from_json(text)


def is_too_deep(text: str) -> bool:
    if text.count("[") + text.count("{") <= MOST_DEPTH:
        return False
    brackets = _ALL_BUT_BRACKETS.sub("", text)
    return any(depth > MOST_DEPTH for depth in accumulate(1 if b in "[{" else -1 for b in brackets))


def to_json(value: object, indent: int | None = None, *, ascii_only: bool = True) -> str:
    """In ASCII it is harmless on a terminal. Times are UTC and durations are seconds."""
    text = json.dumps(
        value, indent=indent, default=_plain, allow_nan=False, ensure_ascii=ascii_only
    )
    return _MARKED.sub(r"\1", text)


def _read_int(text: str) -> int | ExactNumber:
    return int(text) if len(text) <= _LONGEST_INT else ExactNumber(text)


def _read_float(text: str) -> float | ExactNumber:
    try:
        exact = ExactNumber(text)
    except ArithmeticError:
        raise ValueError("a number is too large") from None
    return float(text) if Decimal(repr(float(text))) == exact else exact


def _refuse(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _plain(value: object) -> object:
    if isinstance(value, ExactNumber):
        return f"{_MARK}{value}"
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat().replace("+00:00", "Z")
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, UUID):
        return str(value)
    from pydantic_core import to_jsonable_python  # slow to import, and seldom needed

    return to_jsonable_python(value)
