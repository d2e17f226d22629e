import json
import random
from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web

from outbox_relay import Admin, InvalidInput, NotFound, Relay
from outbox_relay.testing.postgres import free_port
from tests.relay.test_plans import READ
from tests.support.outbox import Gate, data_of, http, wait_until

LATER = datetime.now(UTC) + timedelta(days=1)


def test_any_filter_and_page_size_agrees_with_the_view(outbox, receiver):
    choose = random.Random(7).choice
    outbox.admin.event_types.publish("a.*")
    receiver.respond = lambda request: 500 if request.json["data"] % 3 == 0 else 200
    outbox.subscribe(name="dies", tenant="*", max_attempts=1)
    outbox.subscribe(name="retries", tenant="t", retry_schedule="300d", ordered=False)
    outbox.subscribe(name="paused", active=False)
    outbox.tenant("t").subscriptions.add(receiver.url, name="own", max_attempts=1)
    for n in range(40):
        outbox.emit(n, choose(["a.x", "a.y", "b"]), tenant=choose(["t", "t", None]))
    outbox.ok("run", "--drain", failure_threshold=1000)
    letters = [letter["id"] for letter in outbox.admin.dead_letters.list()]
    outbox.admin.dead_letters.discard(letters[::3])
    outbox.admin.dead_letters.replay(letters[1::3])
    outbox.admin.events.replay(type="a.y", subscription="own")
    everything = outbox.rows(
        "select e.id, s.name, e.type, d.status, d.attempts from outbox.deliveries d "
        "join outbox.events e on e.id = event_id "
        "join outbox.subscriptions s on s.id = subscription_id order by seq desc, number desc"
    )
    assert {row[3] for row in everything} == {"pending", "delivered", "failed", "discarded"}
    with outbox.connect() as conn:
        for _ in range(60):
            tenant = choose([{}, {}, {"tenant": "t"}])
            name = choose(
                [None, "own"] if tenant else [None, None, "dies", "retries", "paused", "own"]
            )
            status = choose([None, "pending", "retrying", "delivered", "failed", "discarded"])
            kind, since = choose([None, "a.*", "a.y", "b"]), choose([None, "1h"])
            wanted = [
                (id, to)
                for id, to, type, state, attempts in everything
                if to == (name or ("own" if tenant else to))
                and type.startswith((kind or "").rstrip("*"))
                and status in (None, state, state == "pending" and attempts and "retrying")
            ]
            admin, found, cursor = Admin(connection=conn, **tenant), [], None
            given = {"subscription": name, "status": status, "type": kind, "since": since}
            while page := admin.deliveries.list(**given, cursor=cursor, limit=choose([7, 50])):
                found, cursor = found + page, page[-1]["cursor"]
            assert [(row["event_id"], row["subscription_name"]) for row in found] == wanted, given
            if name or status:
                events = [event["id"] for event in admin.events.search(**given, limit=100)]
                assert events == list(dict.fromkeys(id for id, _ in wanted)), given
    assert outbox.admin.deliveries.list(until="1h") == outbox.admin.events.search(until="1h") == []


def test_show_has_the_request_that_was_sent_without_its_secrets(outbox, receiver):
    receiver.respond = lambda _: web.Response(status=500, text="locked")
    url = receiver.url.replace("//", "//me:hush@") + "/in"
    outbox.subscribe(url, name="s", headers={"X-Key": "hush"}, body_signature="hex", max_attempts=2)
    event_id = outbox.emit({"id": 1}, key="k", metadata={"a": "b"})
    outbox.deliver()
    shown, sent = (
        Admin(database_url=outbox.url).deliveries.show(event_id, "s"),
        receiver.requests[-1],
    )
    assert shown["request"]["body"].encode() == sent.body
    differing = {n: v for n, v in shown["request"]["headers"].items() if sent.headers[n] != v}
    assert set(differing.values()) == {"***"}
    assert {
        "Authorization",
        "X-Key",
        "webhook-signature",
        "X-Webhook-Signature",
    } <= differing.keys()
    assert [attempt["response"] for attempt in shown["history"]] == ["locked"] * 2
    printed = outbox.ok("delivery", "show", event_id, "s")
    assert ("X-Key: ***" in printed, "attempt 2" in printed, "hush" in printed) == (
        True,
        True,
        False,
    )
    recent = outbox.admin.deliveries.recent("s")
    assert (recent["attempts"], recent["failed"], recent["median_seconds"] > 0) == (2, 2, True)
    outbox.subscribe(name="later")
    with pytest.raises(NotFound, match="no delivery to that"):
        outbox.admin.deliveries.show(event_id, "later")


