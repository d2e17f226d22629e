"""One contract, on every broker."""

import json
from collections import defaultdict

from outbox_relay import emit_in_tx
from outbox_relay.testing import RecordingReceiver
from tests.brokers.conftest import on
from tests.support.brokers.server import PASSWORD
from tests.support.otlp import exported_to
from tests.support.outbox import wait_until

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"


def first_appearances(messages):
    """Each key's payloads, in the order in which they first came."""
    by_key = defaultdict(dict)
    for message in messages:
        by_key[message.headers["key"]][message.data] = None
    return {key: [*payloads] for key, payloads in by_key.items()}


def in_keys(numbers, keys):
    return {str(key): [n for n in numbers if n % keys == key] for key in range(keys)}


def letters(outbox):
    return sorted(
        (letter["error_code"], letter["attempts"]) for letter in outbox.admin.dead_letters.list()
    )


@on()
def test_what_commits_arrives_once_in_key_order_over_tls(outbox, broker, topic):
    outbox.subscribe(**broker.secure, topic=topic)
    with outbox.db.transaction(force_rollback=True):
        emit_in_tx(outbox.db, "order.paid", "rolled back", key="0")
    outbox.emit_many(range(120), key=lambda n: n % 7, tenant="acme")
    outbox.deliver()
    messages = broker.read(topic)
    assert len(messages) == 120
    assert first_appearances(messages) == in_keys(range(120), 7)
    assert (
        outbox.count("outbox.attempts where error_code is null")
        == outbox.count("outbox.attempts")
        == 120
    )
    stored = str(outbox.rows("select url, options from outbox.subscriptions"))
    assert not any(secret in stored for secret in ("p%40ss", PASSWORD, broker.ca, "dummy"))


@on()
def test_headers_carry_the_event_and_metadata_replaces_none(outbox, broker, topic):
    outbox.subscribe(**broker.plain, topic=topic)
    forged = (
        "ID",
        "type",
        {"redis": "body", "nats": "Status"}.get(broker.name, "timestamp"),
        "traceparent",
        "Nats-Rollup",
        "CC",
        "bcc",
        "AWS.x",
        "",
        "x-delay",
    )
    metadata = {"correlation_id": "c-1 é"} | dict.fromkeys(forged, "forged")
    event_id = outbox.emit({"n": "é"}, key="k", tenant="acme", metadata=metadata)
    awkward = {"a b:\r\n" + "n" * 300: "x", "empty": "", "lines": "a\r\nid: forged"}
    outbox.emit(
        2, key="two\r\nNats-Rollup: all", metadata=awkward | {f"m{n}": "x" for n in range(12)}
    )
    outbox.deliver()
    plain, other = sorted(broker.read(topic), key=lambda message: message.data == 2)
    envelope = json.loads(plain.body)
    assert (envelope["data"], envelope["metadata"]) == ({"n": "é"}, metadata)
    assert {name: v for name, v in plain.headers.items() if name != "Nats-Msg-Id"} == {
        "id": str(event_id), "type": "order.paid", "timestamp": envelope["timestamp"],
        "key": "k", "tenant": "acme", "correlation_id": "c-1 é",
    }  # fmt: skip
    assert (other.headers["id"], other.headers["m0"]) == (json.loads(other.body)["id"], "x")
    assert "Nats-Rollup" not in other.headers


@on()
def test_a_message_that_is_too_large_fails_alone(outbox, broker, topic):
    outbox.subscribe(**broker.plain, topic=topic)
    payloads = [*range(10), "x" * 1_100_000, *range(11, 20)]
    for n, payload in enumerate(payloads):
        outbox.emit(payload, key=n % 2)
    outbox.deliver()
    assert first_appearances(broker.read(topic)) == in_keys({*range(20)} - {10}, 2)
    assert letters(outbox) == [("BROKER_REFUSED", 1)]


@on()
def test_a_missing_or_impossible_topic_fails_only_its_events(outbox, broker, prefix):
    broker.create(f"{prefix}-acme")
    subscription = outbox.subscribe(**broker.plain, topic=f"{prefix}-{{tenant}}", max_attempts=2)
    for n, tenant in enumerate(["acme", "globex", None, "a.b", "*x", "a b", "#", "acme"]):
        outbox.emit(n, tenant=tenant, key="k")
    outbox.deliver(failure_threshold=1)
    assert sorted(message.data for message in broker.read(f"{prefix}-acme")) == [0, 7]
    assert letters(outbox) == [("BROKER_BAD_TOPIC", 1)] * 5 + [("BROKER_NO_TOPIC", 2)]
    assert outbox.health(subscription) == "healthy"
    broker.create(f"{prefix}-globex")
    outbox.admin.dead_letters.replay(error_code="BROKER_NO_TOPIC")
    outbox.deliver()
    assert [message.data for message in broker.read(f"{prefix}-globex")] == [1]


