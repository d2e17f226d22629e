"""What is particular to one broker."""

import asyncio
import json
import sys
from types import SimpleNamespace

import pytest
import redis

from outbox_relay.destinations.brokers.client import Address
from outbox_relay.destinations.brokers.kafka import KafkaClient
from outbox_relay.destinations.brokers.messages import Message
from outbox_relay.errors import InvalidInput
from tests.brokers.conftest import on
from tests.support.outbox import ROOT, wait_until


@on("nats", "sqs")
def test_a_repeat_is_dropped_but_a_replay_or_another_subscription_is_not(outbox, broker, topic):
    for _ in range(2):
        outbox.subscribe(**broker.plain, topic=topic)
    outbox.emit("once each", key="k")
    outbox.route()
    outbox.db.execute("create table before as table outbox.pending")
    outbox.deliver()
    outbox.db.execute("insert into outbox.pending table before")  # as after a crash before settling
    outbox.deliver()
    assert (outbox.count("outbox.attempts"), len(broker.read(topic))) == (4, 2)
    outbox.admin.events.replay(all=True)
    outbox.deliver()
    assert len(broker.read(topic)) == 4


@on("kafka")
def test_kafka_looks_as_it_does_under_debezium(outbox, broker, prefix):
    broker.create(topic := f"{prefix}.order")
    outbox.ok(
        "subscription",
        "add",
        broker.plain["url"].upper(),
        "--topic",
        f"{prefix}.{{type}}",
        "--envelope",
        "raw",
        "--option",
        "compression.type=lz4",
        "--option",
        "acks=all",
    )
    # Java's murmur2 gives these keys -973932308, -790332482, -985981536 and 479470107.
    partitions = {"21": 0, "foobar": 2, "a-little-bit-long-string": 0, "abc": 3}
    ids = {key: outbox.emit(b'{"id": 1.10}', type="order", key=key) for key in partitions}
    outbox.deliver()
    assert {
        (m.native.key().decode(), m.native.partition(), m.headers["id"], m.body)
        for m in broker.read(topic)
    } == {(key, partitions[key], str(ids[key]), b'{"id": 1.10}') for key in partitions}


@on("kafka")
def test_kafka_refuses_only_the_message_that_is_over_its_topics_limit(outbox, broker, prefix):
    broker.create(prefix, **{"max.message.bytes": "2000"})
    outbox.subscribe(**broker.plain, topic=prefix)
    outbox.emit_many([*range(60), "x" * 3000])
    outbox.deliver()
    assert sorted(message.data for message in broker.read(prefix)) == [*range(60)]
    assert outbox.count("outbox.dead_letters") == 1


@on("kafka")
def test_an_option_that_the_client_does_not_know_is_named(outbox, broker):
    with pytest.raises(InvalidInput, match=r"has no option 'lingering\.ms'"):
        outbox.subscribe(**broker.plain, name="s", options={"lingering.ms": 5})
    outbox.subscribe(**broker.plain, name="s", options={"linger.ms": 5})
    assert [row["name"] for row in outbox.admin.subscriptions.list()] == ["s"]


@on("rabbitmq")
def test_amqp_messages_are_persistent_and_may_use_another_exchange(outbox, broker, topic):
    outbox.subscribe(**broker.plain, topic=topic, options="exchange=")
    outbox.subscribe(**broker.plain, name="lost", options="exchange=missing", event_types="other")
    event_id = outbox.emit()
    outbox.deliver()
    ((message),) = (received.native for received in broker.read(topic))
    assert (message.message_id, message.delivery_mode, message.exchange) == (str(event_id), 2, "")
    assert "no exchange 'missing'" in outbox.admin.subscriptions.test("lost")["error"]


@on("nats")
def test_nats_names_a_streams_limit_and_a_forbidden_subject(outbox, broker, prefix):
    broker.create(f"{prefix}.small", max_msg_size=1000)
    outbox.subscribe(**broker.plain, topic=f"{prefix}.{{type}}", max_attempts=1)
    for event_type, payload in [("small", "x" * 2000), ("denied", 1), ("a..b", 2), ("small", 3)]:
        outbox.emit(payload, type=event_type)
    outbox.deliver()
    assert [message.data for message in broker.read(f"{prefix}.small")] == [3]
    assert {
        letter["type"]: letter["error_code"] for letter in outbox.admin.dead_letters.list()
    } == {
        "small": "BROKER_REFUSED",
        "denied": "BROKER_NO_TOPIC",
        "a..b": "BROKER_BAD_TOPIC",
    }


@on("sqs")
def test_a_fifo_group_stands_for_the_tenant_and_key(outbox, broker, topic):
    outbox.subscribe(**broker.plain, topic=topic)
    for n, (tenant, key) in enumerate(
        [("a", "é k"), ("a", "é k"), ("b", "é k"), (None, None), (None, None)]
    ):
        outbox.emit(n, tenant=tenant, key=key)
    outbox.deliver()
    groups = {m.data: m.native["Attributes"]["MessageGroupId"] for m in broker.read(topic)}
    assert (groups[0] == groups[1], len({*groups.values()})) == (True, 4)


@on("redis")
def test_a_dead_letter_in_the_middle_of_a_key_holds_it_if_asked(outbox, broker, prefix):
    broker.create(f"{prefix}:there")
    outbox.subscribe(
        **broker.plain, topic=f"{prefix}:{{type}}", hold_on_dead_letter=True, max_attempts=1
    )
    for n, event_type in enumerate(["there", "missing", "there"]):
        outbox.emit(n, type=event_type, key="k")
    outbox.deliver()
    assert [message.data for message in broker.read(f"{prefix}:there")] == [0]
    assert outbox.count("outbox.pending where held") == 1


