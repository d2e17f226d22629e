"""No burst, filter, lock or backfill makes routing slow for everybody else."""

import json
import random

import pytest
from psycopg.types.json import Json

from tests.relay.test_plans import Turn
from tests.support.outbox import data_of, wait_until

BURST = 12_000


def burst(outbox, count=BURST, type="'burst'", tenant="null", key="null", payload="'1'"):
    outbox.db.execute(
        f"insert into outbox.events (type, tenant, key, payload) select {type}, {tenant}, {key}, "
        f"{payload} from generate_series(1, {count}) n"
    )


def subscribe_many(outbox, count, filter="null", tenant="'*'", types="null", start="null"):
    outbox.db.execute(
        "insert into outbox.subscriptions (url, filter, tenant, event_types, starting_seq) "
        f"select 'handler:h', {filter}, {tenant}, {types}, {start} "
        f"from generate_series(1, {count}) n"
    )


def rows_read_by_a_pass(outbox):
    turn = Turn(outbox)
    turn.measure("route", "select outbox.route(0)")
    return turn.costs["route"]


def route_all(outbox):
    while outbox.value("select (outbox.route(0)).busy"):
        pass


def poll(outbox):
    """Routes and claims. Returns the numbers of the claimed events."""
    want = {"subscription": 1, "count": 10, "bytes": 10**6, "floor": 0}
    request = {"token": 1, "lease": "1h", "size_cap": 10**6, "abilities": ["webhook"]}
    request |= {"wants": [want], "large_bytes": 0, "routing_floor": 0}
    claimed = outbox.rows("call outbox.poll(%s)", Json(request))[0][1]
    return [row[0] for row in json.loads(claimed or "[]")]


def is_queued(outbox, event_id):
    return outbox.count(f"outbox.pending where event_id = '{event_id}'") > 0


@pytest.mark.parametrize("key", ["null", "'k'"])
@pytest.mark.parametrize(
    ("type", "tenant", "other_type", "other_tenant"),
    [
        ("'a'", "'t'", "a", "u"),
        ("'a'", "null", "b", None),
        ("'a'", "n", "b", "u"),
        ("'a' || mod(n, 200)", "'t'", "a7", "u"),
        ("'a' || n / 3000", "mod(n, 3)", "a1", "u"),
    ],
)
def test_an_event_behind_a_burst_is_routed_in_the_first_pass(
    outbox, key, type, tenant, other_type, other_tenant
):
    subscribe_many(outbox, 1)
    outbox.db.execute("vacuum analyze")
    burst(outbox, type=type, tenant=tenant, key=key)
    other = outbox.emit(type=other_type, tenant=other_tenant, key="k" if other_tenant else "l")
    burst(outbox, type=type, tenant=tenant, key=key)
    assert rows_read_by_a_pass(outbox) < BURST
    assert is_queued(outbox, other)


def test_a_burst_with_a_wide_fan_out_leaves_room_for_others(outbox):
    subscribe_many(outbox, 300, types="'{burst}'")
    subscribe_many(outbox, 1, types="'{other}'")
    burst(outbox, 500)
    other = outbox.emit(type="other")
    outbox.route()
    assert is_queued(outbox, other)


def test_an_event_takes_the_earlier_ones_of_its_key_along(outbox):
    subscribe_many(outbox, 1)
    burst(outbox, key="mod(n, 2000)")
    other = outbox.emit(type="other", key=1999)
    outbox.route()
    assert is_queued(outbox, other)
    assert outbox.count("outbox.pending where lane = ' 1999'") == BURST // 2000 + 1


def test_no_key_overtakes_events_that_version_1_left_unrouted(outbox):
    subscribe_many(outbox, 1)
    burst(outbox, 3000, key="n")
    outbox.db.execute("update outbox.unrouted set flow = null, lane_hash = null")
    keyed, free = outbox.emit(type="other", key=3000), outbox.emit(type="other")
    outbox.route()
    assert (is_queued(outbox, keyed), is_queued(outbox, free)) == (False, True)


