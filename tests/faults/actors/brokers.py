"""Brokers that the run publishes to, and the consumer that reads each back through an inbox."""

import json

from outbox_relay import receive_in_tx
from tests.faults.actors import effects
from tests.support.brokers import BROKERS

TOPIC = "orders"


def start_brokers(stack, names):
    brokers = {name: stack.enter_context(BROKERS[name]()) for name in names}
    for broker in brokers.values():
        broker.create(TOPIC)
    return brokers


def consume(name, broker, conn):
    """Returns how many messages were repeats."""
    repeats = 0
    for message in broker.read(TOPIC):
        with conn.transaction():
            if receive_in_tx(conn, name, event_id := message.headers["id"]):
                effects.record(conn, name, [(event_id, json.loads(message.body)["data"])])
            else:
                repeats += 1
    return repeats
