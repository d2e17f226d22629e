import asyncio
from itertools import pairwise

import pytest

from outbox_relay.testing import RecordingReceiver
from tests.support.outbox import Gate, wait_until
from tests.support.sockets import Proxy


class Crowd:
    """A responder that notes how many requests it has had at once."""

    def __init__(self, seconds):
        self.seconds, self.now, self.most = seconds, 0, 0

    async def __call__(self, _):
        self.now += 1
        self.most = max(self.most, self.now)
        await asyncio.sleep(self.seconds)
        self.now -= 1
        return 200


def test_a_rate_limit_holds_across_three_replicas(outbox, receiver):
    outbox.subscribe(rate_limit=10)
    for _ in range(3):
        outbox.spawn()
    for _ in range(31):
        outbox.emit()
    times = [request.received_at for request in receiver.wait_for(31)]
    assert times[-1] - times[0] > 2.8
    assert sorted(later - earlier for earlier, later in pairwise(times))[15] == pytest.approx(
        0.1, abs=0.02
    )


def test_a_rate_limit_passes_to_another_replica_with_its_spacing(outbox, receiver):
    outbox.subscribe(rate_limit=0.5)
    outbox.emit_many(range(2))
    with outbox.running():
        receiver.wait_for(1)
    outbox.start()
    first, second = receiver.wait_for(2, timeout=8)
    assert second.received_at - first.received_at > 1.9


def test_max_in_flight_holds_across_replicas(outbox, receiver):
    receiver.respond = crowd = Crowd(0.03)
    outbox.subscribe(max_in_flight=2)
    for _ in range(3):
        outbox.start()
    for _ in range(10):
        outbox.emit_many(range(6))
    outbox.wait_until_idle()
    assert (crowd.most, len(receiver.requests)) == (2, 60)


def test_a_host_gets_no_more_than_its_slots_and_waiting_is_no_time_out(outbox, receiver):
    receiver.respond = crowd = Crowd(0.1)
    for _ in range(6):
        outbox.subscribe(timeout="1s")
    outbox.emit_many(range(15))
    outbox.deliver(max_concurrent_per_host=5)
    assert crowd.most == 5
    assert outbox.rows("select error_code, count(*) from outbox.attempts group by 1") == [
        (None, 90)
    ]


def test_the_total_is_bounded_over_hosts(outbox, receiver):
    receiver.respond = crowd = Crowd(0.05)
    for _ in range(5):  # so that one responder, on one thread, sees them all
        outbox.subscribe(Proxy(outbox, receiver.url).url)
    outbox.emit_many(range(10))
    outbox.deliver(max_concurrent_deliveries=4)
    assert crowd.most == 4


@pytest.mark.parametrize(("hanging", "same_host"), [(1, True), (40, True), (20, False)])
def test_hanging_endpoints_delay_only_themselves(outbox, receiver, hanging, same_host):
    gate, hung = Gate(), set()

    def respond(request):
        if request.path == "/healthy":
            return 200
        hung.add(request.json["type"])
        return gate(request)

    receiver.respond = respond
    for number in range(hanging):
        server = receiver if same_host else outbox.enter_context(RecordingReceiver(respond))
        outbox.subscribe(f"{server.url}/hang", event_types=f"stuck.{number}")
    outbox.subscribe("/healthy", event_types="fine")
    outbox.start(total_timeout="5m")
    try:
        for number in range(hanging):
            outbox.emit_many(range(100), f"stuck.{number}")
            wait_until(lambda n=number: f"stuck.{n}" in hung)
        outbox.emit_many(range(200), "fine")
        wait_until(lambda: outbox.count("outbox.attempts") == 200)
    finally:
        gate.open()


def test_an_endpoint_that_starts_to_hang_leaves_room_and_gives_its_queue_back(outbox, receiver):
    gate = Gate()
    receiver.respond = lambda r: (
        gate(r) if r.path == "/turns" and len(receiver.requests) > 300 else 200
    )
    outbox.subscribe("/turns", event_types="many")
    outbox.subscribe("/healthy", event_types="fine")
    outbox.emit_many(range(3000), "many")
    outbox.start(total_timeout="5m", max_concurrent_per_host=32)
    try:
        receiver.wait_for(301)
        outbox.emit_many(range(50), "fine")
        wait_until(lambda: sum(r.path == "/healthy" for r in receiver.requests) == 50)
        wait_until(lambda: outbox.count("outbox.pending where lease is not null") < 100)
    finally:
        gate.open()


def test_hanging_on_large_payloads_holds_little_and_leaves_room(outbox, receiver):
    gate = Gate()
    receiver.respond = lambda request: gate(request) if request.path == "/hang" else 200
    for _ in range(8):
        outbox.subscribe("/hang", event_types="huge")
    outbox.subscribe("/healthy", event_types="large")
    outbox.emit_many(["x" * 8_000_000] * 3, "huge")
    outbox.start(total_timeout="5m")
    receiver.wait_for(8)
    outbox.emit("x" * 100_000, "large")
    assert receiver.wait_for(9)[8].path == "/healthy"
    assert outbox.count("outbox.pending where lease is not null and size > 1000000") == 8
    outbox.db.execute("delete from outbox.subscriptions")
    gate.open()


@pytest.mark.parametrize("new_limit", [None, 100])
def test_a_loosened_rate_limit_applies_at_once(outbox, receiver, new_limit):
    outbox.subscribe(name="s", rate_limit=0.001)
    outbox.emit_many(range(5))
    outbox.start()
    receiver.wait_for(1)
    outbox.admin.subscriptions.update("s", rate_limit=new_limit)
    assert len(receiver.wait_for(5)) == 5