@pytest.mark.parametrize("seed", range(4))
def test_overtaking_keeps_every_key_in_order_and_loses_nothing(outbox, seed):
    pick = random.Random(seed)
    outbox.db.execute("select setseed(%s)", [seed / 10])
    subscribe_many(outbox, 1)
    subscribe_many(outbox, 8, types="'{t0}'")  # so that passes are cut short
    for round in range(8):
        types, tenants, keys = (pick.choice([1, 3, most]) for most in (300, 40, 900))
        burst(
            outbox,
            pick.choice([5, 1500, 2500]),
            type=f"'t' || floor(random() * {types})",
            tenant=f"nullif(floor(random() * {tenants}), 0)",
            key=f"nullif(floor(random() * {keys + 1}), 0)",
        )
        if round == 4:
            subscribe_many(outbox, 1, start="0")
        if pick.random() < 0.5:
            outbox.route()
    route_all(outbox)
    for number in (1, 10):
        queued = outbox.count(f"outbox.pending where subscription = {number}")
        assert queued == outbox.count("outbox.events")
    assert not outbox.count(
        "(select event_seq < lag(event_seq) over "
        "(partition by subscription, lane order by position)"
        " as early from outbox.pending where lane is not null) lanes where early"
    )
    assert outbox.count(
        "(select event_seq < lag(event_seq) over (order by position) as overtaken "
        "from outbox.pending where subscription = 1) queue where overtaken"
    )


@pytest.mark.parametrize(
    "shape",
    ['{"shop": N}', '{"region": "eu", "shop": N}', '{"a": {"b": "N"}}', '{"a": [{"b": [0, N]}]}'],
)
def test_an_event_is_tried_only_against_the_filters_that_share_a_value(outbox, shape):
    document = f"replace('{shape}', 'N', n::text)"
    subscribe_many(outbox, 1000, filter=f"{document}::jsonb")
    route_all(outbox)
    outbox.route()
    burst(outbox, 50, payload=f"{document}::json")
    assert rows_read_by_a_pass(outbox) < 20 * 50
    route_all(outbox)
    pairs = outbox.rows("select event_seq, subscription from outbox.pending order by 1")
    assert pairs == [(n, n) for n in range(1, 51)]


def any_json(pick, depth):
    kind = pick.choice(["scalar", "object", "array"]) if depth else "scalar"
    if kind == "object":
        return any_object(pick, depth)
    if kind == "array":
        return [any_json(pick, depth - 1) for _ in range(pick.randrange(3))]
    return pick.choice([1, 1.0, 0, "1", "é", True, None])


def any_object(pick, depth):
    keys = pick.sample(["a", "b", 'q"\\\n$.*é', "", "long" * 700], pick.randrange(3))
    return {key: any_json(pick, depth - 1) for key in keys}


@pytest.mark.parametrize("seed", range(3))
def test_indexed_filters_agree_with_containment(outbox, seed):
    pick = random.Random(seed)
    filters = [any_object(pick, 3) for _ in range(150)]
    subscribe_many(outbox, 150, filter="""'{"replaced": 1}'""", types="'{a.*,a.b}'")
    for number, filter in enumerate(filters, 1):
        change = "update outbox.subscriptions set filter = %s where number = %s"
        outbox.db.execute(change, [Json(filter), number])
    payloads = [any_json(pick, 4) for _ in range(100)]
    outbox.emit_many([*payloads, *(any_object(pick, 3) | each for each in filters)], "a.b")
    route_all(outbox)
    expected = outbox.rows(
        "select seq, number from outbox.events, outbox.subscriptions "
        "where (payload::jsonb @> filter) is not false order by 1, 2"
    )
    assert len(expected) >= len(filters)
    assert (
        outbox.rows("select event_seq, subscription from outbox.pending order by 1, 2") == expected
    )


def test_a_large_event_is_not_copied_for_each_filter(outbox):
    subscribe_many(outbox, 1000, filter="jsonb_build_object('k' || mod(n, 500), n)")
    outbox.emit({"k7": 7, "text": "x" * 6_000_000})
    outbox.db.execute("set temp_file_limit = '20MB'; set statement_timeout = '5s'")
    route_all(outbox)
    assert outbox.rows("select subscription from outbox.pending") == [(7,)]


