"""Finds the field that kept a payload from being encoded. The encoder does not say."""

import re
from math import isfinite
from typing import Any

from outbox_relay.producer.rich_values import NOT_FINITE, simplify

_SURROGATE = re.compile("[\ud800-\udfff]")
_LONGEST_NAME_SHOWN = 60


def describe_bad_field(value: Any, path: str = "payload") -> str | None:
    """The first one's path and what is wrong with it, but never its value."""
    kind = type(value)
    if issubclass(kind, str):
        return f"{path}: the text is not valid UTF-8" if _SURROGATE.search(value) else None
    if issubclass(kind, float):
        return None if isfinite(value) else f"{path}: {NOT_FINITE}"
    if value is None or issubclass(kind, int):
        return None
    if not issubclass(kind, dict | list | tuple):
        try:
            simpler = simplify(value)
        except (TypeError, ValueError) as error:
            return f"{path}: {error}"
        return describe_bad_field(simpler, path)

    for name, item in value.items() if isinstance(value, dict) else enumerate(value):
        if not isinstance(name, str | int | float | None):
            return f"{path}: a field's name must be a str, not {type(name).__name__}"
        inner = path + _step(name)
        if found := describe_bad_field(name, inner) or describe_bad_field(item, inner):
            return found
    return None


def _step(name: object) -> str:
    if not isinstance(name, str):
        return f"[{name}]"
    shown = name[:_LONGEST_NAME_SHOWN] + "…" * (len(name) > _LONGEST_NAME_SHOWN)
    return f".{shown}" if shown.isidentifier() else f"[{shown!r}]"