def test_resend_makes_it_due_whatever_became_of_it_and_says_what_still_holds_it(outbox, receiver):
    outbox.subscribe(name="s", max_attempts=2, retry_schedule="300d", retry_client_errors=False)
    receiver.respond = lambda request: request.json["data"]
    done, dead, waiting, behind = outbox.emit_many(
        [200, 400, 500, 201], key=lambda s: "k" if s in (500, 201) else None
    )
    scheduled = outbox.emit(200, deliver_at=LATER)
    outbox.ok("run", "--drain")
    resend = outbox.admin.deliveries.resend
    with outbox.running():
        assert resend(behind, "s")["waiting"] == f"behind event {waiting} of the same key"
        assert resend(scheduled, "s")["waiting"] == "its deliver_at has not come"
    outbox.admin.subscriptions.pause("s")
    receiver.respond = 200
    receiver.requests.clear()
    assert "the subscription is paused" in outbox.ok("delivery", "resend", dead, "s")
    assert (
        json.loads(outbox.ok("delivery", "resend", done, "s", "--new-id", "--json"))["status"]
        == "pending"
    )
    outbox.admin.subscriptions.resume("s")
    outbox.db.execute("delete from outbox.hastenings")  # which would make the retry due by itself
    with outbox.connect() as conn:
        Admin(connection=conn).deliveries.resend(waiting, "s", new_id=True)
    outbox.start()
    requests = receiver.wait_for(4)
    assert sorted(data_of(requests)) == [200, 201, 400, 500]
    assert {r.headers["webhook-id"] for r in requests} & {*map(str, (done, dead, waiting))} == {
        str(dead)
    }
    wait_until(lambda: outbox.admin.deliveries.show(dead, "s")["status"] == "delivered")
    assert [a["is_replay"] for a in outbox.admin.deliveries.show(dead, "s")["history"]] == [
        False,
        True,
    ]


def test_a_handler_that_has_run_is_not_run_again_by_mistake(outbox):
    relay = Relay()

    @relay.handler("h", types=["*"])
    async def handle(conn, event):
        pass

    event_id = outbox.emit()
    outbox.deliver(relay)
    assert outbox.admin.deliveries.show(event_id, "h")["request"] is None
    with pytest.raises(InvalidInput, match="only with a new id"):
        outbox.admin.deliveries.resend(event_id, "h")


def test_what_is_abandoned_is_named_then_expires_and_can_be_recovered(outbox, receiver):
    outbox.admin.event_types.publish("*")
    receiver.respond = 410
    theirs = outbox.tenant("t").subscriptions.add(receiver.url, name="theirs")
    outbox.subscribe("/ours", name="ours", tenant="t", active=False)
    outbox.subscribe("/brief", name="brief", tenant="t", active=False, expire_after="1h")
    outbox.emit_many(range(2500), key=lambda _: "one key", tenant="t")
    outbox.emit("scheduled", tenant="t", deliver_at=LATER)
    with outbox.running():
        outbox.wait_until_routed()
        wait_until(lambda: outbox.health(theirs) == "disabled")
    outbox.db.execute("update outbox.pending set queued_at = now() - '8d'::interval")
    outbox.db.execute("update outbox.pending set due = queued_at where due < now() + '1h'")
    outbox.emit("fresh", tenant="t")
    findings = [f["detail"] for f in outbox.admin.doctor() if f["check"] == "abandoned"]
    assert "theirs of t is disabled, and its queue of 8d holds back pruning" in findings

    def pending():
        return [row["pending"] for row in outbox.admin.subscriptions.list()]

    port = free_port()
    with outbox.running(metrics_address=f"127.0.0.1:{port}"):
        wait_until(lambda: pending() == [2502, 2502, 2])
        metrics = http(f"http://127.0.0.1:{port}/metrics")[1]
    assert f'webhook_abandoned_seconds{{subscriber="{theirs["id"]}"}} 691' in metrics
    with outbox.running(self_service_expire_after="7d"):
        wait_until(lambda: pending() == [2, 2502, 2])
    (newest,) = outbox.tenant("t").deliveries.list(status="discarded", limit=1)
    assert newest["error_code"] == "EXPIRED"

    recover = ["subscription", "recover", "theirs", "--since", "1h"]
    assert outbox.ok(*recover, "--dry-run") == "Would resend 2,500 deliveries.\n"
    assert json.loads(outbox.ok(*recover, "--json"))["count"] == 2500
    receiver.respond = 200
    receiver.requests.clear()
    outbox.start(self_service_expire_after="7d")
    assert [n for n in data_of(receiver.wait_for(30)) if n != "fresh"][:20] == [*range(20)]


def test_an_old_dead_letter_expires_and_frees_its_key(outbox, receiver):
    receiver.respond = lambda request: request.json["data"]
    outbox.subscribe(name="s", max_attempts=1, hold_on_dead_letter=True, expire_after="1h")
    outbox.emit_many([500, 200], key=lambda _: "k")
    outbox.deliver()
    outbox.db.execute("update outbox.dead set created_at = now() - interval '2h'")
    outbox.start()
    assert data_of(receiver.wait_for(2)) == [500, 200]
    (expired,) = outbox.admin.deliveries.list(status="discarded")
    assert expired["last_error"].startswith("expired as a dead letter: HTTP 500")


