"""What a running relay does with endpoints that are slow, weak or many."""

import asyncio
import errno
import gc
import resource
import sys
from itertools import count

import pytest
from aiohttp import web

from outbox_relay.admin.subscriptions import read_subscriptions
from outbox_relay.destinations.webhook import addresses
from outbox_relay.testing.postgres import free_port
from tests.relay.test_limits import Crowd
from tests.relay.test_plans import READ
from tests.support.outbox import Gate, data_of, http, wait_until
from tests.support.sockets import raw_server, read_request
from tests.support.tls import TlsReceiver


def refusal(seconds, status=429):
    return web.Response(status=status, headers={"Retry-After": str(seconds)})


def batches(receiver):
    return [[item["data"] for item in request.json] for request in receiver.requests]


def test_it_starts_with_a_few_requests_and_finds_that_a_slow_endpoint_takes_many(outbox, receiver):
    receiver.respond = gate = Gate()
    outbox.subscribe(name="s")
    outbox.emit_many(range(1200))
    outbox.start(metrics_address=f"127.0.0.1:{(port := free_port())}")
    receiver.wait_for(4)
    wait_until(lambda: outbox.admin.subscriptions.show("s")["concurrency"] == 4)
    assert len(receiver.requests) == 4
    receiver.respond = crowd = Crowd(0.5)
    gate.open()
    outbox.wait_until_idle(60)
    assert crowd.most >= 128
    wait_until(lambda: outbox.admin.status()["subscriptions"][0]["concurrency"] >= 128)
    assert "webhook_concurrency_limit{" in http(f"http://127.0.0.1:{port}/metrics")[1]


@pytest.mark.parametrize(
    ("tenants", "operators", "ceiling"), [(None, None, 64), (500, None, 64), (None, 80, 80)]
)
def test_a_self_service_subscription_stops_at_64_unless_an_operator_allows_more(
    outbox, receiver, tenants, operators, ceiling
):
    receiver.respond = crowd = Crowd(0.5)
    outbox.admin.event_types.publish("*")
    added = outbox.tenant("t").subscriptions.add(receiver.url, max_in_flight=tenants)
    if operators:
        outbox.admin.subscriptions.update(added["id"], max_in_flight=operators)
    outbox.emit_many(range(500), tenant="t")
    outbox.deliver()
    assert crowd.most == ceiling


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("lifted_by", ["retry", "resume"])
def test_retry_after_holds_the_subscription_on_every_replica_until_an_operator_says(
    outbox, receiver, status, lifted_by
):
    receiver.respond = lambda r: refusal(31536000, status) if r.path == "/" else 200
    outbox.admin.event_types.publish("*")
    theirs = outbox.tenant("t").subscriptions
    held = theirs.add(receiver.url)["id"]
    outbox.subscribe("/other", tenant="t")
    for _ in range(2):
        outbox.start(tick="50ms")
    outbox.emit("refused", tenant="t")
    wait_until(lambda: theirs.show(held)["held_until"])
    left = outbox.value("select date_part('epoch', max(until) - now()) from outbox.holds")
    assert 3500 < left <= 3600
    for shorten in (theirs.retry, theirs.resume):
        assert shorten(held)["held_until"]
    *_, last = outbox.emit_many(range(50), tenant="t")
    wait_until(lambda: outbox.count("outbox.attempts where status = 200") == 51)
    assert sum(request.path == "/" for request in receiver.requests) == 1
    assert "Retry-After" in outbox.admin.events.story(last)["deliveries"][0]["waiting"]
    assert "held by Retry-After" in outbox.ok("status")
    receiver.respond = 200
    getattr(outbox.admin.subscriptions, lifted_by)(held)
    outbox.wait_until_idle()


