"""A warehouse that ships each order once. It turns every third order away at first."""

import os
import sys

import psycopg
from aiohttp import web
from opentelemetry import propagate
from opentelemetry.trace import SpanKind
from tracing import start_tracing
from yarl import URL

from outbox_relay import InvalidSignature, receive_in_tx, verify

tracer = start_tracing("warehouse")


async def receive(request):
    parent = propagate.extract(request.headers)
    with tracer.start_as_current_span("POST /webhooks", parent, SpanKind.SERVER):
        try:
            verify(await request.read(), request.headers, os.environ["WEBHOOK_SECRET"])
        except InvalidSignature:
            return web.Response(status=401)
        event = await request.json()
        if event["data"]["id"] % 3 == 0 and request.headers["webhook-attempt"] == "1":
            return web.Response(status=503, text="Busy")
        async with await psycopg.AsyncConnection.connect(os.environ["OUTBOX_DATABASE_URL"]) as conn:
            if await receive_in_tx(conn, "warehouse", event["id"]):
                await conn.execute("insert into shipments values (%s)", [event["data"]["id"]])
        return web.Response(status=204)


with psycopg.connect(os.environ["OUTBOX_DATABASE_URL"]) as setup:
    setup.execute("create table if not exists shipments (order_id integer)")
app = web.Application()
app.router.add_post("/webhooks", receive)
web.run_app(app, host=sys.argv[1], port=URL(os.environ["RECEIVER_URL"]).port)
