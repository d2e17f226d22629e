"""The results of operations as JSON, for `--json` and the API."""

import json
from datetime import UTC, datetime, timedelta
from uuid import UUID


def to_json(value: object, indent: int | None = None) -> str:
    """ASCII only, so it is harmless on a terminal. Times are UTC and durations are seconds."""
    return json.dumps(value, indent=indent, default=_plain)


def _plain(value: object) -> object:
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat().replace("+00:00", "Z")
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, UUID):
        return str(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")
