import json
import signal

import pytest

from outbox_relay.testing.postgres import free_port
from tests.support.outbox import Gate, data_of, hang, http, wait_until
from tests.support.sockets import Proxy, raw_server, read_request


def readiness(port):
    status, body = http(f"http://127.0.0.1:{port}/readyz")
    return status and (status, json.loads(body)["listening"])


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_the_relay_outlives_a_restart_and_health_says_so(own_server, receiver, mode):
    outbox, port = own_server, free_port()
    outbox.subscribe()
    relay = outbox.spawn(metrics_address=f"127.0.0.1:{port}", lease="2s")
    wait_until(lambda: readiness(port) == (200, True))
    outbox.server.stop(mode)
    wait_until(lambda: readiness(port) == (503, False))
    assert [http(f"http://127.0.0.1:{port}/{path}")[0] for path in ("healthz", "metrics")] == [
        200,
        200,
    ]
    outbox.server.start()
    outbox.db = outbox.connect(autocommit=True)
    outbox.emit("after")
    assert data_of(receiver.wait_for(1)) == ["after"]
    wait_until(lambda: readiness(port) == (200, True))
    assert relay.poll() is None


def test_a_crash_that_forgets_a_lease_does_not_let_two_replicas_hold_it(own_server, receiver):
    outbox = own_server
    receiver.respond = hang
    outbox.subscribe()
    relays = [outbox.spawn(lease="4s", tick="100ms") for _ in range(2)]
    outbox.emit()
    receiver.wait_for(1)
    for relay in relays:
        relay.send_signal(signal.SIGSTOP)
    outbox.server.stop("immediate")
    outbox.server.start()
    outbox.db = outbox.connect(autocommit=True)
    # Any other commit can take the claim to disk, so the crash alone may not have lost it.
    outbox.db.execute("update outbox.pending set lease = null, lease_until = null")
    for relay in relays:
        relay.send_signal(signal.SIGCONT)
    first, second = receiver.wait_for(2)
    assert second.received_at - first.received_at > 3.6


def test_a_silent_listener_is_noticed_and_replaced(outbox, receiver):
    proxy, port = Proxy(outbox, outbox.url), free_port()
    outbox.subscribe()
    outbox.spawn(listen_url=proxy.url, tick="1h", metrics_address=f"127.0.0.1:{port}")
    outbox.wait_until_asleep()
    proxy.silence()
    outbox.emit("unheard")
    assert data_of(receiver.wait_for(1)) == ["unheard"]
    wait_until(lambda: "LISTEN is working again" in outbox.log.read_text())
    assert readiness(port) == (200, True)


def test_silent_sockets_everywhere_are_replaced(outbox, receiver):
    proxy = Proxy(outbox, outbox.url)
    outbox.subscribe()
    outbox.spawn(database_url=proxy.url)
    outbox.wait_until_asleep()
    proxy.silence()
    outbox.emit()
    assert len(receiver.wait_for(1, timeout=40)) == 1


def test_without_listen_the_relay_says_so_and_polls(outbox, receiver):
    port = free_port()
    nowhere = f"postgresql://127.0.0.1:{free_port()}/x"
    outbox.spawn(listen_url=nowhere, tick="1h", metrics_address=f"127.0.0.1:{port}")
    wait_until(lambda: "LISTEN is not working" in outbox.log.read_text())
    outbox.subscribe()
    outbox.emit()
    receiver.wait_for(1)
    assert readiness(port) == (200, False)


@pytest.mark.parametrize("direct_listen", [False, True])
def test_through_pgbouncer(outbox, receiver, pgbouncer_url, direct_listen):
    outbox.db.execute("create table effects (payload text, n serial)")
    outbox.subscribe()
    outbox.subscribe("handler:work")
    urls = {"database_url": pgbouncer_url, "listen_url": outbox.url if direct_listen else None}
    outbox.spawn("--app", "tests.handlers.test_own_connection:app", tick="1h", **urls)
    for number in range(30):
        outbox.emit(number, key="k")
    assert data_of(receiver.wait_for(30)) == list(range(30))
    wait_until(lambda: outbox.count("effects") == 30)
    assert ("problem  listen" in outbox.cli("doctor", **urls).stdout) != direct_listen
    assert ("LISTEN is not working" in outbox.log.read_text()) != direct_listen


