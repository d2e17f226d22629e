"""Finds subscriptions, with their health and without their secrets."""

from typing import Any, TypedDict, get_args

from outbox_relay.admin.access import Row, Session
from outbox_relay.admin.arguments import NO_CURSOR, one_of
from outbox_relay.admin.records import Health, Subscription
from outbox_relay.db.queries import load_queries, with_columns
from outbox_relay.subscriptions.model import FIELDS, HIDDEN
from outbox_relay.subscriptions.sealing import (
    replace_credentials,
)
from outbox_relay.values.labels import Label, label_text

_SQL = load_queries("subscriptions")
_SHOWN = tuple(name for name, field in FIELDS.items() if field.is_shown)
EVERY_SUBSCRIPTION: Row = dict.fromkeys(("number", "search", "tenant", "health", "before", "limit"))
EVERY_SUBSCRIPTION["after"] = -NO_CURSOR


class Filters(TypedDict, total=False):
    tenant: Label | None
    health: str | None


def read_subscriptions(session: Session, **filters: Any) -> list[Subscription]:
    rows = session.search(with_columns(_SQL["list"], _SHOWN), **EVERY_SUBSCRIPTION | filters)
    return [without_secrets(row) for row in rows]


def without_secrets(row: Any) -> Any:
    if "@" in row["url"]:
        row["url"] = replace_credentials(row["url"], lambda _: HIDDEN)
    if row.get("oauth2"):
        del row["oauth2"]["client_secret"]
    return row


def selection(search: str | None, tenant: Label | None = None, health: str | None = None) -> Row:
    return {
        "number": None,
        "search": (search or "").strip() or None,
        "tenant": None if tenant is None else label_text("tenant", tenant),
        "health": one_of("health", health, get_args(Health)),
    }
