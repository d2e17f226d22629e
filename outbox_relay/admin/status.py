"""How things stand, and how they have been going."""

from datetime import timedelta

from outbox_relay.admin.access import Access, Row
from outbox_relay.admin.subscriptions import read_subscriptions
from outbox_relay.errors import InvalidInput
from outbox_relay.queries import load_queries

_SQL = load_queries("health")
_WORST_FIRST = ("stopped", "disabled", "circuit open", "failing", "paused", "healthy")
_SHOWN = (
    "id", "name", "url", "tenant", "health", "pending", "oldest_due_seconds", "dead_letters",
    "consecutive_failures", "auto_disabled_reason", "fault",
)  # fmt: skip


def read_status(access: Access) -> Row:
    with access.session() as session:
        subscriptions = sorted(read_subscriptions(session), key=_urgency)
        ages = [row["oldest_due_seconds"] for row in subscriptions if row["active"]]
        status: Row = {
            "backlog": sum(row["pending"] for row in subscriptions),
            "dead_letters": sum(row["dead_letters"] for row in subscriptions),
        }
        if access.scope is None:
            unrouted = session.row(_SQL["unrouted"])
            ages.append(unrouted["oldest_seconds"])
            status["backlog"] += unrouted["count"]
            status |= session.row(_SQL["rates"])
            status |= {"unrouted": unrouted["count"], "relays": session.rows(_SQL["relays"])}
    return status | {
        "oldest_due_seconds": max(filter(None, ages), default=None),
        "subscriptions": [{name: row[name] for name in _SHOWN} for row in subscriptions],
    }


def _urgency(row: Row) -> tuple[int, int, int]:
    return _WORST_FIRST.index(row["health"]), -row["dead_letters"], -row["pending"]


def read_history(access: Access, span: timedelta) -> list[Row]:
    access.require_all_tenants("history")
    if not timedelta(minutes=10) <= span <= timedelta(days=1):
        raise InvalidInput("span must be between 10m and 24h")
    step = timedelta(seconds=10) * (span // timedelta(minutes=10))  # whole tallies
    with access.session() as session:
        return session.rows(_SQL["history"], step=step)
