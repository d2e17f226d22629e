import os
import signal
from collections import Counter

import pytest
from psycopg.types.json import Json

from outbox_relay.testing.postgres import free_port
from tests.support.outbox import Gate, data_of, hang, http, wait_until
from tests.support.sockets import raw_server, read_request


@pytest.mark.slow
def test_three_replicas_share_100_000_events_with_no_repeat(outbox):
    ids, ports = Counter(), [free_port() for _ in range(3)]

    def count(conn):
        while request := read_request(conn):
            ids[request.partition(b"webhook-id: ")[2][:36]] += 1
            conn.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")

    outbox.subscribe(f"http://127.0.0.1:{outbox.enter_context(raw_server(count))}")
    for port in ports:
        outbox.spawn(metrics_address=f"127.0.0.1:{port}")
    outbox.db.execute(
        "insert into outbox.events (type, payload, key) "
        "select 'a', '1', nullif(mod(n, 2) * mod(n, 2000), 0) from generate_series(1, 100000) n"
    )
    wait_until(lambda: len(ids) == 100_000, 170)
    outbox.wait_until_idle()
    assert set(ids.values()) == {1}
    for port in ports:
        metrics = http(f"http://127.0.0.1:{port}/metrics")[1]
        assert float(metrics.partition('{outcome="delivered"} ')[2].split()[0]) > 5000


def test_a_killed_replicas_work_resumes_within_15_seconds_with_nothing_spent(outbox, receiver):
    receiver.respond = hang
    outbox.subscribe(max_in_flight=1, max_attempts=1)
    outbox.emit_many(range(3))
    victim = outbox.spawn()
    receiver.wait_for(1)
    outbox.spawn()
    receiver.respond = 200
    victim.kill()
    receiver.wait_for(2, timeout=15)
    outbox.wait_until_idle()
    assert outbox.rows("select status, attempts from outbox.deliveries") == [("delivered", 1)] * 3


def test_a_frozen_replica_changes_nothing_and_sends_nothing_when_it_thaws(outbox, receiver):
    receiver.respond = gate = Gate()
    outbox.subscribe(max_attempts=1)
    outbox.emit_many(range(6))
    frozen = outbox.spawn(lease="2s", max_concurrent_per_host=1)
    receiver.wait_for(1)
    assert outbox.count("outbox.pending where lease is not null") == 6
    frozen.send_signal(signal.SIGSTOP)
    receiver.respond = 200
    gate.open(500)
    outbox.deliver(tick="200ms")
    frozen.send_signal(signal.SIGCONT)
    outbox.emit("proof that it is awake")
    outbox.wait_until_idle()
    frozen.terminate()
    assert frozen.wait() == 0
    assert len(receiver.requests) == 1 + 6 + 1
    assert outbox.rows("select status, count(*) from outbox.attempts group by 1") == [(200, 7)]


def test_a_stale_settle_leaves_the_new_holder_alone(outbox, receiver):
    receiver.respond = gate = Gate()
    outbox.subscribe()
    outbox.emit_many(range(2), key=lambda _: "k")
    outbox.start()
    receiver.wait_for(1)
    for verdict in ("delivered", "retry", "dead", "released"):
        stale = {"event_seq": 1, "subscription": 1, "lease": 1, "verdict": verdict}
        outbox.rows("select outbox.apply_outcomes(%s)", Json([stale]))
        assert outbox.count("outbox.pending where event_seq = 1 and lease is not null") == 1
    gate.open()
    outbox.wait_until_idle()
    assert len(receiver.requests) == outbox.count("outbox.attempts") == 2


def test_a_receiver_slower_than_the_lease_gets_no_second_request(outbox, receiver):
    receiver.respond = gate = Gate()
    outbox.subscribe(timeout="1m")
    for _ in range(2):
        outbox.spawn(lease="3s", tick="100ms")
    outbox.emit("slow")
    receiver.wait_for(1)
    receiver.respond = 200
    first_end = outbox.value("select lease_until from outbox.pending")
    renewed_since = "select lease_until - interval '3s' > %s from outbox.pending"
    wait_until(lambda: outbox.value(renewed_since, first_end))
    outbox.emit("proof of a claim")
    receiver.wait_for(2)
    gate.open()
    outbox.wait_until_idle()
    assert data_of(receiver.requests) == ["slow", "proof of a claim"]


def test_sigterm_settles_what_is_in_flight_and_releases_the_rest(outbox, receiver):
    receiver.respond = gate = Gate()
    outbox.subscribe()
    outbox.emit_many(range(50))
    relay = outbox.spawn(max_concurrent_per_host=1)
    receiver.wait_for(1)
    relay.terminate()
    wait_until(lambda: outbox.count("outbox.pending where lease is not null") == 1)
    gate.open()
    assert relay.wait(15) == 0
    left = outbox.rows("select count(*), count(lease), max(attempts) from outbox.pending")
    assert (left, len(receiver.requests), outbox.count("outbox.relays")) == ([(49, 0, 0)], 1, 0)


def test_the_process_fails_loudly_when_a_part_of_it_dies(outbox):
    outbox.subscribe()
    relay = outbox.spawn()
    outbox.db.execute("drop procedure outbox.settle")
    outbox.emit()
    assert relay.wait(20) == 1
    assert "error: the database refused: procedure outbox.settle" in outbox.log.read_text()


def test_workers_drain_together_and_fail_together(outbox, receiver):
    outbox.subscribe()
    outbox.emit_many(range(500), key=lambda n: n % 50)
    outbox.ok("run", "--workers", "2", "--drain")
    assert len(receiver.requests) == outbox.count("outbox.attempts") == 500

    parent = outbox.spawn("--workers", "2", ready=False)
    wait_until(lambda: outbox.count("outbox.relays") == 2)
    os.kill(outbox.value("select min(pid) from outbox.relays"), signal.SIGKILL)
    assert parent.wait(20) == 1
    assert "a worker exited with status -9" in outbox.log.read_text()


def test_workers_stop_when_their_parent_is_killed(outbox):
    parent = outbox.spawn("--workers", "2", ready=False)
    wait_until(lambda: outbox.count("outbox.relays") == 2)
    parent.kill()
    wait_until(lambda: not outbox.count("outbox.relays"))


def test_a_url_changed_mid_flight_gets_the_later_attempts(outbox, receiver):
    receiver.respond = gate = Gate()
    outbox.subscribe("/old")
    outbox.emit_many(range(5))
    outbox.start(max_concurrent_per_host=1, tick="1h")
    receiver.wait_for(1)
    claimed = (
        f"outbox.pending where lease = {outbox.value('select min(lease) from outbox.pending')}"
    )
    assert outbox.count(claimed) == 5
    outbox.db.execute("update outbox.subscriptions set url = replace(url, 'old', 'new')")
    wait_until(lambda: outbox.count(claimed) == 1)
    receiver.respond = 200
    gate.open(500)
    outbox.wait_until_idle()
    assert [request.path for request in receiver.requests] == ["/old"] + ["/new"] * 5


def test_a_subscription_deleted_mid_flight_leaves_nothing(outbox, receiver):
    receiver.respond = gate = Gate()
    outbox.subscribe(max_attempts=1)
    outbox.emit_many(range(40), key=lambda n: n % 2)
    outbox.start()
    receiver.wait_for(2)
    outbox.db.execute("delete from outbox.subscriptions")
    gate.open(500)
    wait_until(lambda: not outbox.count("outbox.removals"))
    assert outbox.count("outbox.pending") == outbox.count("outbox.dead where open") == 0
    assert (outbox.admin.prune("0"), len(receiver.requests)) == (40, 2)
