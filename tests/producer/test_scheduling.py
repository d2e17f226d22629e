import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import psycopg
import pytest

from outbox_relay import Admin, InvalidEvent, NotFound, cancel_in_tx, emit_in_tx, reschedule_in_tx
from tests.support.outbox import ROOT, data_of, wait_until


def after(seconds):
    return datetime.now(UTC) + timedelta(seconds=seconds)


def wait_for_the_clock(outbox, moment):
    wait_until(lambda: outbox.value("select now() > %s", moment))


def assert_no_trace(outbox):
    outbox.ok("run", "--drain")
    tables = ("events", "pending", "unrouted", "unsent", "retimed")
    assert [table for table in tables if outbox.count(f"outbox.{table}")] == []


@pytest.mark.parametrize("stage", ["own transaction", "unrouted", "routed", "unmatched"])
def test_a_cancelled_event_is_gone_and_its_idempotency_key_is_free(outbox, receiver, stage):
    outbox.subscribe(name="s", event_types="other" if stage == "unmatched" else None)
    with outbox.connect() as conn:
        first = emit_in_tx(conn, "a", 1, idempotency_key="i", deliver_at=after(3600))
        if stage != "own transaction":
            conn.commit()
        if stage in ("routed", "unmatched"):
            outbox.route()
        assert [cancel_in_tx(conn, first), cancel_in_tx(conn, str(first).upper())] == [True, False]
    assert outbox.violations() == []
    outbox.admin.subscriptions.update("s", starting_seq=0, event_types=None)
    assert outbox.admin.events.replay(all=True) == 0
    assert_no_trace(outbox)
    with pytest.raises(NotFound, match="cancelled"):
        outbox.admin.events.story(first)
    assert outbox.emit(2, type="a", idempotency_key="i") != first
    outbox.deliver()
    assert data_of(receiver.requests) == [2]


def test_it_is_too_late_without_a_time_that_lies_ahead(outbox):
    ids = [outbox.emit(), outbox.emit(deliver_at=after(-1)), uuid4()]
    with outbox.db.transaction():
        assert not any(cancel_in_tx(outbox.db, event_id) for event_id in ids)
        assert not any(reschedule_in_tx(outbox.db, event_id, after(9)) for event_id in ids)
        with pytest.raises(InvalidEvent, match="UUID"):
            cancel_in_tx(outbox.db, "order-42")
        with pytest.raises(InvalidEvent, match="time zone"):
            reschedule_in_tx(outbox.db, ids[0], datetime.now())
    assert outbox.count("outbox.events") == 2


def test_rescheduling_moves_it_either_way(outbox, receiver):
    outbox.subscribe()
    soon = after(2)
    sooner, later = (
        outbox.emit("sooner", deliver_at=after(3600)),
        outbox.emit("later", deliver_at=soon),
    )
    outbox.route()
    with outbox.db.transaction():
        assert reschedule_in_tx(outbox.db, later, after(3600))
    outbox.start(tick="1h")
    wait_for_the_clock(outbox, soon)
    with outbox.db.transaction():
        assert reschedule_in_tx(outbox.db, sooner, moment := after(0.3))
    receiver.wait_for(1)
    assert after(0) >= moment
    wait_until(lambda: outbox.count("outbox.pending") == 1)
    assert data_of(receiver.requests) == ["sooner"]
    assert outbox.admin.events.story(later)["deliveries"][0]["next_attempt_at"] > after(3500)


@pytest.mark.parametrize("isolation", ["read committed", "repeatable read"])
@pytest.mark.parametrize("is_routed", [False, True])
@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_an_open_change_holds_its_events_and_no_other(
    outbox, receiver, ending, is_routed, isolation
):
    outbox.subscribe(max_in_flight=1)
    conn = outbox.connect()
    conn.execute(f"set transaction isolation level {isolation}")
    ids = outbox.emit_many(range(40), deliver_at=(soon := after(1.5)))
    conn.execute("select")
    if is_routed:
        outbox.route()
    assert all(cancel_in_tx(conn, event_id) for event_id in ids[:30])
    assert all(reschedule_in_tx(conn, event_id, after(3600)) for event_id in ids[30:])
    outbox.start(retention="0")
    wait_for_the_clock(outbox, soon)
    outbox.emit_many(["keyed", "too"], key=lambda _: "k")
    outbox.emit("scheduled", deliver_at=soon)
    assert sorted(data_of(receiver.wait_for(3))) == ["keyed", "scheduled", "too"]
    getattr(conn, ending)()
    left = 10 if ending == "commit" else 0
    wait_until(lambda: outbox.count("outbox.pending") == left)
    assert len(receiver.requests) == (3 if ending == "commit" else 43)


