"""`demo --console`: endpoints with different tempers, traffic, the console and the portal."""

import asyncio
import math
import random
import secrets
import signal
import time
from itertools import count
from typing import Any

import click
from aiohttp import web

from outbox_relay.demo.stage import Stage
from outbox_relay.producer.emit import emit_many_in_tx
from outbox_relay.producer.new_event import NewEvent
from outbox_relay.settings import Address
from outbox_relay.testing import RecordedRequest
from outbox_relay.web import console_app, portal_app
from outbox_relay.web.server import serve_asgi

_TYPES = ["order.created", "order.paid", "order.shipped", "invoice.issued", "customer.updated"]
_CUSTOMER = "acme"
_SUBSCRIPTIONS: dict[str, dict[str, Any]] = {
    "warehouse": {"event_types": "order.*"},
    "analytics": {"batch_size": 50},
    "billing": {"event_types": "order.paid, invoice.*", "max_attempts": 2},
    "legacy-crm": {"event_types": "customer.*", "envelope": "event", "body_signature": "hex"},
}


def run_with_console(stage: Stage) -> None:
    stage.receiver.respond = _respond
    for name, fields in _SUBSCRIPTIONS.items():
        stage.admin.subscriptions.add(f"{stage.receiver.url}/{name}", name=name, **fields)
    for name in _TYPES[:4]:
        noun, verb = name.split(".")
        said: Any = {"description": f"An {noun} was {verb}.", "example": _invent(1000).payload}
        stage.admin.event_types.publish(name, **said)
    customer = stage.admin.for_tenant(_CUSTOMER).subscriptions
    customer.add(f"{stage.receiver.url}/billing", name="accounting", max_attempts=2)
    asyncio.run(_serve(stage))


async def _respond(request: RecordedRequest) -> web.Response:
    await asyncio.sleep(random.uniform(0.002, 0.03))
    if request.path == "/billing" and random.random() < 0.12:
        return web.json_response({"error": "the ledger is locked"}, status=500)
    if request.path == "/legacy-crm" and time.monotonic() % 180 < 45:
        return web.Response(status=503, text="Down for maintenance")
    return web.Response(status=204)


async def _serve(stage: Stage) -> None:
    token, stop = secrets.token_urlsafe(18), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    customers_token = stage.admin.for_tenant(_CUSTOMER).portal_token("7d")
    async with (
        serve_asgi(console_app(stage.admin, token), Address("127.0.0.1", 0)) as url,
        serve_asgi(portal_app(stage.admin), Address("127.0.0.1", 0)) as portal_url,
    ):
        click.echo(f"The console is at {url}/#token={token}")
        click.echo(f"A customer's portal is at {portal_url}/#token={customers_token}")
        click.echo("Ctrl-C stops them and cleans up.")
        orders = count(1001)
        while not stop.is_set():
            tide = 4 + 2 * math.sin(time.monotonic() / 35)
            events = [_invent(next(orders)) for _ in range(round(random.uniform(0, 2) * tide))]
            with stage.shop.transaction():
                emit_many_in_tx(stage.shop, events)
            stage.receiver.requests.clear()
            await asyncio.sleep(0.2)


def _invent(order_id: int) -> NewEvent:
    payload = {
        "order_id": order_id,
        "total": f"{random.uniform(5, 400):.2f}",
        "currency": "EUR",
        "items": [{"sku": f"SKU-{random.randrange(100, 999)}", "quantity": random.randint(1, 3)}],
    }
    tenant = _CUSTOMER if order_id % 10 == 0 else None
    return NewEvent(random.choice(_TYPES), payload, key=f"order-{order_id}", tenant=tenant)
