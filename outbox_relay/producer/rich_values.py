"""What stands in JSON for the values that JSON lacks."""

import dataclasses
import sys
from collections.abc import Iterable, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import count
from typing import Any
from uuid import UUID

NOT_FINITE = "NaN and infinity are not JSON"
_MASK = "**********"  # that Pydantic writes for a secret


def simplify(value: Any) -> Any:
    """One step towards JSON: the result may hold more such values."""
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal) and not value.is_finite():
        raise ValueError(NOT_FINITE)
    if isinstance(value, Decimal | UUID):
        return str(value)
    if isinstance(value, Enum):
        return value.value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "model_dump") and not isinstance(value, type):
        return _dumped(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, timedelta):
        return _iso_duration(value)
    if _is_lazy_text(value):
        return str(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def _dumped(model: Any) -> Any:
    dumped = model.model_dump(mode="json")
    if _MASK in str(dumped) and (path := _masked_path(model.model_dump(), dumped)) is not None:
        raise ValueError(
            f"the secret {type(model).__name__}{path} would be stored as asterisks; "
            "exclude that field, or give it a serializer"
        )
    return dumped


def _masked_path(kept: Any, dumped: Any) -> str | None:
    """Compares a model's dump for Python with its dump for JSON."""
    if hasattr(kept, "get_secret_value"):
        return "" if dumped == _MASK else None
    if isinstance(dumped, dict) and isinstance(kept, Mapping):
        members = zip((f".{name}" for name in dumped), kept.values(), dumped.values(), strict=False)
    elif isinstance(dumped, list) and isinstance(kept, Iterable):
        members = zip((f"[{place}]" for place in count()), kept, dumped, strict=False)
    else:
        return None
    for step, *both in members:
        if (rest := _masked_path(*both)) is not None:
            return step + rest
    return None


def _is_lazy_text(value: object) -> bool:
    # An application that has not imported Django has none, and should not load it.
    django = sys.modules.get("django.utils.functional")
    return django is not None and isinstance(value, django.Promise)


def _iso_duration(duration: timedelta) -> str:
    """In the form that Django writes, such as P1DT02H03M04S."""
    sign, length = "-" if duration.days < 0 else "", abs(duration)
    clock = time(length.seconds // 3600, length.seconds // 60 % 60, length.seconds % 60)
    fraction = f".{length.microseconds:06}" if length.microseconds else ""
    return f"{sign}P{length.days}DT{clock:%HH%MM%S}{fraction}S"
