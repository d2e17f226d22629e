"""All that release 0.1.0 has stored survives, and is delivered with the grants of its manual."""

import sys
from collections import defaultdict

from outbox_relay import Admin, emit_in_tx, receive_in_tx, verify
from tests.support.outbox import data_of, hang, wait_until
from tests.upgrades.databases import CURRENT, Producer, add_handler, handled
from tests.upgrades.releases import PROGRAMS

STATES = (
    "unrouted",
    "backfills",
    "removals",
    "pending where lane is not null and due is null and not held",
    "pending where attempts > 0",
    "pending where alone",
    "pending where lease is not null",
    "pending where chunks_sent > 0",
    "pending where held",
    "dead where open",
    "dead where replayed_at is not null",
    "dead where discarded_at is not null",
    "subscriptions where probe_at is not null",
    "subscriptions where auto_disabled_at is not null",
    "subscriptions where needs_sealing",
    "subscriptions where old_secrets <> '[]'",
)


def fail_on_bad_events(request):
    if b"hangs" in request.body:
        return hang(request)
    return 410 if b"gone" in request.body else 500 if b'"bad' in request.body else 200


def store_every_state(outbox, release, relay_url):
    def run_step(name):
        script = (sys.executable, PROGRAMS / "store_state.py", name, outbox.receiver.url)
        assert outbox.launch(*script, **settings).wait(60) == 0, outbox.log.read_text()

    settings = release.variables | {"database_url": relay_url}
    outbox.receiver.respond = fail_on_bad_events
    run_step("outcomes")
    relay = outbox.spawn(lease="1s", **settings)
    wait_until(lambda: any(request.path == "/leased" for request in outbox.receiver.requests))
    relay.kill()
    relay.wait()
    run_step("unfinished work")
    add_handler(outbox)
    assert [state for state in STATES if not outbox.count(f"outbox.{state}")] == []


def take_arrivals(receiver):
    """What has arrived since the last call, by subscription. Every signature must hold."""
    arrivals = defaultdict(list)
    for request in receiver.requests:
        if request.path != "/live":
            verify(request.body, request.headers, "secret")
            items = request.json if request.path == "/batched" else [request.json]
            arrivals[request.path[1:]] += [item["data"] for item in items]
    receiver.requests.clear()
    return arrivals


