"""The form of a subscription, made from its fields."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any, NamedTuple

from outbox_relay.subscriptions.model import FIELDS, Field, Headers, Json, Options
from outbox_relay.values.jsonable import to_json

_FIELDS = {name: field for name, field in FIELDS.items() if field.setting.section}


class Control(NamedTuple):
    name: str
    label: str
    hint: str
    widget: str  # a macro of subscription_form.html
    choices: tuple[str, ...]


def sections(is_new: bool) -> dict[str, list[Control]]:
    """A stored secret is not edited here, but rotated."""
    found: dict[str, list[Control]] = {}
    for field in _FIELDS.values():
        if is_new or field.name != "secret":
            found.setdefault(field.setting.section or "", []).append(_control(field))
    return found


def blank_form() -> dict[str, str]:
    return to_form({name: field.setting.default for name, field in _FIELDS.items()})


def to_form(subscription: Mapping[str, Any]) -> dict[str, str]:
    """What is not shown again stays blank, which leaves it as it is."""
    shown = {name: subscription.get(name) for name, field in _FIELDS.items() if field.is_shown}
    return {
        name: to_json(value, ascii_only=False) if FIELDS[name].kind is Json else _to_text(value)
        for name, value in shown.items()
        if value is not None and not (FIELDS[name].kind is bool and not value)
    }


def from_form(form: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: name in form
        if field.kind is bool
        else str(form.get(name, "")).replace("\r\n", "\n").strip() or None
        for name, field in _FIELDS.items()
    }


def _control(field: Field) -> Control:
    setting, choices = field.setting, field.setting.choices
    if field.kind is bool:
        widget = "switch"
    elif choices:
        widget, choices = "choice", choices if setting.default else ("", *choices)
    else:
        widget = "area" if field.kind in (Headers, Options) or setting.metavar == "FILE" else "text"
    return Control(field.name, setting.label, setting.help.rstrip("."), widget, choices)


def _to_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_to_text, value))
    if isinstance(value, timedelta):
        return f"{value.total_seconds():.12g}s"
    return f"{value:.12g}" if isinstance(value, float) else str(value)