def test_events_that_are_slow_to_filter_are_spread_over_passes(outbox):
    subscribe_many(outbox, 1, filter="""'{"shop": 1}'""")
    slow = """('{"shop": 1, "items": [' || repeat('1,', 50000) || '1]}')::json"""
    burst(outbox, 150, payload=slow)
    outbox.route()
    assert 0 < outbox.count("outbox.pending") < 150
    route_all(outbox)
    assert outbox.count("outbox.pending") == 150


def test_a_pass_does_not_list_the_subscriptions_of_events_that_it_will_not_reach(outbox):
    subscribe_many(outbox, 1000)
    route_all(outbox)
    burst(outbox, 300, tenant="n")
    assert rows_read_by_a_pass(outbox) < 30_000
    assert outbox.count("outbox.pending") >= 5000


@pytest.mark.parametrize("lock", ["lock_routing()", "lock_lanes(true)", "lock_lanes(false)"])
def test_a_poll_claims_while_routing_is_locked_out(outbox, lock):
    outbox.subscribe()
    outbox.emit("routed")
    outbox.route()
    outbox.emit("unrouted", key="k")
    holder = outbox.connect()
    holder.execute(f"select outbox.{lock}")
    outbox.db.execute("set statement_timeout = '5s'")
    assert poll(outbox) == [1]
    assert outbox.value("select (outbox.route(0)).busy")
    holder.rollback()
    assert poll(outbox) == [2]


def test_a_relay_routes_as_soon_as_the_lock_is_free(outbox, receiver):
    outbox.subscribe()
    outbox.emit("routed")
    outbox.route()
    outbox.start(tick="1h")
    receiver.wait_for(1)
    holder = outbox.connect()
    holder.execute("select outbox.lock_routing()")
    outbox.emit("unrouted")
    polls = set()
    locked_out = "select query_start from pg_stat_activity where %s = any(pg_blocking_pids(pid))"
    # More than a relay makes before it sleeps, if it takes them for quiet ones.
    wait_until(
        lambda: polls.update(outbox.rows(locked_out, holder.info.backend_pid)) or len(polls) >= 10
    )
    holder.rollback()
    assert data_of(receiver.wait_for(2)) == ["routed", "unrouted"]


def test_repeated_backfills_become_one(outbox):
    burst(outbox, 5000)
    route_all(outbox)
    subscription = outbox.subscribe()
    for _ in range(20):
        outbox.admin.subscriptions.update(subscription["id"], starting_seq=0)
    outbox.route()
    assert outbox.count("outbox.backfills") == 1
    route_all(outbox)
    assert outbox.count("outbox.pending") == 5000


def test_a_tenants_backfill_reads_only_its_events(outbox):
    burst(outbox, 5000, tenant="mod(n, 500)")
    route_all(outbox)
    outbox.db.execute("vacuum analyze")
    subscribe_many(outbox, 1, tenant="'7'", start="0")
    assert rows_read_by_a_pass(outbox) < 200
    assert (outbox.count("outbox.pending"), outbox.count("outbox.backfills")) == (10, 0)


@pytest.mark.parametrize(("tenant", "kept"), [("'1'", [1]), ("null", [3]), ("'*'", [1, 2, 3])])
def test_a_backfill_keeps_only_its_own_events_from_pruning(outbox, tenant, kept):
    burst(outbox, 3, tenant="nullif(n, 3)")
    route_all(outbox)
    subscribe_many(outbox, 1, tenant=tenant, start="0")
    outbox.db.execute("call outbox.prune('0', 0)")
    assert outbox.rows("select seq from outbox.events order by 1") == [(seq,) for seq in kept]


def test_a_pass_reads_few_of_many_waiting_backfills(outbox):
    burst(outbox, 10, tenant="n")
    route_all(outbox)
    subscribe_many(outbox, 3000, tenant="n", start="1")
    assert rows_read_by_a_pass(outbox) < 1500
    route_all(outbox)
    assert outbox.count("outbox.pending") == 10