@on("redis")
def test_a_rate_limit_counts_messages_and_a_stream_is_made_by_default(outbox, broker, prefix):
    url = broker.plain["url"]
    insert = "insert into outbox.subscriptions (url, options, rate_limit) values (%s, %s, 20)"
    outbox.db.execute(insert, [url, json.dumps({"nomkstream": False})])
    outbox.emit_many(range(11), type=prefix, tenant="acme")
    outbox.start()
    wait_until(lambda: outbox.count("outbox.attempts") == 11)
    assert (
        outbox.value(
            "select date_part('epoch', max(started_at) - min(started_at)) from outbox.attempts"
        )
        > 0.4
    )
    wait_until(lambda: not outbox.count("outbox.subscriptions where needs_sealing"))
    said = outbox.ok("subscription", "test", outbox.value("select id from outbox.subscriptions"))
    assert said.startswith("Delivered in")
    assert len(broker.read(prefix)) == 11


@on("redis")
def test_a_changed_subscription_leaves_no_connection_behind(outbox, broker, topic):
    def connections():
        with redis.from_url(broker.plain["url"]) as client:
            return len([row for row in client.client_list() if row["name"] == topic])

    outbox.subscribe(broker.plain["url"], name="s", topic=topic, options={"client_name": topic})
    with outbox.running():
        for n in range(5):
            outbox.admin.subscriptions.update("s", description=str(n))
            outbox.emit(n)
            outbox.wait_until_idle()
        wait_until(lambda: connections() == 1)
    wait_until(lambda: connections() == 0)


@on("kafka")
def test_the_manuals_consumer(outbox, broker, empty_url):
    broker.create("orders")
    outbox.ok("migrate", "--inbox", database_url=empty_url)
    theirs = outbox.connect(empty_url, autocommit=True)
    theirs.execute("create table revenue (amount integer)")
    outbox.ok("subscription", "add", broker.plain["url"], "--topic", "orders")
    outbox.emit({"amount": 1}, key="k")
    outbox.deliver()
    outbox.admin.events.replay(all=True)
    outbox.emit({"amount": 10}, key="k")
    outbox.deliver()
    where = {"KAFKA": f"127.0.0.1:{broker.port}", "DATABASE_URL": empty_url}
    outbox.launch(sys.executable, ROOT / "docs/examples/kafka_consumer.py", **where)
    wait_until(lambda: theirs.execute("select from revenue where amount = 10").rowcount, 60)
    assert theirs.execute("select amount from revenue").fetchall() == [(1,), (10,)]


@on("nats", "rabbitmq")
def test_a_full_queue_holds_up_no_other_topic_and_spends_no_attempt(outbox, broker, prefix):
    limits = {
        "nats": {"max_msgs": 1, "discard": "new"},
        "rabbitmq": {"x-max-length": 1, "x-overflow": "reject-publish"},
    }
    broker.create(f"{prefix}.full", **limits[broker.name])
    broker.create(f"{prefix}.well")
    added = outbox.subscribe(**broker.plain, topic=f"{prefix}.{{type}}", max_attempts=1)
    outbox.emit_many(range(30), type="full")
    outbox.start(failure_threshold=1)
    wait_until(lambda: outbox.count("outbox.attempts where error_code = 'BROKER_UNAVAILABLE'") > 40)
    outbox.emit_many(range(20), type="well")
    wait_until(lambda: len(broker.read(f"{prefix}.well")) == 20)
    assert (outbox.health(added), outbox.count("outbox.dead_letters")) == ("healthy", 0)


@on("nats")
async def test_a_plain_subscriber_does_not_pass_for_a_stream(outbox, broker, prefix):
    async def answer(message):
        await message.respond(b'{"seen": true}')

    outbox.subscribe(**broker.plain, topic=prefix, max_attempts=1)
    outbox.emit()
    async with await broker.connect() as connection:
        await connection.subscribe(prefix, cb=answer)
        await connection.flush()
        await asyncio.to_thread(outbox.deliver)
    assert outbox.rows("select error_code from outbox.dead_letters") == [("BROKER_NO_TOPIC",)]


@on("nats")
def test_a_server_that_comes_back_without_jetstream_is_an_outage(outbox, broker, topic):
    settings = (broker.directory / "settings").read_text()
    outbox.subscribe(**broker.plain, topic=topic, max_attempts=1)
    outbox.emit("kept")
    with outbox.running():
        outbox.wait_until_idle()
        for text in (settings.replace("jetstream {", "#"), settings):
            broker.go_away()
            broker.write("settings", text)
            broker.come_back()
            if text != settings:
                outbox.emit("kept too")
                wait_until(lambda: outbox.count("outbox.attempts where error ~ 'JetStream'"))
        outbox.wait_until_idle()
    assert [message.data for message in broker.read(topic)] == ["kept", "kept too"]


@on("kafka")
async def test_a_kafka_client_that_is_closed_gives_up_what_it_holds(broker, topic):
    client = KafkaClient(Address(broker.plain["url"], {"linger.ms": 60_000}, timeout=600))
    await client.connect()
    reported = asyncio.Queue()
    message = Message(0, topic, {}, b"{}", SimpleNamespace(key=None), "application/json")
    client.publish([message], lambda _, failure: reported.put_nowait(failure))
    await client.aclose()
    assert "Purged" in str(await asyncio.wait_for(reported.get(), 30))
    assert broker.read(topic) == []
