"""Bounds on the rows that routing, claiming and settling read, whatever the statistics say.

The counts are Postgres's own, so they cover every statement inside the functions, with the
plans that the session has cached.
"""

import json
import uuid

import pytest
from psycopg.types.json import Json

from tests.support.outbox import wait_until

ROWS, CLAIM = 60_000, 100
READ = """
select sum(pg_stat_get_xact_tuples_returned(oid))
from pg_class where relnamespace = 'outbox'::regnamespace
"""


class Turn:
    """One relay's route, claim and settle, through the functions that its procedures call."""

    def __init__(self, outbox):
        self.outbox, self.floor, self.routing_floor, self.costs = outbox, 0, 0, {}

    def measure(self, name, query, *parameters):
        with self.outbox.db.transaction():
            before = self.outbox.value(READ)
            result = self.outbox.value(query, *parameters)
            self.costs[name] = self.outbox.value(READ) - before
        return result

    def take(self, count=CLAIM):
        want = {"subscription": 1, "count": count, "bytes": 10**7, "floor": self.floor}
        fields = {"relay": str(uuid.uuid4()), "token": 1, "lease": "1h", "size_cap": 10**5}
        request = Json(
            fields | {"abilities": ["webhook", "handler:h"], "wants": [want], "large_bytes": 0}
        )
        given = "from json_populate_record(null::outbox.poll_request, %s) r"
        self.measure("route", "select outbox.route(%s)", self.routing_floor)
        claim = f"select (outbox.lease(outbox.pick(r.wants, r), r)).deliveries {given}"
        claimed = json.loads(self.measure("claim", claim, request) or "[]")
        look = f"select (outbox.prospects(r.wants, r))[1].floor::float8 {given}"
        self.floor = self.measure("look", look, request)
        done = {"subscription": 1, "lease": 1, "verdict": "delivered", "attempt": 1, "seconds": 0}
        outcomes = [done | {"event_seq": row[0]} for row in claimed]
        self.measure("settle", "select outbox.apply_outcomes(%s)", Json(outcomes))
        return len(claimed)


def fill(outbox, count, key):
    outbox.db.execute(
        f"insert into outbox.events (type, payload, key) select 'a', '1', {key} "
        f"from generate_series(1, {count}) n"
    )


@pytest.mark.parametrize("key", ["null", "mod(n, 300)"])
@pytest.mark.parametrize("batch_size", [1, 10])
@pytest.mark.parametrize("statistics", ["say empty", "fresh after vacuum"])
def test_a_turn_reads_no_more_than_its_own_rows(outbox, key, batch_size, statistics):
    for table in ("events", "unrouted", "pending"):
        outbox.db.execute(f"alter table outbox.{table} set (autovacuum_enabled = off)")
    outbox.subscribe("http://127.0.0.1/never-sent", batch_size=batch_size)
    outbox.db.execute("vacuum analyze")
    turn = Turn(outbox)
    for _ in range(7):  # plans are made, and cached, while the tables are tiny
        fill(outbox, 2, key)
        assert turn.take() == 2
    fill(outbox, ROWS, key)
    for _ in range(ROWS // 2000):
        outbox.db.execute("select outbox.route(0)")
    if statistics != "say empty":
        outbox.db.execute("vacuum analyze")
    assert turn.take() == turn.take() == CLAIM
    assert 1000 <= turn.costs.pop("route") < 8 * 1000
    assert max(turn.costs.values()) < 8 * CLAIM, turn.costs


@pytest.mark.parametrize("analysed", [False, True])
def test_routing_reads_only_the_subscriptions_that_match(outbox, analysed):
    outbox.db.execute(
        "insert into outbox.subscriptions (url, event_types) "
        "select 'handler:h', array['type.' || n] from generate_series(1, 1000) n"
    )
    if analysed:
        outbox.db.execute("vacuum analyze")
    outbox.db.execute("select outbox.route(0)")  # their backfills, which find nothing
    outbox.db.execute(
        "insert into outbox.events (type, payload) "
        "select 'type.' || n, '1' from generate_series(1, 100) n"
    )
    turn = Turn(outbox)
    turn.measure("route", "select outbox.route(0)")
    assert outbox.count("outbox.pending") == 100
    assert turn.costs["route"] < 1000 + 8 * 100  # the finished backfills are read once more


def test_floors_keep_scans_off_the_rows_that_an_old_snapshot_preserves(outbox):
    outbox.subscribe("handler:h")
    outbox.connect().execute("set transaction isolation level repeatable read; select 1")
    fill(outbox, 20_000, "null")
    turn = Turn(outbox)
    for _ in range(19):
        assert turn.take(1000) == 1000
    turn.routing_floor = 19_001
    turn.floor = outbox.value("select date_part('epoch', now())")
    assert turn.take() == CLAIM
    assert max(turn.costs.values()) < 8000, turn.costs
    turn.floor = turn.routing_floor = 0
    turn.take()
    assert min(turn.costs["route"], turn.costs["claim"]) >= 19_000


def test_a_running_relay_keeps_its_floors_above_what_is_finished(outbox, receiver):
    outbox.subscribe()
    outbox.emit_many(range(100))
    relay = outbox.start(tick="100ms")
    outbox.wait_until_idle()
    finished_at = outbox.value("select date_part('epoch', now())")

    def floors_have_risen():
        outbox.emit_many(range(50))  # a lone event is claimed as it is routed, with no floor
        engine = relay._supervisor._engine
        claim_floor = engine._backlog.floor(1)
        return engine._sweeper.route_from > 100 and claim_floor > finished_at

    wait_until(floors_have_risen)
