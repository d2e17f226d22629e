"""What a broker's subscription may hold. These need no broker."""

import pytest

from outbox_relay import InvalidInput
from outbox_relay.destinations.brokers import Kafka
from tests.support.outbox import wait_until


@pytest.mark.parametrize(
    ("url", "settings", "message"),
    [
        ("kafka://", {}, "like kafka://HOST:9092"),
        ("kafka://a:9092?acks=0", {}, "other settings go in options"),
        ("amqp://a/?no_verify_ssl=1", {}, "other settings go in options"),
        ("sqs://eu-west-1", {}, "SQS needs a topic"),
        ("sqs://eu-west-1", {"topic": "a.b"}, "not a name that sqs"),
        ("nats://a", {"topic": "orders.>"}, "not a name that nats"),
        ("nats://a", {"topic": "orders.{key}"}, "may hold {type} and {tenant}"),
        ("redis://a", {"topic": "orders.{tennant}"}, "may hold {type} and {tenant}"),
        ("kafka://a:1,b:99999", {}, "1 to 65535"),
        ("kafka://a", {"topic": "my orders"}, "not a name that kafka"),
        ("kafka://a", {"options": {"acks": 1}}, "the relay sets acks"),
        (
            " KAFKA://a",
            {"options": "topic.request.required.acks=0"},
            "the relay sets topic.request",
        ),
        ("kafka://a", {"options": '{"enable.idempotence": false}'}, "the relay sets enable"),
        ("kafka://a", {"options": "partitioner=random"}, "the relay sets partitioner"),
        ("kafka://a", {"options": "compresion.type=gzip"}, "no option 'compresion.type'"),
        ("kafka://a", {"options": "acks"}, "name=value"),
        (
            "amqp://a",
            {"options": {"publisher_confirms": False}},
            "takes auth, .*and not 'publisher",
        ),
        (
            "nats://a",
            {"options": {"tls": "maybe"}},
            "options: tls: Input should be a valid boolean",
        ),
        ("redis://a", {"headers": {"A": "b"}}, "need an HTTP url"),
        ("redis://a", {"pinned_cert_sha256": "x"}, "TLS goes in options"),
        ("https://example.com", {"topic": "orders"}, "need a broker's url"),
        ("pulsar://a", {}, "begin with kafka://"),
    ],
)
def test_a_mistake_is_refused_by_name(outbox, url, settings, message):
    with pytest.raises(InvalidInput, match=message):
        outbox.subscribe(url, **settings)


def test_it_gets_every_tenant_and_shows_only_the_names_of_its_options(outbox):
    added = outbox.subscribe(
        "kafka://u:pw@a:1,[::1]:2", options={"sasl.password": "pw", "linger.ms": 5}
    )
    assert (added["tenant"], added["url"]) == ("*", "kafka://***@a:1,[::1]:2")
    assert sorted(added["option_names"]) == ["linger.ms", "sasl.password"]
    with pytest.raises(InvalidInput, match="the relay sets acks"):
        outbox.admin.subscriptions.update(added["id"], options={"acks": "0"})
    assert outbox.admin.rekey() == 1


def test_a_tenant_cannot_have_one(outbox, receiver):
    outbox.admin.event_types.publish("*")
    subscriptions = outbox.tenant("acme").subscriptions
    added = subscriptions.add(receiver.url)
    with pytest.raises(InvalidInput, match="a tenant cannot have a handler or a broker"):
        subscriptions.add("redis://127.0.0.1:1")
    with pytest.raises(InvalidInput, match="a tenant cannot have a handler or a broker"):
        subscriptions.update(added["id"], url="redis://127.0.0.1:1")


def test_a_missing_extra_is_named_and_nothing_is_claimed(outbox, monkeypatch):
    monkeypatch.setattr(Kafka, "package", "not_installed")
    outbox.subscribe("kafka://127.0.0.1:1", name="s")
    event_id = outbox.emit()
    outbox.start()
    outbox.wait_until_routed()
    wait_until(lambda: outbox.count("outbox.live_relays"))
    waiting = outbox.admin.events.story(event_id)["deliveries"][0]["waiting"]
    assert waiting == "no running relay has the extra outbox-relay[kafka]"
    assert {row["check"] for row in outbox.admin.doctor() if "[kafka]" in str(row["detail"])} == {
        "relays",
        "brokers",
    }
    with pytest.raises(InvalidInput, match=r"install outbox-relay\[kafka\]"):
        outbox.admin.subscriptions.test("s")


def test_an_option_written_by_sql_that_would_lose_events_stops_the_subscription(outbox):
    outbox.db.execute(
        """insert into outbox.subscriptions (url, options) values ('kafka://a', '{"acks": 0}')"""
    )
    outbox.emit()
    outbox.start()
    wait_until(lambda: "sets acks" in str(outbox.admin.subscriptions.list()[0]["fault"]))
