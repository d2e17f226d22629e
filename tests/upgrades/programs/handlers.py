"""A handler that emits, and so holds a lock on the events when it comes to acknowledge."""

import asyncio

from outbox_relay import Relay, emit_in_tx

relay = Relay()


@relay.handler("record")
async def record(conn, event):
    await conn.execute("insert into handled values (%s)", [event.payload])
    await emit_in_tx(conn, "order.recorded", event.payload)
    await asyncio.sleep(0.02)
