"""What stands in JSON for the values that JSON lacks."""

import dataclasses
import sys
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

NOT_FINITE = "NaN and infinity are not JSON"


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
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, timedelta):
        return _iso_duration(value)
    if _is_lazy_text(value):
        return str(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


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
