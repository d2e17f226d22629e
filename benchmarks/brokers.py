"""A backlog with 1,000 keys goes to each broker, beside what its bare client does alone."""

import asyncio
import itertools
import time
import uuid
from contextlib import asynccontextmanager
from functools import partial

import uvloop

from benchmarks.rig import Unavailable, cpu_seconds, peak_megabytes
from tests.support.brokers import BROKERS, Missing

COUNTS = {"kafka": 300_000, "redis": 150_000, "nats": 150_000, "rabbitmq": 30_000, "sqs": 1000}
BODY = b'{"pad":"%b"}' % (b"x" * 490)
_AT_ONCE, _NUMBERS = 1000, itertools.count()


def started(rig, name):
    """The broker, which lasts until another is needed, and a new topic on it."""
    if name not in rig.brokers:
        rig.stop_brokers()
        try:
            rig.brokers[name] = rig.broker_stack.enter_context(BROKERS[name](for_speed=True))
        except Missing as reason:
            raise Unavailable(str(reason)) from None
    rig.brokers[name].create(topic := f"t{uuid.uuid4().hex}")
    return rig.brokers[name], topic


def drain(rig, name, key="mod(n, 1000)", count=None):
    broker, topic = started(rig, name)
    rig.subscribe(broker.plain["url"], topic=topic, options=broker.plain.get("options"))
    rig.fill(count := rig.scaled(count or COUNTS[name]), key=key)
    before = rig.postgres_cpu_seconds()
    left = "select exists (select from outbox.unrouted) or exists (select from outbox.pending)"
    with rig.relay() as relay:
        while rig.value(left):
            rig.check_running(relay)
            time.sleep(0.5)
        spent, megabytes = cpu_seconds(relay.pid), peak_megabytes(relay.pid)
    span = "select date_part('epoch', max(started_at + duration) - min(started_at)) "
    span += "from outbox.attempts"
    return {
        "rate": count / rig.value(span),
        "MB": megabytes,
        "relay µs": spent / count * 1e6,
        "postgres µs": (rig.postgres_cpu_seconds() - before) / count * 1e6,
    }


def bare(rig, name):
    """The same messages and acknowledgements, a thousand at a time, with no database."""
    broker, topic = started(rig, name)
    count = max(_AT_ONCE, rig.scaled(COUNTS[name]) // _AT_ONCE * _AT_ONCE)

    async def run():
        async with _CLIENTS[name](broker, topic) as publish:
            began = time.monotonic()
            for _ in range(count // _AT_ONCE):
                await publish([_headers(key) for key in range(_AT_ONCE)])
            return {"rate": count / (time.monotonic() - began)}

    return uvloop.run(run())


def _headers(key):
    moment = "2027-01-01T00:00:00.000000Z"
    return {
        "id": f"{next(_NUMBERS):036}",
        "type": "order.paid",
        "timestamp": moment,
        "key": str(key),
    }


@asynccontextmanager
async def _kafka(broker, topic):
    from confluent_kafka import Producer

    producer = Producer(broker.client | {"enable.idempotence": True})

    async def publish(messages):
        for headers in messages:
            producer.produce(topic, BODY, headers["key"], headers=headers)
        producer.flush()

    yield publish


@asynccontextmanager
async def _redis(broker, topic):
    from redis.asyncio import Redis

    async def publish(messages):
        pipeline = client.pipeline(transaction=False)
        for headers in messages:
            pipeline.xadd(topic, headers | {"body": BODY})
        await pipeline.execute()

    async with Redis.from_url(broker.plain["url"]) as client:
        yield publish


@asynccontextmanager
async def _nats(broker, topic):
    async def publish(messages):
        sent = [
            await stream.publish_async(topic, BODY, headers=h | {"Nats-Msg-Id": h["id"]})
            for h in messages
        ]
        await asyncio.gather(*sent)

    async with await broker.connect() as connection:
        stream = connection.jetstream()
        yield publish


@asynccontextmanager
async def _rabbitmq(broker, topic):
    import aio_pika

    async def publish(messages):
        sent = (
            aio_pika.Message(BODY, headers=h, message_id=h["id"], delivery_mode=2) for h in messages
        )
        await asyncio.gather(*(exchange.publish(message, topic) for message in sent))

    async with await aio_pika.connect(broker.plain["url"]) as connection:
        exchange = await (await connection.channel()).get_exchange("amq.topic")
        yield publish


@asynccontextmanager
async def _sqs(broker, topic):
    queue = broker.client.get_queue_url(QueueName=topic)["QueueUrl"]

    def entry(headers):
        attributes = {name: {"DataType": "String", "StringValue": v} for name, v in headers.items()}
        return {"Id": headers["key"], "MessageBody": BODY.decode(), "MessageAttributes": attributes}

    def send(ten):
        entries = [entry(headers) for headers in ten]
        broker.client.send_message_batch(QueueUrl=queue, Entries=entries)

    async def publish(messages):
        tens = (messages[start : start + 10] for start in range(0, len(messages), 10))
        await asyncio.gather(*(asyncio.to_thread(send, ten) for ten in tens))

    yield publish


_CLIENTS = {"kafka": _kafka, "redis": _redis, "nats": _nats, "rabbitmq": _rabbitmq, "sqs": _sqs}


def group(name):
    cases = {
        "1,000 keys": partial(drain, name=name),
        "bare client": partial(bare, name=name),
        "one key": partial(drain, name=name, key="'one'", count=COUNTS[name] // 30),
    }
    return cases, [("1,000 keys", "bare client", "rate")]
