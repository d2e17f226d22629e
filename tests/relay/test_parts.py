"""The relay's small objects, which need neither Postgres nor a clock."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outbox_relay.destinations.contract import Result
from outbox_relay.relay.claiming.cursor import ClaimCursor
from outbox_relay.relay.sending.circuit import Circuit
from outbox_relay.relay.sending.rate_limit import RateLimit
from outbox_relay.relay.sending.slots import Share, Slots

DONE, FAILED = Result("done"), Result("retry", error_code="X")


def test_a_circuit_trips_on_failures_in_a_row_and_stays_so_until_postgres_has_heard():
    circuit = Circuit(threshold=3)
    for result in (FAILED, FAILED, DONE, FAILED, FAILED):
        circuit.note(result)
    assert not circuit.is_tripped
    for result in (FAILED, DONE):
        circuit.note(result)
    assert circuit.is_tripped
    circuit.hand_over()
    assert not circuit.is_tripped
    circuit.note(Result("gone", error_code="X"))
    assert circuit.is_tripped


@pytest.mark.parametrize("rate", [0.5, 10, 5000])
def test_a_rate_limit_is_met_even_though_timers_run_late(rate):
    limit, now, starts = RateLimit(), 100.0, 0
    limit.change(rate, now)
    while now < 110:
        if wait := limit.wait(now):
            now += wait + 0.001
        else:
            limit.note_start(now)
            starts += 1
    assert 0.98 * 10 * rate <= starts <= 1.001 * 10 * rate + 1


def test_idle_time_earns_no_burst_and_a_looser_limit_applies_at_once():
    limit = RateLimit()
    limit.change(0.01, 0)
    limit.note_start(5000)
    assert limit.wait(5001) == 99
    limit.change(1, 5001)
    assert limit.wait(5001) == 1


def test_a_cursor_advances_only_if_nothing_lowered_it_during_the_claim():
    cursor = ClaimCursor()
    assert cursor.floor == 0
    cursor.advance(claimed_from=None, to=50)
    cursor.advance(claimed_from=50, to=60)
    cursor.lower(70)
    assert cursor.floor == 60
    cursor.lower(10)
    cursor.advance(claimed_from=60, to=80)
    assert cursor.floor == 10


def fill(slots):
    return list(iter(slots.acquire, None))


def test_one_subscription_leaves_room_and_one_that_may_hang_leaves_more():
    for is_answering, most in ((True, 32), (False, 10)):
        slots = Slots(per_host=40, total=1000)
        slots.join(Share("first", is_answering), "host")
        assert len(fill(slots)) == most
        slots.join(Share("second"), "host")
        assert [owner for owner, _ in fill(slots)] == ["second"]


@given(st.lists(st.tuples(st.integers(0, 7), st.sampled_from(["join", "leave", "finish"]))))
def test_no_order_of_steps_passes_a_limit_or_starves_an_idle_subscription(steps):
    slots, running = Slots(per_host=5, total=8), []
    shares = [Share(number, is_answering=number % 2 == 0) for number in range(8)]
    for number, step in steps:
        if step == "join":
            slots.join(shares[number], f"host {number % 3}")
        elif step == "leave":
            slots.leave(shares[number])
        elif running:
            owner, host = running.pop(number % len(running))
            slots.release(shares[owner], host)
        running += fill(slots)
        by_host = Counter(owner % 3 for owner, _ in running)
        assert len(running) <= 8
        assert max(by_host.values(), default=0) <= 5
        for share in shares:
            has_room = len(running) < 8 and by_host[share.owner % 3] < 5
            assert not (share.waiting_at and has_room and not share.in_flight)
