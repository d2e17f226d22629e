"""JSON for `--json`, the API and subscriptions, in which numbers keep all their digits."""

import json
import re
import secrets
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, NoReturn
from uuid import UUID

_MARK = secrets.token_hex(8)  # the encoder cannot write a number from text; nobody can forge this
_MARKED = re.compile(f'"{_MARK}([^"]+)"')
_LONGEST_INT = 4000  # digits; Python refuses to read much more


class ExactNumber(Decimal):
    """A JSON number that an int or a float would not hold."""


def from_json(text: str | bytes) -> Any:
    return json.loads(text, parse_int=_read_int, parse_float=_read_float, parse_constant=_refuse)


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
