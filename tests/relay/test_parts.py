"""The relay's small objects, which need no Postgres."""

import asyncio
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outbox_relay.destinations.contract import Result
from outbox_relay.relay.claiming.cursor import ClaimCursor
from outbox_relay.relay.sending.admission import Admission
from outbox_relay.relay.sending.batch_limit import BatchLimit
from outbox_relay.relay.sending.circuit import Circuit
from outbox_relay.relay.sending.rate_limit import RateLimit
from outbox_relay.relay.sending.slots import Slots, SlotUser
from outbox_relay.telemetry.stats import RecentRates

DONE, FAILED = Result("done"), Result("retry", error_code="X")


def test_a_circuit_trips_on_failures_in_a_row_and_stays_so_until_postgres_has_heard():
    circuit = Circuit(threshold=3)
    for result in (FAILED, FAILED, DONE, FAILED, FAILED):
        circuit.note(result)
    assert not circuit.is_tripped
    for result in (FAILED, DONE):
        circuit.note(result)
    assert circuit.is_tripped
    circuit.reset()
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
        slots.join(SlotUser("first"), "host", None, is_answering)
        assert len(fill(slots)) == most
        slots.join(SlotUser("second"), "host", None, False)
        assert [owner for owner, _ in fill(slots)] == ["second"]


def test_however_many_hang_an_endpoint_that_answers_gets_a_slot():
    slots = Slots(per_host=64, total=128)
    for number in range(5000):
        slots.join(SlotUser(number), f"host {number}", None, False)
    assert len(fill(slots)) == 120
    slots.join(SlotUser("well"), "host 1", None, True)
    assert {owner for owner, _ in fill(slots)} == {"well"}


@pytest.mark.parametrize("host", ["host", "another host"])
def test_however_many_are_busy_an_untried_endpoint_gets_a_slot(host):
    slots = Slots(per_host=2048, total=2048)
    for number in range(16):
        slots.join(SlotUser(number), "host", None, True)
    assert len(fill(slots)) > 2000
    slots.join(SlotUser("new"), host, None, False)
    assert [owner for owner, _ in fill(slots)] == ["new"]


@settings(max_examples=500)
@given(st.lists(st.tuples(st.integers(0, 7), st.sampled_from(["join", "leave", "finish"]))))
def test_no_order_of_steps_passes_a_limit_or_starves_an_idle_subscription(steps):
    slots, running = Slots(per_host=3, total=5), []
    users = [SlotUser(number) for number in range(8)]
    for number, step in steps:
        if step == "join":
            slots.join(users[number], f"host {number % 3}", None, number % 2 == 0)
        elif step == "leave":
            slots.leave(users[number])
        elif running:
            owner, host = running.pop(number % len(running))
            slots.release(users[owner], host)
        running += fill(slots)
        by_host = Counter(owner % 3 for owner, _ in running)
        assert len(running) <= 5
        assert max(by_host.values(), default=0) <= 3
        for user in users:
            has_room = len(running) < 5 and by_host[user.owner % 3] < 3
            assert user.waiting_in is None or user.used or not has_room
    for user in users:
        slots.leave(user)
    for owner, host in running:
        slots.release(users[owner], host)
    assert (slots._hosts, slots._total.doubtful) == ({}, 0)


def successes_until_it_grows(limit):
    size, count = limit.size, 0
    while limit.size == size:
        limit.note_success()
        count += 1
    return count


def test_a_batch_limit_halves_what_failed_and_tries_more_ever_more_rarely():
    limit = BatchLimit(100)
    for size in (60, 100):
        limit.halve(size)
    assert limit.size == 30
    for patience in (4, 20, 100, 100):
        assert (successes_until_it_grows(limit), limit.size) == (patience, 60)
        limit.halve(60)
    for _ in range(300):
        limit.note_success()
    limit.halve(100)
    assert (successes_until_it_grows(limit), limit.size) == (4, 100)


async def test_admission_stops_growing_while_answers_pile_up_and_never_for_hanging_requests():
    turned = asyncio.Event()
    admission = Admission(turned.set)

    async def turn(answers):
        """How the number of requests in flight changes, if there is always more to send."""
        ended = [admission.note_answer() for _ in range(answers)].count(False)
        started = max(0, admission.room)
        for _ in range(started):
            admission.note_start()
        admission.await_turn()
        await turned.wait()
        turned.clear()
        return started - ended

    assert all([await turn(answers=0) > 0 for _ in range(20)])
    assert [await turn(answers=30) for _ in range(30)][-1] == 0
    assert [await turn(answers=200) for _ in range(10)][-1] < 0
    assert [await turn(answers=0) for _ in range(20)][-1] > 0


@given(st.lists(st.floats(1, 8), min_size=1, max_size=60))
def test_a_steady_rate_reads_the_same_at_every_beat_and_an_old_one_is_forgotten(gaps):
    rates, now = RecentRates(0, [0]), 0
    for gap in gaps:
        now += gap
        assert rates.note(now, [20 * now]) == [pytest.approx(20)]
    assert rates.note(now + 61, [20 * now]) == [0]
