"""The form of a subscription, made from its fields."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, Request

from outbox_relay.subscriptions.model import FIELDS, HIDDEN, Client, Field, Headers, Json, Options
from outbox_relay.subscriptions.reading import read_settings
from outbox_relay.values.jsonable import to_json
from outbox_relay.values.times import exact_duration

Values = Mapping[str, Any]
CLIENT_LABELS = {
    "oauth2.token_url": "OAuth2 token URL",
    "oauth2.client_id": "Client id",
    "oauth2.client_secret": "Client secret",
    "oauth2.scope": "Scope",
    "oauth2.audience": "Audience",
}
# With the URL that each kind's form suggests.
KINDS = {
    "webhook": ("Webhook", "https://example.com/webhooks"),
    "handler": ("Handler", "handler:NAME"),
    "kafka": ("Kafka", "kafka://HOST:9092"),
    "rabbitmq": ("RabbitMQ", "amqp://USER:PASSWORD@HOST/VHOST"),
    "nats": ("NATS", "nats://HOST:4222"),
    "redis": ("Redis", "redis://HOST:6379/0"),
    "sqs": ("SQS", "sqs://REGION"),
}
_ONLY_WHEN_NEW = ("secret", "active")  # later they have buttons
_NOT_IN_PORTAL = ("starting_seq", "client_cert_pem")  # they need what only an operator has
_NAMES_OF = {"headers": "header_names", "options": "option_names"}


async def _form(request: Request) -> Values:
    return await request.form()


FormFields = Annotated[Values, Depends(_form)]


def text_of(form: Values, name: str) -> str | None:
    return str(form.get(name, "")).replace("\r\n", "\n").strip() or None


class Control(NamedTuple):
    name: str
    label: str
    hint: str
    widget: str  # a macro of subscription_form.html
    choices: Sequence[Any]


class SubscriptionForm:
    """A form is a flat mapping of texts. `read` turns one into settings."""

    def __init__(
        self, kind: str, stored: Values | None, catalogue: Sequence[Values] | None
    ) -> None:
        """Only the portal has a `catalogue` to choose types from."""
        self.kind, self._stored, self._catalogue = kind, stored or {}, catalogue
        self._fields = {
            name: field
            for name, field in FIELDS.items()
            if (kind in field.setting.kinds or kind not in KINDS)
            and not (stored and name in _ONLY_WHEN_NEW)
            and (catalogue is None or (field.setting.for_tenants and name not in _NOT_IN_PORTAL))
        }
        self.labels = {name: field.setting.label for name, field in self._fields.items()}
        self.labels |= CLIENT_LABELS if "oauth2" in self._fields else {}

    def sections(self) -> dict[str, list[Control]]:
        found: dict[str, list[Control]] = {}
        for field in self._fields.values():
            found.setdefault(field.setting.section, []).append(self._control(field))
        return found

    def filled(self) -> dict[str, str]:
        """As it opens. A secret stays blank, which keeps it, and so does the backfill's start."""
        form: dict[str, str] = {}
        for name, field in self._fields.items():
            value = self._stored.get(name, field.setting.default)
            if value is None or name == "starting_seq" or (field.kind is bool and not value):
                continue
            if field.kind is Client:
                form |= {f"{name}.{part}": text for part, text in value.items()}
            elif name == "event_types" and self._catalogue:
                offered = {published["name"] for published in self._catalogue}
                form |= {f"{name}.{wanted}": "on" for wanted in value if wanted in offered}
                form[name] = ", ".join(wanted for wanted in value if wanted not in offered)
            else:
                form[name] = (
                    to_json(value, ascii_only=False) if field.kind is Json else _text(value)
                )
        return form

    def facts(self) -> dict[str, str]:
        """The settings that are not at their defaults, by label."""
        form, facts = self.filled(), {}
        for name, value in self.read(form).items():
            field = self._fields[name]
            if names := self._stored.get(_NAMES_OF.get(name, "")):
                facts[name] = ", ".join(names)
            elif name == "url" or self._stored.get(name, field.default) == field.default:
                continue
            elif field.kind is bool or name.endswith("_pem"):
                facts[name] = "Yes" if value else "No"
            elif value:
                facts[name] = ", ".join(value.values()) if field.kind is Client else value
        return {self.labels[name]: text for name, text in facts.items()}

    def read(self, form: Values) -> dict[str, Any]:
        """For headers and options, the text to add; `to_save` applies their rows."""
        return {name: self._read(field, form) for name, field in self._fields.items()}

    def touched(self, form: Values, opened: Values) -> list[str]:
        before, after = self.read(opened), self.read(form)
        return [n for n in after if after[n] != before[n] or any(self._rows(n, form))]

    def conflicts(self, form: Values, opened: Values) -> list[str]:
        """The touched fields to which somebody else has meanwhile given yet another value."""
        before, after, now = self.read(opened), self.read(form), self.read(self.filled())
        return [n for n in after if after[n] != before[n] and now[n] not in (before[n], after[n])]

    def carried_over(self, form: Values, touched: Sequence[str]) -> dict[str, str]:
        """As it would open now, but for what was touched."""
        fresh = {n: v for n, v in self.filled().items() if n.partition(".")[0] not in touched}
        return fresh | {n: v for n, v in form.items() if n.partition(".")[0] in touched}

    def to_save(self, form: Values, names: Sequence[str]) -> dict[str, Any]:
        settings = {name: value for name, value in self.read(form).items() if name in names}
        for name in settings.keys() & _NAMES_OF.keys():
            replaced, removed = self._rows(name, form)
            added = read_settings({name: settings[name]})[name] or {}
            if name == "options":
                settings[name] = replaced | dict.fromkeys(removed) | added or None
            else:
                gone = {
                    *removed,
                    *(n for n in self._kept(name) if n.lower() in map(str.lower, added)),
                }
                rows = {n: replaced.get(n, HIDDEN) for n in self._kept(name) if n not in gone}
                settings[name] = rows | added or None
        return settings

    def _read(self, field: Field, form: Values) -> Any:
        name = field.name
        if field.kind is bool:
            return name in form
        if field.kind is Client:
            parts = {part.partition(".")[2]: text_of(form, part) for part in CLIENT_LABELS}
            return {part: text for part, text in parts.items() if text} or None
        if name == "event_types":
            ticked = sorted(n.removeprefix(f"{name}.") for n in form if n.startswith(f"{name}."))
            return ", ".join(filter(None, [*ticked, text_of(form, name)])) or None
        return text_of(form, name) or (field.default and str(field.default))

    def _kept(self, name: str) -> list[str]:
        return list(self._stored.get(_NAMES_OF.get(name, ""), ()))

    def _rows(self, name: str, form: Values) -> tuple[dict[str, str], list[str]]:
        values = {row: text_of(form, f"{name}.value.{row}") for row in self._kept(name)}
        removed = [row for row in values if f"{name}.remove.{row}" in form]
        return {row: text for row, text in values.items() if text}, removed

    def _control(self, field: Field) -> Control:
        setting = field.setting
        hint, widget = setting.help.rstrip("."), "text"
        choices: Sequence[Any] = setting.choices
        if field.name == "url":
            hint = f"Such as {KINDS.get(self.kind, KINDS['webhook'])[1]}"
            if self._catalogue is not None and (
                self._kept("headers") or self._stored.get("oauth2")
            ):
                hint = "With a new host or port, give the headers and OAuth2 again, or lose them"
        elif field.kind is bool:
            widget = "switch"
        elif field.kind is Client:
            widget, choices = "client", [*CLIENT_LABELS.items()]
        elif field.kind in (Headers, Options):
            widget, choices = "rows", self._kept(field.name)
        elif field.name == "event_types" and self._catalogue:
            widget, choices = "types", self._catalogue
        elif choices:
            widget, choices = "choice", choices if setting.default else ("", *choices)
        elif setting.metavar in ("FILE", "JSON", "JMESPATH") or field.name == "description":
            widget = "area"
        return Control(field.name, setting.label, hint, widget, choices)


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    if isinstance(value, timedelta):
        return exact_duration(value)
    return f"{value:.12g}" if isinstance(value, float) else str(value)