def test_everything_survives_and_is_delivered(blank, receiver, first_release, roles):
    outbox, owner_url = blank, roles.hand_over(blank.url)
    relay_url, shop_url = roles.url("relay", outbox.url), roles.url("shop", outbox.url)
    outbox.ok("migrate", database_url=owner_url, **first_release.variables)
    roles.grant(outbox.url, first_release)
    store_every_state(outbox, first_release, relay_url)
    first_id = outbox.value("select id from outbox.events where idempotency_key = 'first'")
    receiver.requests.clear()
    receiver.respond = 200

    producer = Producer(outbox, first_release, database_url=shop_url)
    outbox.ok("migrate", database_url=owner_url)
    assert [rule for rule, _ in outbox.violations()] == ["no head"]
    outbox.spawn("--app", "handlers:relay", database_url=relay_url, **CURRENT.variables)
    emitted = producer.stop()

    # What was due goes out by itself, and what was waiting still waits.
    wait_until(lambda: outbox.count("handled") >= len(emitted))
    wait_until_nothing_is_due(outbox)
    assert handled(outbox) == emitted
    live = [request.json["data"] for request in receiver.requests if request.path == "/live"]
    assert sorted(live, key=lambda number: number % 4) == sorted(emitted, key=lambda n: n % 4)
    assert take_arrivals(receiver) == {
        "leased": ["hangs", "behind it"],
        "backfilled": [1, 2],
        "dead": ["bad, replayed"],
        "unsealed": [1],
        "customer": ["unrouted"],
        "scheduled": ["now"],
    }

    admin = Admin(**outbox.settings | {"database_url": relay_url})
    for name in ("retried", "batched", "chunked", "tripped"):
        admin.subscriptions.retry(name)
    for name in ("disabled", "paused", "headless", "sealed", "everyone", "notices"):
        admin.subscriptions.resume(name)
    for name in ("held", "dead", "customer"):
        assert admin.dead_letters.replay(subscription=name) == 1
    wait_until(lambda: outbox.count("outbox.pending") == 1)
    assert outbox.value("select due > now() + '23 hours' from outbox.pending")

    last = {request.path: request for request in receiver.requests}
    verify(last["/sealed"].body, last["/sealed"].headers, "old secret")
    assert last["/sealed"].headers["X-Token"] == "token"
    assert last["/tripped"].headers["webhook-attempt"] == "2"
    arrivals = take_arrivals(receiver)
    assert sorted(arrivals.pop("tripped")) == ["bad 1", "bad 2", "bad 3", "bad 4"]
    assert [notice["subscription_name"] for notice in arrivals.pop("notices")] == ["customer"]
    assert arrivals == {
        "retried": ["bad", "behind it"],
        "batched": ["bad", "behind it"],
        "chunked": [["bad" * 170], ["c" * 500]],
        "held": ["bad", "behind it"],
        "dead": ["bad, open"],
        "disabled": ["gone"],
        "paused": [1, 2],
        "headless": [2, 3],
        "sealed": [1],
        "everyone": [1],
        "customer": ["bad"],
    }

    assert emit_in_tx(outbox.connect(shop_url), "delivered", 2, idempotency_key="first") == first_id
    assert not receive_in_tx(outbox.connect(relay_url), "consumer", "message")
    assert outbox.count("outbox.subscriptions where needs_sealing") == 0
    assert outbox.violations() == []
    check_tenants(admin, Admin(tenant="acme", **outbox.settings | {"database_url": relay_url}))


def wait_until_nothing_is_due(outbox):
    due = "outbox.pending join outbox.subscriptions on number = subscription"
    outbox.wait_until_routed()
    wait_until(lambda: not outbox.count(f"{due} where active and due <= now()"))


def check_tenants(admin, acme):
    assert {row["name"] for row in acme.subscriptions.list()} == {"customer", "notices"}
    assert len(admin.events.search(type="outbox.delivery.dead", tenant="acme")) == 2
    (notice,) = acme.events.search(type="outbox.delivery.dead")
    assert "customer" in str(acme.events.story(notice["id"])["payload"])
    assert [row["name"] for row in admin.event_types.list()] == ["*"]
    advice = {row["check"]: row["detail"] for row in admin.doctor() if not row["ok"]}
    assert advice.keys() == {"event types", "relays"}
    assert "published *" in advice["event types"]
    assert "handler private" in advice["relays"]
    assert acme.subscriptions.add(acme.subscriptions.show("customer")["url"])["self_service"]


def test_nothing_is_published_where_no_tenant_has_a_webhook(old, receiver):
    old.db.execute(
        "insert into outbox.subscriptions (url, tenant) "
        "values (%(url)s, null), (%(url)s, '*'), ('handler:private', 'acme')",
        {"url": receiver.url},
    )
    old.admin.migrate()
    assert old.admin.event_types.list() == []
    assert [row["self_service"] for row in old.admin.subscriptions.list()] == [False] * 3


def test_a_subscription_that_starts_ahead_still_does(old, receiver):
    old.db.execute(
        "insert into outbox.subscriptions (url, tenant, starting_seq) values (%s, 'acme', 3)",
        [receiver.url],
    )
    old.admin.migrate()
    old.emit_many([1, 2, 3], tenant="acme")
    old.deliver()
    assert data_of(receiver.requests) == [3]


def test_a_removed_subscriptions_number_is_not_used_again(old):
    old.db.execute("insert into outbox.subscriptions (url) values ('handler:a'), ('handler:b')")
    old.db.execute("delete from outbox.subscriptions; delete from outbox.removals")
    old.admin.migrate()
    old.subscribe()
    assert old.value("select number from outbox.subscriptions") == 3