@on()
def test_a_wrong_login_or_certificate_is_named_and_makes_no_dead_letter(
    outbox, broker, topic, caplog
):
    def doctor():
        (finding,) = [row for row in outbox.admin.doctor() if row["check"] == "brokers"]
        return finding["detail"]

    subscriptions = outbox.admin.subscriptions
    outbox.subscribe(**broker.untrusted, topic=topic, name="s", max_attempts=1)
    assert "certificate" in subscriptions.test("s")["error"].lower()
    subscriptions.update("s", options=None)
    subscriptions.update("s", **broker.wrong_login)
    outbox.emit("kept")
    broker.check_logins(True)
    try:
        with outbox.running():
            wait_until(lambda: outbox.count("outbox.attempts") >= 2)
        said = [
            doctor(),
            subscriptions.test("s")["error"],
            outbox.value("select max(error) from outbox.attempts"),
        ]
    finally:
        broker.check_logins(False)
    for text in map(str.lower, said):
        assert any(word in text for word in ("auth", "login", "password", "token")), text
    assert "not this" not in str(said) + caplog.text
    subscriptions.update("s", options=None)
    subscriptions.update("s", **broker.secure)
    assert (doctor(), subscriptions.test("s")["delivered"]) == (None, True)
    outbox.deliver()
    assert (sorted(str(m.data) for m in broker.read(topic)), letters(outbox)) == (
        ["kept", "{'test': True}"],
        [],
    )


@on()
def test_nothing_is_lost_when_it_restarts_or_freezes_in_mid_stream(outbox, broker, topic):
    def wait_for_more(condition):
        before = outbox.count(f"outbox.attempts where error_code is {condition}")
        wait_until(
            lambda: outbox.count(f"outbox.attempts where error_code is {condition}") > before, 90
        )

    count = 30 if broker.name == "sqs" else 900
    delivered = "outbox.attempts where error_code is null"
    outbox.subscribe(**broker.plain, topic=topic, max_attempts=1, timeout="2s")
    outbox.start(failure_threshold=1000)
    for part, fault in enumerate(["restart", "freeze"]):
        outbox.emit_many(range(part * count, (part + 1) * count), key=lambda n: n % 3)
        wait_until(lambda done=part * (count + 1): outbox.count(delivered) > done)
        if fault == "freeze":
            broker.freeze(3)
        else:
            broker.go_away()
            outbox.emit("during", key="other")
            wait_for_more("not null")
            broker.come_back()
        outbox.wait_until_idle(120)
    assert first_appearances(broker.read(topic)) == in_keys(range(2 * count), 3) | {
        "other": ["during"]
    }
    assert letters(outbox) == []


@on()
def test_one_trace_runs_from_the_producer_to_the_consumer(outbox, broker, topic):
    outbox.subscribe(**broker.plain, topic=topic)
    traces = [TRACE_ID, TRACE_ID[::-1]]
    for trace_id in traces:
        emit = "select outbox.emit('a', to_json(%s::text), traceparent => %s, tracestate => 'a=b')"
        outbox.rows(emit, trace_id, f"00-{trace_id}-00f067aa0ba902b7-01")
    with RecordingReceiver() as collector:
        outbox.ok("run", "--drain", OTEL_EXPORTER_OTLP_ENDPOINT=collector.url)
    spans = {span.trace_id: span for span in exported_to(collector)}
    messages = broker.read(topic)
    assert len(messages) == 2
    for message in messages:
        span = spans[message.data]
        assert message.headers["traceparent"] == f"00-{message.data}-{span.id}-01"
        assert (span.parent, span.kind) == ("00f067aa0ba902b7", "SPAN_KIND_PRODUCER")
        assert broker.name in span.attributes["messaging.system"]
        assert (span.attributes["messaging.destination.name"], message.headers["tracestate"]) == (
            topic,
            "a=b",
        )
    assert {trace for (trace,) in outbox.rows("select trace_id from outbox.attempts")} == {*traces}
