import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web

from outbox_relay import Admin, InvalidInput, NotFound
from tests.support.outbox import Gate, data_of, wait_until


def test_a_story_says_why_an_event_waits(outbox, receiver):
    def why(event_id):
        story = outbox.admin.events.story(event_id)
        return story["note"] or story["deliveries"][0]["waiting"]

    receiver.respond = lambda _: web.Response(status=500, headers={"Retry-After": "3600"})
    outbox.subscribe(event_types="paused", active=False)
    outbox.subscribe(event_types="order.paid")
    paused, unmatched, failing = (outbox.emit(type=t) for t in ("paused", "other", "order.paid"))
    later = outbox.emit(deliver_at=datetime.now(UTC) + timedelta(days=1))
    assert why(paused) == "waiting to be routed: no relay is running"
    outbox.start()
    wait_until(lambda: why(failing) == "its retry is not due yet")
    assert why(paused) == "the subscription is paused"
    assert why(unmatched).startswith("no subscription matched")
    assert why(later) == "its deliver_at has not come"


def test_replay_chooses_events_and_skips_what_is_pending(outbox, receiver):
    outbox.subscribe("/one", name="one")
    outbox.subscribe("/two", name="two", event_types="order.*")
    outbox.emit_many(["old"], key=lambda _: "k")
    outbox.db.execute("update outbox.events set created_at = now() - interval '2 hours'")
    outbox.emit_many(["new"], key=lambda _: "k")
    outbox.emit("other", "user.joined")
    outbox.deliver()
    receiver.requests.clear()
    replay = outbox.admin.events.replay
    assert replay(type="order.*", dry_run=True) == 2
    assert replay(until="1h", subscription="two") == 1
    assert replay(key="k") == 3
    assert replay([]) == 0
    outbox.deliver()
    for path in ("/one", "/two"):
        assert data_of(r for r in receiver.requests if r.path == path) == ["old", "new"]
    with pytest.raises(InvalidInput, match="set all"):
        replay()


def test_erasing_leaves_no_trace_and_frees_the_key(outbox, receiver, postgres):
    receiver.respond = lambda r: (
        web.Response(status=500, text="personal") if b"personal" in r.body else 200
    )
    outbox.subscribe(tenant="*", max_attempts=1, hold_on_dead_letter=True)
    held, _, behind, _ = outbox.emit_many(["personal", 1, "personal", 2], key=lambda _: "k")
    outbox.start()
    outbox.wait_until_idle()
    assert outbox.admin.events.erase([behind, held]) == 2
    outbox.wait_until_idle()
    assert data_of(receiver.requests) == ["personal", 1, 2]
    dump = subprocess.check_output([postgres.bin / "pg_dump", "-a", outbox.url], text=True)
    assert [text for text in ("personal", str(held), str(behind)) if text in dump] == []


def test_erasing_a_request_in_flight_does_not_let_its_successor_overtake(outbox, receiver):
    receiver.respond = gate = Gate()
    outbox.subscribe()
    first, _ = outbox.emit_many([1, 2], key=lambda _: "k")
    outbox.start(lease="2s")
    receiver.wait_for(1)
    receiver.respond = 200
    outbox.admin.events.erase([first])
    one, two = receiver.wait_for(2)
    gate.open()
    assert two.received_at - one.received_at > 1
    outbox.wait_until_idle()
    assert outbox.count("outbox.attempt_log") == 1


def test_erasing_by_a_key_that_tenants_share_is_refused(outbox):
    for tenant in ("a", "b"):
        outbox.emit(key="k", tenant=tenant)
    for labels in ({"key": "k"}, {}):
        with pytest.raises(InvalidInput):
            outbox.admin.events.erase(**labels)
    assert outbox.admin.events.erase(key="k", tenant="a") == outbox.count("outbox.events") == 1


def test_bulk_replay_goes_in_slices_and_keeps_key_order(outbox, receiver):
    receiver.respond = 404
    outbox.subscribe(retry_client_errors=False, name="s")
    outbox.emit_many(range(1200), key=lambda n: n % 100)
    outbox.deliver(failure_threshold=9999)
    receiver.respond, progress = 200, []
    receiver.requests.clear()
    assert outbox.admin.dead_letters.replay(until="1h") == 0
    assert (
        outbox.admin.dead_letters.replay(since="1h", progress=lambda *p: progress.append(p)) == 1200
    )
    assert progress == [(1000, 1200), (1200, 1200)]
    outbox.deliver()
    assert sorted(data_of(receiver.requests), key=lambda n: n % 100) == sorted(
        range(1200), key=lambda n: n % 100
    )


def test_erased_events_that_a_relay_has_claimed_are_not_sent(outbox, receiver):
    receiver.respond = gate = Gate()
    outbox.subscribe(tenant="*")
    outbox.emit("in flight")
    outbox.emit_many(["erased"] * 3, tenant="gone")
    outbox.emit("kept")
    outbox.start(max_concurrent_per_host=1, lease="5m")
    receiver.wait_for(1)
    first_lease = outbox.value("select min(lease) from outbox.pending")
    assert outbox.admin.events.erase(tenant="gone") == 3
    wait_until(lambda: outbox.count(f"outbox.pending where lease = {first_lease}") == 1)
    gate.open()
    outbox.wait_until_idle()
    assert data_of(receiver.requests) == ["in flight", "kept"]


def test_what_no_filter_could_judge_is_replayed_only_by_name(outbox, receiver):
    outbox.subscribe(name="one", filter={"customer": 1})
    outbox.emit({"customer": 2, "note": "\0"})
    outbox.deliver()
    replay = outbox.admin.dead_letters.replay
    assert replay(all=True) == replay(subscription="one") == 0
    assert replay(error_code="filter_unreadable_payload", dry_run=True) == replay([1]) == 1
    outbox.deliver()
    assert len(receiver.requests) == 1


def test_a_tenant_replays_only_its_events_to_its_subscriptions(outbox, receiver):
    outbox.admin.event_types.publish("*")
    outbox.subscribe("/own", name="own", tenant="acme", self_service=True)
    outbox.subscribe("/audit", name="audit", tenant="*")
    for tenant in ("acme", "globex"):
        outbox.emit(tenant, tenant=tenant)
    outbox.deliver()
    replay = Admin(tenant="acme", **outbox.settings).events.replay
    with pytest.raises(InvalidInput, match="must name"):
        replay(all=True)
    with pytest.raises(NotFound):
        replay(all=True, subscription="audit")
    assert replay(all=True, subscription="own") == 1