def test_idle_session_timeout_does_not_stop_it(outbox, receiver):
    name = outbox.value("select current_database()")
    outbox.subscribe()
    outbox.db.execute(f"alter database {name} set idle_session_timeout = '300ms'")
    outbox.spawn(tick="1h")
    for count in (1, 2):
        wait_until(lambda: outbox.count(f"pg_stat_activity where datname = '{name}'") <= 3)
        outbox.emit()
        receiver.wait_for(count)
    outbox.wait_until_idle()
    assert len(receiver.requests) == 2


def test_connections_left_on_a_read_only_server_are_discarded(own_server, receiver):
    outbox = own_server
    outbox.subscribe()
    relay = outbox.spawn(tick="100ms")
    pollers = "select pid from pg_stat_activity where starts_with(query, 'call outbox.poll')"
    stale = wait_until(lambda: outbox.rows(pollers))
    outbox.db.execute("set default_transaction_read_only = off")
    outbox.db.execute("alter system set default_transaction_read_only = on")
    outbox.db.execute("select pg_reload_conf()")
    wait_until(lambda: "read-only" in outbox.log.read_text())
    # An idle poll writes nothing, so it would never notice by itself.
    wait_until(lambda: set(stale).isdisjoint(outbox.rows("select pid from pg_stat_activity")))
    outbox.emit()
    outbox.db.execute("alter system reset default_transaction_read_only")
    outbox.db.execute("select pg_reload_conf()")
    receiver.wait_for(1)
    assert relay.poll() is None


def test_when_listen_itself_fails_the_relay_polls(outbox, receiver, own_server):
    own_server.server.stop()
    (own_server.server.data / "standby.signal").touch()  # a standby refuses the statement
    own_server.server.start()
    port = free_port()
    outbox.subscribe()
    standby = f"{own_server.url}?target_session_attrs=any"
    outbox.spawn(listen_url=standby, tick="1h", metrics_address=f"127.0.0.1:{port}")
    wait_until(lambda: "LISTEN during recovery" in outbox.log.read_text())
    outbox.emit()
    receiver.wait_for(1)
    assert readiness(port) == (200, False)


def test_a_saturated_relay_still_drains_its_notifications(own_server, receiver):
    outbox = own_server
    receiver.respond = gate = Gate()
    outbox.subscribe()
    outbox.emit_many(range(500))
    outbox.spawn(max_concurrent_deliveries=1, total_timeout="5m")
    receiver.wait_for(1)
    outbox.wait_until_asleep()
    outbox.db.execute(
        "select pg_notify('outbox', n || repeat('x', 7000)) from generate_series(1, 3000) n"
    )
    wait_until(lambda: outbox.value("select pg_notification_queue_usage()") < 0.0001)
    gate.open()


def test_sigterm_with_a_frozen_database_exits_in_bounded_time(outbox, receiver):
    proxy = Proxy(outbox, outbox.url)
    receiver.respond = gate = Gate()
    outbox.subscribe()
    outbox.emit_many(range(50))
    relay = outbox.spawn(database_url=proxy.url)
    receiver.wait_for(1)
    proxy.silent = True
    gate.open()
    relay.send_signal(signal.SIGTERM)
    assert relay.wait(15) == 0


def test_a_request_is_abandoned_before_a_lease_that_cannot_be_renewed_ends(outbox):
    proxy, abandoned_in_time = Proxy(outbox, outbox.url), []
    watcher = outbox.connect(autocommit=True)

    def watch(conn):
        read_request(conn)
        proxy.silent = True
        conn.recv(1)
        abandoned_in_time.extend(watcher.execute("select lease_until > now() from outbox.pending"))

    outbox.subscribe(f"http://127.0.0.1:{outbox.enter_context(raw_server(watch))}", timeout="5m")
    outbox.spawn(database_url=proxy.url, lease="6s")
    outbox.emit()
    assert wait_until(lambda: abandoned_in_time) == [(True,)]
    assert outbox.count("outbox.attempts") == 0