def test_pruning_neither_takes_nor_waits_for_an_event_that_can_still_be_changed(outbox):
    kept, cancelled = outbox.emit_many("ab", deliver_at=after(3600))
    outbox.emit("finished")
    outbox.route()
    with outbox.connect() as conn:
        assert cancel_in_tx(conn, cancelled)
        assert outbox.admin.prune("0") == 1
        assert reschedule_in_tx(conn, kept, after(7200))


def test_a_change_that_races_with_its_time_never_answers_true_for_what_is_sent(outbox, receiver):
    outbox.subscribe("/a")
    outbox.subscribe("/b", batch_size=5)
    outbox.start()
    outbox.start()

    def race(seed):
        dice, answers = random.Random(seed), {}
        with psycopg.connect(outbox.url) as conn:
            for _ in range(60):
                event_id = emit_in_tx(conn, "a", 0, deliver_at=after(dice.uniform(0, 0.03)))
                conn.commit()
                time.sleep(dice.uniform(0, 0.03))
                if dice.random() < 0.5:
                    answer = cancel_in_tx(conn, event_id)
                else:
                    answer = reschedule_in_tx(conn, event_id, after(3600))
                time.sleep(dice.choice([0, 0.04]))
                commits = dice.random() < 0.8
                conn.commit() if commits else conn.rollback()
                answers[str(event_id)] = answer and commits
        return answers

    with ThreadPoolExecutor(4) as threads:
        stopped = {
            id: answer for part in threads.map(race, range(4)) for id, answer in part.items()
        }
    soon = "outbox.pending where due < now() + '1 minute'"
    wait_until(lambda: not outbox.count("outbox.retimed") and not outbox.count(soon))
    sent = [e["id"] for r in receiver.requests for e in (r.json if r.path == "/b" else [r.json])]
    assert sorted(sent) == sorted([id for id, answer in stopped.items() if not answer] * 2)
    assert 10 < sum(stopped.values()) < 230


def test_sql_has_them_under_a_grant_of_their_own(outbox):
    grants = ROOT / "docs" / "examples"
    producer = (grants / "producer_grants.sql").read_text()
    first, second = outbox.emit_many("ab", deliver_at=after(3600))
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        outbox.connect(outbox.role("shop", producer)).execute("select outbox.cancel(%s)", [first])
    grant = "grant execute on function outbox.cancel, outbox.reschedule to shop;"
    shop = outbox.connect(outbox.role("shop", producer + grant), autocommit=True)
    both = "select outbox.cancel(%s), outbox.reschedule(%s, now() + '2 hours')"
    assert shop.execute(both, [first, second]).fetchone() == (True, True)
    with pytest.raises(psycopg.errors.NullValueNotAllowed, match="must be a time"):
        shop.execute("select outbox.reschedule(%s, null)", [second])
    with pytest.raises(psycopg.errors.CheckViolation, match=r"use outbox\.reschedule"):
        outbox.db.execute("update outbox.events set deliver_at = now()")


def test_an_open_cancel_uses_up_no_probe_and_holds_up_no_other_errand(outbox, receiver):
    outbox.subscribe(name="s", timeout="1m")
    locked = outbox.emit("locked", deliver_at=(soon := after(1)))
    conn = outbox.connect()
    assert cancel_in_tx(conn, locked)
    wait_for_the_clock(outbox, soon)
    outbox.route()
    other = outbox.emit("other")
    outbox.db.execute("update outbox.subscriptions set probe_at = now(), consecutive_failures = 10")
    outbox.start()
    receiver.wait_for(1)
    wait_until(lambda: outbox.count("outbox.attempts"))
    for operation, event_id in (("erase", locked), ("replay", other)):
        with outbox.db.transaction():
            getattr(Admin(connection=outbox.db).events, operation)([event_id])
    assert data_of(receiver.wait_for(2)) == ["other", "other"]