def test_a_small_tenants_log_reads_few_rows_of_a_large_ones(outbox):
    outbox.admin.event_types.publish("*")
    for name in ("small", "large"):
        outbox.tenant(name).subscriptions.add("http://a.test", name=name)
    outbox.db.execute("""
        insert into outbox.events (type, payload, tenant)
        select 'a', '1', case when n <= 10 then 'small' else 'large' end
        from generate_series(1, 20000) n;
        insert into outbox.attempt_log (event_seq, finished_at, subscription, attempt, seconds)
        select seq, now(), 1 + (seq > 10)::integer, 1, 0 from outbox.events;
        insert into outbox.dead (event_seq, subscription, attempts, error_code, discarded_at)
        select seq, 2, 1, 'EXPIRED', case when seq > 9000 then now() end
        from outbox.events where seq > 10
    """)
    outbox.db.execute("delete from outbox.unrouted")
    outbox.db.execute("vacuum analyze")
    with outbox.db.transaction():
        small, before = Admin(connection=outbox.db, tenant="small"), outbox.value(READ)
        assert len(small.deliveries.list()) == len(small.events.search(subscription="small")) == 10
        assert small.deliveries.list(status="failed") == small.dead_letters.list() == []
        assert small.deliveries.recent("small")["attempts"] == 10
        assert small.subscriptions.recover("small", since="1h", dry_run=True) == 0
        assert outbox.value(READ) - before < 1000


@pytest.mark.parametrize("is_in_flight", [False, True])
def test_recovered_deliveries_go_ahead_of_those_that_wait(outbox, receiver, is_in_flight):
    outbox.subscribe(name="s", max_attempts=1)
    receiver.respond = 500
    outbox.emit_many([1, 2], key=lambda _: "k")
    outbox.deliver()
    outbox.emit_many([3, 4], key=lambda _: "k")
    outbox.route()
    receiver.requests.clear()
    receiver.respond = gate = Gate()
    if is_in_flight:
        outbox.start()
        receiver.wait_for(1)
    assert outbox.admin.subscriptions.recover("s", since="1h") == 2
    assert outbox.violations() == []
    gate.open()
    outbox.deliver()
    assert data_of(receiver.requests) == ([3, 1, 2, 4] if is_in_flight else [1, 2, 3, 4])


def test_nothing_is_sent_until_all_of_a_recovery_is_queued(outbox, receiver):
    outbox.admin.event_types.publish("*")
    outbox.tenant("t").subscriptions.add(receiver.url, name="s")
    outbox.emit_many([[key, "old"] for key in range(250)], key=lambda p: p[0], tenant="t")
    outbox.route()
    outbox.db.execute("update outbox.pending set queued_at = now() - interval '2h'")
    outbox.db.execute("call outbox.expire('1h', 0)")
    outbox.emit_many([[key, "new"] for key in range(250)], key=lambda p: p[0], tenant="t")
    outbox.route()
    with outbox.db.transaction():
        theirs = Admin(connection=outbox.db, tenant="t").subscriptions
        assert theirs.recover("s", since="1h") == 250
    outbox.db.execute("call outbox.run_errand()")
    assert outbox.count("outbox.errands") == 1
    assert outbox.claim() == []
    outbox.deliver()
    assert len(receiver.requests) == 500
    assert set(dict(data_of(receiver.requests)).values()) == {"new"}


@pytest.mark.parametrize("state", ["dead", "expired while dead", "expired while pending"])
def test_recovering_skips_what_the_filter_could_not_judge(outbox, state):
    outbox.subscribe(name="eu", filter={"region": "eu"})
    outbox.emit({"region": "us", "note": "\0"})
    outbox.route() if state == "expired while pending" else outbox.deliver()
    if state != "dead":
        outbox.admin.subscriptions.update("eu", expire_after="1h")
        outbox.db.execute("update outbox.pending set queued_at = now() - interval '2h'")
        outbox.db.execute("update outbox.dead set created_at = now() - interval '2h'")
        outbox.db.execute("call outbox.expire(null, 0)")
        assert len(outbox.admin.deliveries.list(status="discarded")) == 1
    assert outbox.admin.subscriptions.recover("eu", since="1d") == 0


def test_an_abandoned_endpoint_with_only_dead_letters_is_named(outbox, receiver):
    receiver.respond = 500
    outbox.subscribe(name="s", max_attempts=1, hold_on_dead_letter=True)
    outbox.emit_many(range(3), key=lambda _: "k")
    outbox.deliver()
    outbox.admin.subscriptions.pause("s")
    outbox.db.execute("update outbox.dead set created_at = now() - interval '8d'")
    findings = [f["detail"] for f in outbox.admin.doctor() if f["check"] == "abandoned"]
    assert findings == ["s is paused, and its queue of 8d holds back pruning"]
