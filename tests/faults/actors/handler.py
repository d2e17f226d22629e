"""The application that the run's relays load. Its effects are in the outbox's own database."""

import asyncio
import random

from outbox_relay import Relay
from tests.faults.actors import effects

NAME = "ledger"
relay = Relay()


@relay.handler(NAME)
async def handle(conn, event):
    await effects.record(conn, NAME, [(event.id, event.payload)])
    if random.Random(f"{event.id} {event.attempt}").random() < 0.02:
        raise RuntimeError("a random failure")
    await asyncio.sleep(0.8 if random.random() < 0.02 else 0)
