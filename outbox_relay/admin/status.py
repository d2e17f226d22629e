"""How things stand, and how they have been going."""

from datetime import timedelta
from typing import Any, get_args

from outbox_relay.admin.access import Access
from outbox_relay.admin.arguments import page_size
from outbox_relay.admin.records import Health, HistoryStep, Status
from outbox_relay.admin.subscription_search import EVERY_SUBSCRIPTION, without_secrets
from outbox_relay.db.queries import load_queries, with_columns
from outbox_relay.errors import InvalidInput

_SQL = load_queries("health")
_SETTINGS = ("name", "url", "tenant", "active")
_NO_TOTALS: Any = dict.fromkeys(
    ("backlog", "dead_letters", "subscription_count", "troubled_count"), 0
)
_NO_TOTALS["oldest_due_seconds"] = None


def read_status(access: Access, limit: int | None) -> Status:
    query = with_columns(load_queries("subscriptions")["worst_first"], _SETTINGS)
    most = None if limit is None else page_size(limit)
    with access.session() as session:
        rows = session.search(
            query, **EVERY_SUBSCRIPTION, worst_first=[*get_args(Health)], most=most
        )
        totals = [row.pop("totals") for row in rows] or [_NO_TOTALS]
        status: Status = totals[0] | {"subscriptions": [without_secrets(row) for row in rows]}
        if access.scope is None:
            unrouted = session.row(_SQL["unrouted"])
            ages = status["oldest_due_seconds"], unrouted["oldest_seconds"]
            status["oldest_due_seconds"] = max(filter(None, ages), default=None)
            status["backlog"] += unrouted["count"]
            status["unrouted"], status["relays"] = unrouted["count"], session.rows(_SQL["relays"])
            status |= session.row(_SQL["rates"])
    return status


def read_history(access: Access, span: timedelta) -> list[HistoryStep]:
    access.require_all_tenants("history")
    if not timedelta(minutes=10) <= span <= timedelta(days=1):
        raise InvalidInput("span must be between 10m and 24h")
    step = timedelta(seconds=10) * (span // timedelta(minutes=10))  # whole tallies
    with access.session() as session:
        return session.rows(_SQL["history"], step=step)
