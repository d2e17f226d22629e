"""The concurrency limit against simulated endpoints, on a simulated clock."""

import heapq
import itertools
import math
import random
from collections import deque
from types import SimpleNamespace

import pytest

from outbox_relay.relay.sending.concurrency import ConcurrencyLimit

TIMEOUT = 10


class Simulation:
    """An endless backlog, and an endpoint with `workers(now)` behind a queue, or with none."""

    def __init__(self, work, workers=lambda _: math.inf, *, refusal=None, replicas=1):
        self.work, self.workers, self.refusal = work, workers, refusal
        self.load = SimpleNamespace(lag=0, busy=0)
        self.limits = [ConcurrencyLimit() for _ in range(replicas)]
        for limit in self.limits:
            limit.configure(2048, TIMEOUT)
        self.now = self.held_until = 100.0
        self.busy = self.refused = self.timeouts = 0
        self.queue, self.answers, self.events, self.order = deque(), [], [], itertools.count()
        self.stray_error = lambda: False

    def run(self, seconds):
        """Returns the answers a second, and their mean time, over these seconds."""
        end, self.answers = self.now + seconds, []
        self.start_requests()
        while self.events and self.events[0][0] < end:
            self.now, _, action, arguments = heapq.heappop(self.events)
            action(*arguments)
            self.start_requests()
        self.now = end
        return len(self.answers) / seconds, sum(self.answers) / max(1, len(self.answers))

    def after(self, seconds, action, *arguments):
        heapq.heappush(self.events, (self.now + seconds, next(self.order), action, arguments))

    def start_requests(self):
        for limit in self.limits:
            while limit.in_flight < limit.limit and self.now >= self.held_until:
                request = limit, limit.start(self.now, more_waiting=True), self.now
                is_full = self.refusal is not None and self.busy >= self.workers(self.now)
                if is_full or self.stray_error():
                    self.after(0.001, self.refuse, *request)
                else:
                    self.queue.append(request)
                    self.serve()

    def serve(self):
        while self.queue and self.busy < self.workers(self.now):
            self.busy += 1
            self.after(self.work(), self.finish, self.queue.popleft())

    def finish(self, request):
        self.busy -= 1
        self.serve()
        self.after(2 * self.load.lag, self.answer, *request)

    def answer(self, limit, ticket, started):
        if (seconds := self.now - started) > TIMEOUT:
            self.timeouts += 1
            limit.timed_out(ticket, self.now, self.load)
        else:
            self.answers.append(seconds)
            limit.answered(ticket, seconds, self.now, self.load)

    def refuse(self, limit, ticket, _):
        self.refused += 1
        limit.refused(ticket, self.now, self.refusal or 0)
        self.held_until = self.now + (self.refusal or 0)
        self.after(self.refusal or 0, lambda: None)


def answer_times(shape, seed):
    pick = random.Random(seed)
    return {
        "steady": lambda: 0.25,
        "log-normal": lambda: pick.lognormvariate(math.log(0.25) - 0.5, 1),
        "now and then slow": lambda: 2 if pick.random() < 0.1 else 0.05,
    }[shape]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("shape", ["steady", "log-normal", "now and then slow"])
def test_it_reaches_the_ceiling_of_an_endpoint_that_never_queues(shape, seed):
    endpoint = Simulation(answer_times(shape, seed))
    endpoint.run(3 if shape == "steady" else 20)
    assert (endpoint.limits[0].limit, endpoint.limits[0].reason) == (2048, "its ceiling")


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize(("workers", "seconds"), [(2, 1), (8, 0.1), (100, 0.2)])
def test_it_fills_a_queueing_endpoint_and_nothing_times_out(workers, seconds, replicas):
    endpoint = Simulation(lambda: seconds, lambda _: workers, replicas=replicas)
    endpoint.run(10)
    rate, answer_time = endpoint.run(120)
    assert rate > 0.95 * workers / seconds
    # Replicas take one another's queue for the endpoint's own time, so there it is only bounded.
    assert answer_time < (5 * seconds if replicas == 1 else 0.7 * TIMEOUT)
    assert endpoint.timeouts == 0


@pytest.mark.parametrize(("retry_after", "most_refused"), [(1, 0.02), (0, 0.04)])
def test_it_stays_just_under_an_endpoint_that_refuses(retry_after, most_refused):
    endpoint = Simulation(lambda: 0.1, lambda _: 8, refusal=retry_after)
    rate, _ = endpoint.run(30)
    assert rate > 0.8 * 80
    assert endpoint.refused < most_refused * rate * 30


def test_it_follows_a_capacity_that_halves_and_returns():
    endpoint = Simulation(lambda: 0.1, lambda now: 20 if 130 < now < 160 else 40)
    _, before = endpoint.run(30)
    endpoint.run(10)
    assert max(before, endpoint.run(20)[1]) < 2 * 0.1
    endpoint.run(5)
    assert endpoint.run(5)[0] > 0.95 * 400


def test_an_endpoint_that_has_become_slower_for_good_gets_its_requests_back():
    endpoint = Simulation(lambda: 0.05 if endpoint.now < 101 else 0.4)
    endpoint.run(20)
    assert endpoint.limits[0].limit == 2048


def test_fewer_requests_that_are_no_quicker_end_the_slowing_down():
    endpoint = Simulation(lambda: 0.1 if endpoint.now < 105 else 2)
    endpoint.limits[0].configure(32, TIMEOUT)
    endpoint.run(15)
    assert endpoint.run(10)[0] > 0.9 * 32 / 2


@pytest.mark.parametrize(("wait", "is_lifted"), [(5, False), (50, False), (3600, True)])
def test_one_retry_after_is_soon_forgotten(wait, is_lifted):
    endpoint = Simulation(lambda: 0.1)
    (limit,) = endpoint.limits
    limit.refused(limit.start(endpoint.now, more_waiting=False), endpoint.now, wait)
    endpoint.now += 3 if is_lifted else wait
    endpoint.run(4)
    assert limit.limit == 2048


def test_an_endpoint_that_needs_most_of_its_time_out_still_gets_more():
    endpoint = Simulation(lambda: 7)
    endpoint.run(300)
    assert (endpoint.limits[0].limit > 50, endpoint.timeouts) == (True, 0)


def test_stray_errors_do_not_hold_it_down():
    endpoint, pick = Simulation(lambda: 0.25), random.Random(1)
    endpoint.stray_error = lambda: pick.random() < 0.01
    endpoint.run(30)
    assert endpoint.limits[0].limit > 200


def test_the_lag_of_our_own_loop_is_not_blamed_on_the_endpoint():
    endpoint = Simulation(lambda: 0.005, lambda _: 8)
    endpoint.run(1)
    endpoint.load.lag, endpoint.load.busy = 0.05, 1
    endpoint.run(10)
    assert 32 <= endpoint.limits[0].limit <= 128
    assert endpoint.limits[0].reason == "a busy relay"


def test_time_outs_that_come_together_halve_it_once_and_a_long_rest_starts_it_afresh():
    endpoint = Simulation(lambda: 0.1)
    endpoint.run(0.25)
    (limit,) = endpoint.limits
    tickets = [request[1] for *_, (request,) in endpoint.events]
    assert limit.limit == len(tickets) == 64
    for ticket in tickets:
        limit.timed_out(ticket, endpoint.now, endpoint.load)
    assert (limit.limit, limit.reason) == (32, "time-outs")
    limit.start(endpoint.now + 100, more_waiting=True)
    assert limit.limit == 4
