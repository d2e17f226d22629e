import asyncio
import random
from collections import Counter, defaultdict

import pytest

from outbox_relay.relay.claiming.claimer import Claimer
from outbox_relay.relay.claiming.poll_loop import PollLoop
from tests.support.outbox import Gate, data_of, wait_until


def failing(*payloads):
    return lambda request: 500 if request.json["data"] in payloads else 200


def test_a_failing_head_holds_only_its_own_tenant_and_key(outbox, receiver):
    receiver.respond = failing("head")
    subscription = outbox.subscribe(tenant="*", retry_schedule="1h")
    outbox.emit("head", key="k")
    second = outbox.emit("second", key="k")
    outbox.emit("other key", key="l")
    outbox.emit("other tenant", key="k", tenant="t")
    outbox.start()
    wait_until(lambda: outbox.count("outbox.attempts") == 3)
    assert sorted(data_of(receiver.requests)) == ["head", "other key", "other tenant"]
    assert "behind event" in outbox.admin.events.story(second)["deliveries"][0]["waiting"]
    receiver.respond = 200
    outbox.admin.subscriptions.retry(subscription["id"])
    assert data_of(receiver.wait_for(5))[3:] == ["head", "second"]


def test_an_unordered_subscription_sends_one_key_in_parallel(outbox, receiver):
    receiver.respond = gate = Gate()
    outbox.subscribe(ordered=False)
    outbox.emit_many(range(3), key=lambda _: "k")
    outbox.start()
    assert len(receiver.wait_for(3)) == 3
    gate.open()


def test_a_dead_letter_frees_its_key_and_a_replay_joins_the_back(outbox, receiver):
    receiver.respond = failing("bad", "stuck")
    subscription = outbox.subscribe(max_attempts=1)
    outbox.emit_many(["bad", "good"], key=lambda _: "k")
    outbox.deliver()
    outbox.emit("queued", key="k")
    outbox.db.execute("select outbox.route(0)")
    receiver.respond = 200
    assert outbox.admin.dead_letters.replay(subscription=subscription["id"]) == 1
    outbox.deliver()
    assert data_of(receiver.requests) == ["bad", "good", "queued", "bad"]
    assert outbox.value("select replayed_at from outbox.dead_letters")
    assert len({r.headers["webhook-id"] for r in receiver.requests}) == 3


@pytest.mark.parametrize(
    ("action", "then", "status"), [("replay", ["bad"], "delivered"), ("discard", [], "discarded")]
)
def test_a_held_dead_letter_keeps_its_place(outbox, receiver, action, then, status):
    receiver.respond = failing("bad")
    outbox.subscribe(max_attempts=1, hold_on_dead_letter=True)
    bad = outbox.emit("bad", key="k")
    outbox.start()
    outbox.wait_until_idle()
    outbox.emit("next", key="k")
    outbox.wait_until_idle()
    assert data_of(receiver.requests) == ["bad"]
    receiver.respond = 200
    getattr(outbox.admin.dead_letters, action)([bad])
    outbox.wait_until_idle()
    assert data_of(receiver.requests) == ["bad", *then, "next"]
    assert outbox.value("select status from outbox.deliveries where event_id = %s", bad) == status


@pytest.mark.parametrize("batch_size", [1, 7])
def test_keys_stay_in_order_across_retries_and_replicas(outbox, receiver, batch_size):
    pick, busy, overlaps, accepted = random.Random(batch_size), Counter(), [], defaultdict(list)

    async def respond(request):
        items = request.json if batch_size > 1 else [request.json]
        keys = {item["key"] for item in items}
        overlaps.extend(key for key in keys if busy[key])
        busy.update(keys)
        await asyncio.sleep(pick.uniform(0, 0.004))
        busy.subtract(keys)
        if pick.random() < 0.15:
            return 500
        for item in items:
            accepted[int(item["key"])].append(item["data"])
        return 200

    receiver.respond = respond
    outbox.subscribe(batch_size=batch_size)
    for _ in range(3):
        outbox.start(payload_size_cap=600)
    for start in range(0, 600, 20):
        outbox.emit_many(range(start, start + 20), key=lambda n: n % 12)
    outbox.wait_until_idle(60)
    assert accepted == {key: list(range(key, 600, 12)) for key in range(12)}
    assert not overlaps


@pytest.mark.parametrize("cut", [False, True])
def test_routing_beside_claiming_keeps_a_backlog_whole_and_in_order(
    outbox, receiver, monkeypatch, cut
):
    take_split_turn, turns = Claimer.take_split_turn, []

    async def count_and_cut(claimer, route_from):
        turns.append(claimer)
        if cut and len(turns) == 2:
            outbox.db.execute(
                "select pg_terminate_backend(pid) from pg_stat_activity "
                "where datname = current_database() and pid <> pg_backend_pid()"
            )
        return await take_split_turn(claimer, route_from)

    monkeypatch.setattr(PollLoop, "_waits_for_postgres", lambda _: True)  # however slow the machine
    monkeypatch.setattr(Claimer, "take_split_turn", count_and_cut)
    outbox.subscribe(batch_size=100)
    outbox.emit_many(range(8000), key=lambda n: n % 40)
    outbox.deliver()
    arrived = [item["data"] for request in receiver.requests for item in request.json]
    firsts = list(dict.fromkeys(arrived)) if cut else arrived
    assert len(turns) > 2
    for key in range(40):
        assert [n for n in firsts if n % 40 == key] == list(range(key, 8000, 40))
