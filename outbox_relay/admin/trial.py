"""Sends a test event straight to an endpoint, the way a relay would."""

import time
from datetime import UTC, datetime
from uuid import uuid4

from outbox_relay.admin.access import Access, Row, Session
from outbox_relay.destinations.webhook import open_webhook
from outbox_relay.destinations.webhook.transport import Transport
from outbox_relay.errors import InvalidInput
from outbox_relay.jsonable import from_json
from outbox_relay.loops import run_on_thread
from outbox_relay.records import Delivery, Subscription
from outbox_relay.sealing import read_subscription, subscription_defaults
from outbox_relay.settings import Settings


def load_rows(access: Access, session: Session, numbers: list[int]) -> list[Row]:
    """Subscriptions as the relay reads them."""
    found = session.call("subscriptions", numbers, *subscription_defaults(access.settings))
    return [from_json(text) for _, text in found]


def send_test_request(access: Access, session: Session, number: int) -> Row:
    (row,) = load_rows(access, session, [number])
    subscription = read_subscription(row, access.keyring)
    if subscription.url.startswith("handler:"):
        raise InvalidInput("a handler runs only in its relay; emit an event to try it")
    return run_on_thread(_send(subscription, access.settings))


async def _send(subscription: Subscription, settings: Settings) -> Row:
    delivery = Delivery(
        event_seq=0,
        subscription=subscription.number,
        id=str(uuid4()),
        type="outbox.test",
        key=None,
        tenant=None,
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
    transport = Transport(settings)
    try:
        destination = await open_webhook(subscription, transport)
        started = time.monotonic()
        answer = await destination.send([delivery], None)
    finally:
        await transport.aclose()
    return {
        "delivered": answer.error_code is None,
        "status": answer.status,
        "seconds": time.monotonic() - started,
        "error_code": answer.error_code,
        "error": answer.error,
        "response": answer.response,
    }
