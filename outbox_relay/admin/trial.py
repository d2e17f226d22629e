"""Requests made here as a relay would make them: a test that is sent, and a preview."""

import time
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from typing import Any
from uuid import uuid4

from outbox_relay.admin.access import Access, Row, Session
from outbox_relay.admin.records import SentRequest, Story, TestResult
from outbox_relay.db.pool import Pools
from outbox_relay.db.queries import load_queries
from outbox_relay.destinations import KINDS
from outbox_relay.destinations.contract import Delivery, Resources
from outbox_relay.errors import InvalidInput
from outbox_relay.runtime.loops import run_on_thread
from outbox_relay.settings import Settings
from outbox_relay.subscriptions.loading import (
    Subscription,
    read_subscription,
    subscription_defaults,
)
from outbox_relay.subscriptions.model import HIDDEN
from outbox_relay.subscriptions.sealing import map_secrets
from outbox_relay.subscriptions.transforms import TransformFailed
from outbox_relay.values.jsonable import from_json


def load_rows(access: Access, session: Session, numbers: list[int]) -> list[Row]:
    """Subscriptions as the relay reads them."""
    found = session.call("subscriptions", numbers, *subscription_defaults(access.settings))
    return [from_json(bytes(text)) for _, text in found]


def load_for_test(access: Access, session: Session, number: int) -> Subscription:
    (row,) = load_rows(access, session, [number])
    subscription = read_subscription(row, access.keyring)
    if subscription.kind not in KINDS:
        raise InvalidInput(f"this release cannot send to {subscription.kind}; upgrade it")
    if reason := KINDS[subscription.kind].untestable:
        raise InvalidInput(reason)
    return subscription


def send_test_request(subscription: Subscription, settings: Settings) -> TestResult:
    return run_on_thread(_send(subscription, settings))


def preview_request(
    access: Access, session: Session, number: int, story: Story
) -> SentRequest | None:
    """No secret is opened for it. None where nothing is sent, or no request can be made."""
    (row,) = load_rows(access, session, [number])
    hidden = map_secrets(row, lambda _: HIDDEN) | {"signing": "hmac", "old_secrets": []}
    query = load_queries("deliveries")["as_claimed"]
    delivery = _delivery(
        access.settings,
        number,
        **session.row(query, seq=story["seq"], number=number, self_service=row["self_service"]),
        type=story["type"],
        key=story["key"],
        tenant=story["tenant"],
        payload=story["payload"].encode(),
    )
    delivery.attempts = max(0, story["deliveries"][0]["attempts"] - 1)
    with suppress(InvalidInput, TransformFailed):
        kind = KINDS.get(row["kind"])
        if kind and (made := kind.preview(read_subscription(hidden, None), delivery)):
            headers = {str(name): value for name, value in made.headers.items()}
            return {"to": made.to, "headers": headers, "body": made.body.decode()}
    return None


def _delivery(settings: Settings, number: int, **event: Any) -> Delivery:
    return Delivery(
        **event,
        event_seq=0,
        subscription=number,
        age=0,
        trace=None,
        attempts=0,
        chunks_sent=0,
        size_cap=settings.payload_size_cap,
        alone=False,
        unreadable=False,
        follows=False,
        lost_leases=0,
    )


def _test_tenant(subscription: Subscription) -> str | None:
    """Only where a topic cannot do without one."""
    if "{tenant}" not in (subscription.settings["topic"] or ""):
        return None
    return "test" if subscription.settings["tenant"] == "*" else subscription.settings["tenant"]


async def _send(subscription: Subscription, settings: Settings) -> TestResult:
    delivery = _delivery(
        settings,
        subscription.number,
        id=str(uuid4()),
        type="outbox.test",
        key=None,
        tenant=_test_tenant(subscription),
        created_at=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        payload=b'{"test":true}',
    )
    resources = Resources(settings, Pools(settings.database_url))
    async with aclosing(KINDS[subscription.kind](resources)) as kind:
        destination = await kind.open(subscription)
        started = time.monotonic()
        result = await destination.send([delivery], None)
    return {
        "delivered": result.verdict == "done",
        "status": result.status,
        "seconds": time.monotonic() - started,
        "error_code": result.error_code,
        "error": result.error,
        "response": result.response,
    }
