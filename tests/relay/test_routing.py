import random
import threading
from collections import Counter
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from psycopg.types.json import Json

from outbox_relay import NewEvent, emit_in_tx, emit_many_in_tx
from outbox_relay.db.queries import load_queries
from outbox_relay.relay.claiming.sweeper import Sweeper
from tests.support.outbox import Gate, data_of, wait_until

ODD_PAYLOADS = [
    b'{"b":1, "a":2, "b":3}', b"[]", b"1e2", b"123456789012345678901234567890", b" null\n",
    '"😀"'.encode(), b'{"a":"\\u0000"}', b'"\\ud800"', b"1e999999",
]  # fmt: skip


def test_payloads_arrive_byte_for_byte_and_never_stop_routing(outbox, receiver):
    outbox.subscribe("/raw", envelope="raw")
    outbox.subscribe("/filtered", filter={"a": 2})
    outbox.emit_many(ODD_PAYLOADS, key=lambda _: "k")
    outbox.deliver()
    assert [r.body for r in receiver.requests if r.path == "/raw"] == ODD_PAYLOADS
    (filtered,) = [r.body for r in receiver.requests if r.path == "/filtered"]
    assert filtered.endswith(b'"data":' + ODD_PAYLOADS[0] + b"}")
    codes = outbox.rows("select error_code from outbox.dead_letters")
    assert codes == [("FILTER_UNREADABLE_PAYLOAD",)] * 3


def matches(subscription, event):
    """The manual's rules, written plainly."""
    return (
        subscription["tenant"] in ("*", event.tenant)
        and (subscription["filter"] or {}).items() <= event.payload.items()
        and any(
            pattern in ("*", event.type)
            or (pattern[-1] == "*" and event.type.startswith(pattern[:-1]))
            for pattern in subscription["event_types"] or ["*"]
        )
    )


@pytest.mark.parametrize("seed", range(4))
def test_matching_agrees_with_a_plain_reference(outbox, seed):
    pick = random.Random(seed)
    types = ["a", "a.b", "a.b.c", "ab", "ab.c", "a_b", "A.b", "a.", "a..b", "b/c:d"]
    patterns = [*types, "a.*", "a.b.*", "ab.*", "a..*", "*"]
    subscriptions = [
        outbox.subscribe(
            active=False,
            event_types=pick.choice([None, *(pick.sample(patterns, n) for n in (1, 2, 3))]),
            tenant=pick.choice([None, "*", "t", "u"]),
            filter=pick.choice([None, None, {"x": 1}, {"x": 1, "y": "1"}]),
        )
        for _ in range(30)
    ]
    payloads = [{}, {"x": 1}, {"x": 2}, {"x": 1, "y": 1}, {"x": 1, "y": "1"}]
    events = [
        NewEvent(
            pick.choice(types), pick.choice(payloads), tenant=pick.choice([None, "t", "u", "v"])
        )
        for _ in range(300)
    ]
    with outbox.db.transaction():
        ids = emit_many_in_tx(outbox.db, events)
    outbox.start()
    outbox.wait_until_routed()
    expected = {
        (event_id, s["id"])
        for event_id, event in zip(ids, events, strict=True)
        for s in subscriptions
        if matches(s, event)
    }
    assert expected
    assert set(outbox.rows("select event_id, subscription_id from outbox.deliveries")) == expected


def test_a_wide_fan_out_is_routed_whole_and_in_order(outbox):
    outbox.db.execute(
        "insert into outbox.subscriptions (url) "
        "select 'handler:absent' from generate_series(1, 400)"
    )
    outbox.emit_many(range(40), key=lambda _: "k")
    outbox.start()
    outbox.wait_until_routed()
    assert outbox.count("outbox.pending") == 16_000
    assert outbox.rows(
        "select event_seq, count(*) from outbox.pending where due is not null group by 1"
    ) == [(1, 400)]


def test_a_late_commit_is_delivered_and_keeps_its_key_in_order(outbox, receiver, monkeypatch):
    advance_horizon, floors = Sweeper._advance_horizon, []

    async def note_floor(sweeper):
        await advance_horizon(sweeper)
        floors.append(sweeper.route_from)

    monkeypatch.setattr(Sweeper, "_advance_horizon", note_floor)
    outbox.subscribe()
    outbox.start(tick="20ms")
    late, doomed = outbox.connect(), outbox.connect()
    emit_in_tx(late, "a", "late", key="k")
    emit_in_tx(doomed, "a", "rolled back")
    outbox.emit("overtakes")
    outbox.wait_until_idle()
    floors.clear()
    wait_until(lambda: len(floors) >= 4)  # it takes two sweeps to raise the floor
    assert max(floors) <= 1
    doomed.rollback()
    late.commit()
    outbox.emit("after", key="k")
    outbox.wait_until_idle()
    assert data_of(receiver.requests) == ["overtakes", "late", "after"]


def test_the_routing_floor_waits_for_writers(outbox):
    def raised(horizon):
        return outbox.value("call outbox.raise_routing_floor(%s)", Json(horizon))

    writer = outbox.connect()
    emit_in_tx(writer, "a", 1)
    outbox.emit()
    outbox.db.execute("select outbox.route(0)")
    horizon = raised(raised(raised({})))
    assert horizon["floor"] == 0
    writer.commit()
    assert (horizon := raised(horizon))["floor"] == 1
    outbox.db.execute("select outbox.route(1)")
    assert raised(horizon)["floor"] == 3


