"""The application that the run's relays load. Its effects are in the outbox's own database."""

import asyncio
import random

from outbox_relay import Relay
from tests.faults.actors import effects

relay = Relay()


def misbehave(event, failing=0.02, stalling=0.004):
    """Raises now and then. Otherwise returns for how long to stall."""
    if random.Random(f"{event.id} {event.attempt}").random() < failing:
        raise RuntimeError("a random failure")
    return 0.8 if random.random() < stalling else 0


@relay.handler("ledger")
async def on_a_connection(conn, event):
    await effects.record(conn, "ledger", [(event.id, event.payload)])
    await asyncio.sleep(misbehave(event, stalling=0.02))