def test_retry_after_holds_other_replicas_while_the_subscriptions_row_is_locked(outbox, receiver):
    receiver.respond = lambda _: refusal(600)
    outbox.subscribe(name="shop")
    editor = outbox.connect()
    editor.execute("update outbox.subscriptions set description = 'not yet committed'")
    with outbox.running():
        outbox.emit("refused")
        wait_until(lambda: outbox.count("outbox.attempts where status = 429"))
        asked_until = outbox.admin.subscriptions.show("shop")["held_until"]
        outbox.emit("for another replica")
        outbox.wait_until_routed()
        assert outbox.claim() == []
        editor.commit()
    assert asked_until is not None
    assert outbox.admin.subscriptions.show("shop")["held_until"] == asked_until


@pytest.mark.parametrize("moves", [False, True])
def test_an_edit_during_the_request_drops_its_retry_after_only_for_a_new_url(
    outbox, receiver, moves
):
    gate = Gate()
    receiver.respond = lambda request: gate(request) if request.path == "/" else 200
    outbox.subscribe(name="shop")
    outbox.start()
    outbox.emit()
    receiver.wait_for(1)
    change = {"url": receiver.url + "/new"} if moves else {"timeout": "20s"}
    outbox.admin.subscriptions.update("shop", **change)
    gate.open(refusal(600))
    wait_until(lambda: outbox.count("outbox.attempts where status = 429"))
    shown = outbox.admin.subscriptions.show("shop")
    assert (shown["held_until"] is None, shown["consecutive_failures"]) == (moves, 0)


def test_status_counts_only_the_relay_that_serves_a_limited_subscription(outbox):
    outbox.subscribe(name="shop", max_in_flight=8)
    outbox.db.execute("""
        insert into outbox.relays (id, host, pid, version, handlers, listening, paces)
        select gen_random_uuid(), 'h', n, '0.2.0', '{}', true, '{"1": [8, "its ceiling"]}'
        from generate_series(1, 3) n;
        insert into outbox.throttles select 1, id, now() + '1 hour', '0' from outbox.relays limit 1
    """)
    assert outbox.admin.subscriptions.show("shop")["concurrency"] == 8


def test_an_endpoint_that_serves_a_few_at_a_time_gets_nothing_inside_its_wait(outbox, receiver):
    busy, refused_at = set(), []

    async def respond(request):
        if len(busy) >= 6:
            refused_at.append(request.received_at)
            return refusal(1)
        busy.add(id(request))
        await asyncio.sleep(0.3)
        busy.discard(id(request))
        return 200

    receiver.respond = respond
    outbox.subscribe()
    outbox.emit_many(range(120))
    outbox.deliver()
    first = refused_at[0]
    assert not [r for r in receiver.requests if first + 0.6 < r.received_at < first + 1]
    assert len(refused_at) <= 14
    assert outbox.count("outbox.dead") == 0


@pytest.mark.parametrize(("status", "max_attempts"), [(429, 1), (502, 5), (503, 5), (504, 5)])
def test_overload_never_splits_a_batch(outbox, receiver, status, max_attempts):
    receiver.respond = lambda _: status if len(receiver.requests) <= 3 else 200
    outbox.subscribe(batch_size=100, max_attempts=max_attempts)
    outbox.emit_many(range(40), key=lambda n: n % 2 or None)
    outbox.deliver()
    assert [sorted(batch) for batch in batches(receiver)] == [list(range(40))] * 4


def test_an_event_that_breaks_a_gateway_dies_alone(outbox, receiver):
    receiver.respond = lambda request: 502 if b'"bad"' in request.body else 200
    outbox.subscribe(batch_size=10, max_attempts=3)
    outbox.emit_many([1, "bad", 2])
    outbox.deliver()
    assert (outbox.count("outbox.dead"), len(batches(receiver))) == (1, 3 + 3)


def test_a_413_halves_the_batch_and_keeps_the_order(outbox, receiver):
    receiver.respond = lambda request: 413 if len(request.json) > 30 else 200
    outbox.subscribe(batch_size=100, max_attempts=1, retry_client_errors=False)
    outbox.emit_many(range(100), key=lambda _: "k")
    outbox.deliver()
    assert list(map(len, batches(receiver))) == [100, 50, 25, 25, 25, 25]
    assert [number for batch in batches(receiver)[2:] for number in batch] == list(range(100))


