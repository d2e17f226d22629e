"""Reads a Kafka topic, and has each event's effect exactly once."""

import json
import os
from contextlib import closing

import psycopg
from confluent_kafka import Consumer, KafkaException

from outbox_relay import receive_in_tx

settings = {
    "bootstrap.servers": os.environ["KAFKA"],
    "group.id": "accounting",
    "auto.offset.reset": "earliest",
    "enable.auto.offset.store": False,
}

with psycopg.connect(os.environ["DATABASE_URL"]) as conn, closing(Consumer(settings)) as consumer:
    consumer.subscribe(["orders"])
    while True:
        if (message := consumer.poll(1)) is None:
            continue
        if message.error():
            raise KafkaException(message.error())
        event = json.loads(message.value())
        with conn.transaction():
            # `subscription test` publishes an event too, of the type outbox.test.
            if event["type"] == "order.paid" and receive_in_tx(conn, "accounting", event["id"]):
                conn.execute("insert into revenue values (%s)", [event["data"]["amount"]])
        consumer.store_offsets(message)  # only after the commit; a repeat is harmless
