"""Sends a test event straight to an endpoint, the way a relay would."""

import time
from contextlib import aclosing
from datetime import UTC, datetime
from uuid import uuid4

from outbox_relay.admin.access import Access, Row, Session
from outbox_relay.admin.records import TestResult
from outbox_relay.db.pool import Pools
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
from outbox_relay.values.jsonable import from_json


def load_rows(access: Access, session: Session, numbers: list[int]) -> list[Row]:
    """Subscriptions as the relay reads them."""
    found = session.call("subscriptions", numbers, *subscription_defaults(access.settings))
    return [from_json(bytes(text)) for _, text in found]


def send_test_request(access: Access, session: Session, number: int) -> TestResult:
    (row,) = load_rows(access, session, [number])
    subscription = read_subscription(row, access.keyring)
    if subscription.kind not in KINDS:
        raise InvalidInput(f"this release cannot send to {subscription.kind}; upgrade it")
    if reason := KINDS[subscription.kind].untestable:
        raise InvalidInput(reason)
    return run_on_thread(_send(subscription, access.settings))


def _test_tenant(subscription: Subscription) -> str | None:
    """Only where a topic cannot do without one."""
    if "{tenant}" not in (subscription.settings["topic"] or ""):
        return None
    return "test" if subscription.settings["tenant"] == "*" else subscription.settings["tenant"]


async def _send(subscription: Subscription, settings: Settings) -> TestResult:
    delivery = Delivery(
        event_seq=0,
        subscription=subscription.number,
        id=str(uuid4()),
        type="outbox.test",
        key=None,
        tenant=_test_tenant(subscription),
        created_at=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        age=0,
        trace=None,
        attempts=0,
        chunks_sent=0,
        size_cap=settings.payload_size_cap,
        alone=False,
        unreadable=False,
        follows=False,
        lost_leases=0,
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