def test_a_subscription_starts_at_the_next_event_unless_it_backfills(outbox, receiver):
    outbox.emit("old")
    subscription = outbox.subscribe()
    outbox.emit("new")
    outbox.start()
    outbox.wait_until_idle()
    assert data_of(receiver.requests) == ["new"]
    outbox.admin.subscriptions.update(subscription["id"], starting_seq=0)
    outbox.wait_until_idle()
    assert data_of(receiver.requests) == ["new", "old"]


def test_events_routed_while_a_subscription_is_uncommitted_reach_it(outbox, receiver):
    outbox.start()
    operator = outbox.connect()
    operator.execute("insert into outbox.subscriptions (url) values (%s)", [receiver.url])
    outbox.emit(1, key="k")
    outbox.wait_until_idle()
    operator.commit()
    outbox.emit(2, key="k")
    assert data_of(receiver.wait_for(2)) == [1, 2]


@pytest.mark.parametrize("seed", range(2))
def test_backfill_beside_live_producers_has_no_gap_and_no_repeat(outbox, receiver, seed):
    outbox.emit_many(range(2500), key=lambda n: n % 7)
    outbox.start()
    outbox.start()
    stop = threading.Event()

    def produce(conn, pick):
        while not stop.wait(pick.uniform(0, 0.01)):
            emit_in_tx(conn, "a", "live", key=pick.randrange(7))
            stop.wait(pick.uniform(0, 0.02))
            pick.choice([conn.commit, conn.commit, conn.rollback])()

    producers = [
        threading.Thread(target=produce, args=[outbox.connect(), random.Random(seed * 9 + n)])
        for n in range(3)
    ]
    for producer in producers:
        producer.start()
    try:
        wait_until(lambda: outbox.count("outbox.events") > 2520)
        outbox.subscribe("/at-once", starting_seq=0, batch_size=50)
        later = outbox.subscribe("/lowered", batch_size=50)
        wait_until(lambda: outbox.count("outbox.events") > 2560)
        outbox.admin.subscriptions.update(later["id"], starting_seq=0)
        wait_until(lambda: outbox.count("outbox.events") > 2650)
    finally:
        stop.set()
        for producer in producers:
            producer.join()
    outbox.wait_until_idle()
    everything = Counter(
        event_id for (event_id,) in outbox.rows("select id::text from outbox.events")
    )
    for path in ("/at-once", "/lowered"):
        seen = Counter(item["id"] for r in receiver.requests if r.path == path for item in r.json)
        assert seen == everything


def test_deliver_at_waits_and_does_not_hold_its_key(outbox, receiver):
    outbox.subscribe()
    outbox.start(tick="1h")
    moment = datetime.now(UTC) + timedelta(seconds=1.5)
    outbox.emit("later", key="k", deliver_at=moment)
    outbox.emit("now", key="k")
    assert data_of(receiver.wait_for(2)) == ["now", "later"]
    assert datetime.now(UTC) >= moment


def test_a_paused_subscription_queues_and_holds_up_nobody(outbox, receiver):
    outbox.subscribe("/paused", event_types="first", active=False)
    outbox.subscribe("/other", event_types="second")
    outbox.emit_many(range(1200), "first")
    outbox.emit(type="second")
    outbox.start(tick="1h")
    assert [request.path for request in receiver.wait_for(1)] == ["/other"]
    outbox.wait_until_asleep()
    outbox.db.execute("update outbox.subscriptions set active = true")
    assert len(receiver.wait_for(1201)) == 1201


@pytest.mark.parametrize(
    "change", ["update outbox.subscriptions set active = true", "delete from outbox.subscriptions"]
)
def test_an_operators_open_transaction_holds_up_no_other_subscription(outbox, receiver, change):
    gate = Gate()
    receiver.respond = lambda request: gate(request) if request.path == "/locked" else 200
    outbox.subscribe("/locked", name="locked")
    outbox.subscribe("/other")
    outbox.emit_many(range(20))
    outbox.start()
    receiver.wait_for(21)
    outbox.connect().execute(f"{change} where name = 'locked'")
    gate.open(500)  # so the relay has failures to count in the locked row
    wait_until(lambda: outbox.count("outbox.attempts where status = 500"))
    outbox.emit_many(range(30), key=lambda _: "k")
    wait_until(lambda: outbox.count("outbox.deliveries where status = 'delivered'") == 50)


def test_events_deleted_by_hand_stop_nothing(outbox, receiver):
    subscription = outbox.subscribe(active=False)
    outbox.emit_many([1, 2], key=lambda _: "k")
    outbox.db.execute("select outbox.route(0)")
    outbox.emit(3)
    outbox.db.execute("delete from outbox.events where seq <> 2")
    outbox.admin.subscriptions.resume(subscription["id"])
    outbox.deliver()
    assert data_of(receiver.requests) == [2]


def test_work_that_is_routed_just_as_a_drain_checks_is_not_missed(outbox):
    outbox.subscribe()
    outbox.emit()
    checking = psycopg.RawCursor(outbox.connect())
    checking.execute("select now()")  # a statement's time is fixed before its snapshot is taken
    outbox.db.execute("select outbox.route(0)")
    assert checking.execute(load_queries("relay")["is_drained"], [["webhook"], []]).fetchone() == (
        False,
    )


def test_a_sleeping_relay_is_told_of_a_changed_subscription(outbox, receiver):
    outbox.subscribe(active=False)
    outbox.emit("waiting")
    outbox.start(tick="1h")
    outbox.wait_until_routed()
    outbox.wait_until_asleep()
    with psycopg.connect(outbox.url, autocommit=True) as listener:
        listener.execute("listen outbox")
        outbox.db.execute("update outbox.subscriptions set active = true")
        assert [note.payload for note in listener.notifies(timeout=10, stop_after=1)] == ["sweep"]
    assert data_of(receiver.wait_for(1)) == ["waiting"]