@pytest.mark.parametrize("rate_limit", ["null", "5"])
def test_probes_count_against_the_byte_budget(outbox, rate_limit):
    outbox.db.execute(
        "insert into outbox.subscriptions (url) "
        "select 'http://127.0.0.1:1' from generate_series(1, 40)"
    )
    outbox.emit("x" * 1_000_000)
    outbox.route()
    outbox.db.execute("update outbox.subscriptions set probe_at = now()")
    outbox.db.execute(f"update outbox.subscriptions set rate_limit = {rate_limit}")
    assert len(outbox.claim(subscriptions=range(1, 41), large_bytes=2_500_000)) == 3
    assert outbox.count("outbox.subscriptions where probes > 0") == 3


@pytest.mark.parametrize("hard_limit", [None, 300])
def test_a_low_limit_on_open_files_costs_no_attempt(outbox, hard_limit):
    def answer(conn):
        while read_request(conn):
            conn.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")

    # One server, but each of these names has connections of its own.
    port = outbox.enter_context(raw_server(answer))
    outbox.db.execute(
        "insert into outbox.subscriptions (url) "
        "select 'http://host-' || n || '.test:' || %s from generate_series(1, 450) n",
        [port],
    )
    outbox.emit_many(range(2))
    hard = hard_limit or resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    program = (
        f"import resource, socket; resource.setrlimit(resource.RLIMIT_NOFILE, (300, {hard})); "
        "real = socket.getaddrinfo; "
        "socket.getaddrinfo = lambda _, *a, **k: real('127.0.0.1', *a, **k); "
        "from outbox_relay.cli import main; main()"
    )
    assert outbox.launch(sys.executable, "-c", program, "run", "--drain").wait() == 0
    assert outbox.rows("select status, count(*) from outbox.attempts group by 1") == [(204, 900)]
    assert ("files may be open" in outbox.log.read_text()) == bool(hard_limit)


def test_a_shortage_of_files_here_is_not_charged_to_the_endpoint(outbox, receiver, monkeypatch):
    real, tries = addresses.refusal, count()

    def out_of_files_twice(*arguments):
        if next(tries) < 2:
            raise OSError(errno.EMFILE, "Too many open files")
        return real(*arguments)

    monkeypatch.setattr(addresses, "refusal", out_of_files_twice)  # just before a socket is made
    outbox.subscribe(max_attempts=1)
    outbox.emit(1)
    outbox.deliver()
    assert (data_of(receiver.requests), outbox.count("outbox.attempts"), next(tries)) == ([1], 1, 3)


def test_ever_new_pins_leave_no_sessions_behind(outbox):
    server = outbox.enter_context(TlsReceiver())
    outbox.subscribe(server.url, name="s", ca_pem=server.ca_pem, max_attempts=1)
    relay = outbox.start(failure_threshold=99)
    for number in range(1, 11):
        outbox.admin.subscriptions.update("s", pinned_cert_sha256=f"{number:064}")
        outbox.emit()
        wait_until(lambda n=number: outbox.count("outbox.dead") == n)
    gc.collect()
    transport = relay._supervisor._engine._destinations._kinds["webhook"]._transport
    assert len(transport._sessions) <= 2


def test_a_tenants_list_reads_none_of_another_tenants_queue(outbox):
    outbox.admin.event_types.publish("*")
    outbox.tenant("small").subscriptions.add("https://a.test")
    outbox.subscribe(tenant="large")
    outbox.emit_many(range(3), tenant="small", key=lambda _: "k")
    outbox.emit_many(range(5000), tenant="large")
    for _ in range(7):
        outbox.route()
    outbox.db.execute("analyze")
    with outbox.tenant("small")._access.session() as session, session.conn.transaction():
        assert read_subscriptions(session)[0]["pending"] == 3
        assert session.conn.execute(READ).fetchone()[0] < 50
