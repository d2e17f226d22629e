"""How things stand, and how they have been going."""

from datetime import timedelta
from typing import Any, get_args

from outbox_relay.admin.access import Access
from outbox_relay.admin.records import Health, HistoryStep, Status, SubscriptionHealth
from outbox_relay.admin.subscriptions import read_subscriptions
from outbox_relay.db.queries import load_queries
from outbox_relay.errors import InvalidInput

_SQL = load_queries("health")
_WORST_FIRST = get_args(Health)


def read_status(access: Access) -> Status:
    with access.session() as session:
        rows: list[Any] = read_subscriptions(session, ("name", "url", "tenant", "active"))
        ages = [row["oldest_due_seconds"] for row in rows if row["active"]]
        shown: list[Any] = [
            {name: row[name] for name in SubscriptionHealth.__annotations__} for row in rows
        ]
        status = Status(
            backlog=sum(row["pending"] for row in rows),
            dead_letters=sum(row["dead_letters"] for row in rows),
            oldest_due_seconds=None,
            subscriptions=sorted(shown, key=_urgency),
        )
        if access.scope is None:
            unrouted = session.row(_SQL["unrouted"])
            ages.append(unrouted["oldest_seconds"])
            status["backlog"] += unrouted["count"]
            status["unrouted"], status["relays"] = unrouted["count"], session.rows(_SQL["relays"])
            status |= session.row(_SQL["rates"])
    status["oldest_due_seconds"] = max(filter(None, ages), default=None)
    return status


def _urgency(row: SubscriptionHealth) -> tuple[int, int, int]:
    return _WORST_FIRST.index(row["health"]), -row["dead_letters"], -row["pending"]


def read_history(access: Access, span: timedelta) -> list[HistoryStep]:
    access.require_all_tenants("history")
    if not timedelta(minutes=10) <= span <= timedelta(days=1):
        raise InvalidInput("span must be between 10m and 24h")
    step = timedelta(seconds=10) * (span // timedelta(minutes=10))  # whole tallies
    with access.session() as session:
        return session.rows(_SQL["history"], step=step)
