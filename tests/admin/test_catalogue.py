import random

import pytest

from outbox_relay import InvalidInput, NotFound
from tests.support.outbox import data_at


@pytest.fixture(autouse=True)
def catalogue(outbox):
    outbox.admin.event_types.publish("order.*")
    return outbox.admin.event_types


def test_a_claim_checks_the_catalogue_as_it_is_now(outbox):
    outbox.tenant("acme").subscriptions.add("https://a.test")
    outbox.emit(tenant="acme")
    outbox.route()
    outbox.db.execute("delete from outbox.event_types")
    assert outbox.claim() == []
    assert outbox.rows("select status from outbox.deliveries") == [("discarded",)]


def test_an_unpublished_event_never_reaches_its_tenant(outbox, receiver):
    acme = outbox.tenant("acme")
    acme.subscriptions.add(f"{receiver.url}/live")
    outbox.subscribe("/operator", tenant="acme")
    reset = outbox.emit("token", "user.password_reset", tenant="acme", key="k", idempotency_key="i")
    outbox.emit("order", tenant="acme")
    outbox.deliver()
    later = acme.subscriptions.add(f"{receiver.url}/backfilled", starting_seq=0)["id"]
    outbox.deliver()
    assert outbox.admin.events.replay([reset], subscription=later) == 0
    assert acme.events.replay(all=True, subscription=later, dry_run=True) == 1
    assert acme.events.erase([reset]) == 0
    assert data_at(receiver, "/live") == data_at(receiver, "/backfilled") == ["order"]
    assert sorted(data_at(receiver, "/operator")) == ["order", "token"]
    assert [event["type"] for event in acme.events.search()] == ["order.paid"]
    for reference in (reset, "k", "i"):
        assert acme.events.search(str(reference)) == []
        with pytest.raises(NotFound):
            acme.events.stories(reference)


def test_subscribing_to_what_is_not_published_lists_the_choices(outbox, receiver, catalogue):
    theirs = outbox.tenant("acme").subscriptions
    catalogue.publish("invoice.paid")
    for types in ("order.paid", "order.a.*", "invoice.*", "*", "outbox.delivery.dead", None):
        added = theirs.add(receiver.url, event_types=types)
    choices = r"user.* is not published; choose from invoice.paid, order.\*"
    with pytest.raises(InvalidInput, match=choices):
        theirs.add(receiver.url, event_types="order.paid, user.created")
    with pytest.raises(InvalidInput, match=choices):
        theirs.update(added["id"], event_types="user.*")
    with pytest.raises(InvalidInput, match="not published"):
        theirs.add(receiver.url, event_types="outbox.delivery.ded")
    with pytest.raises(NotFound, match="as part of 'order"):
        catalogue.unpublish("order.paid")
    for name in ("order.*", "invoice.paid"):
        catalogue.unpublish(name, force=True)
    with pytest.raises(InvalidInput, match="no event types are published"):
        theirs.add(receiver.url)
    assert not theirs.pause(added["id"])["active"]


def test_the_catalogue_through_the_commands(outbox, tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "object"}\r\n', encoding="utf-8-sig")
    (tmp_path / "example.json").write_text('{"total": 12345678901234567890.5}')
    files = ["--schema", tmp_path / "schema.json", "--example", tmp_path / "example.json"]
    outbox.ok("event-type", "publish", "invoice.paid", *files)
    outbox.ok("event-type", "publish", "invoice.paid", "--description", "It is paid.")
    assert "It is paid." in outbox.ok("event-type", "list")
    assert "12345678901234567890.5" in outbox.ok("event-type", "list", "--json")
    theirs = outbox.tenant("acme")
    assert [row["schema"] for row in theirs.event_types.list()] == [{"type": "object"}, None]
    theirs.subscriptions.add("https://a.test", name="books", event_types="invoice.*")
    assert (
        "cut off 'books' of 'acme'" in outbox.cli("event-type", "unpublish", "invoice.paid").stderr
    )
    assert "cut off 0 subscriptions" in outbox.ok("event-type", "unpublish", "order.*")
    assert "cut off 1 sub" in outbox.ok("event-type", "unpublish", "invoice.paid", "--force")
    assert "no event type is published" in outbox.cli("event-type", "unpublish", "a").stderr
    for name in ("a b", "a*", "outbox.test", ""):
        assert "name must be" in outbox.cli("event-type", "publish", name).stderr
    for call in (theirs.event_types.publish, theirs.event_types.unpublish):
        with pytest.raises(InvalidInput, match="not available"):
            call("a")


def test_unpublishing_discards_what_tenants_have_queued_of_that_type(outbox, receiver, catalogue):
    receiver.respond = 500
    catalogue.publish("order.paid")
    acme = outbox.tenant("acme")
    acme.subscriptions.add(receiver.url, name="s", max_attempts=1, hold_on_dead_letter=True)
    outbox.subscribe("/operator", name="operator", tenant="acme", active=False)
    for event_type in ("order.held", "order.queued", "order.paid"):
        outbox.emit(event_type, event_type, tenant="acme", key="k")
    outbox.ok("run", "--drain")
    acme.subscriptions.update("s", event_types="order.paid")  # so only its queue is at stake
    with pytest.raises(InvalidInput, match="cut off 's' of 'acme'"):
        catalogue.unpublish("order.*")
    assert len(catalogue.list()) == 2
    assert [row["name"] for row in catalogue.unpublish("order.*", force=True)] == ["s"]
    assert (outbox.violations(), outbox.admin.dead_letters.list()) == ([], [])
    assert outbox.count("outbox.deliveries where status = 'discarded'") == 2
    receiver.respond = 200
    outbox.admin.subscriptions.resume("operator")
    outbox.deliver()
    assert data_at(receiver, "/") == ["order.held", "order.paid"]
    assert len(data_at(receiver, "/operator")) == 3


@pytest.mark.parametrize("seed", range(3))
def test_tenants_get_exactly_what_is_published(outbox, catalogue, seed):
    pick = random.Random(seed)
    types = ["a", "a.b", "a.b.c", "ab", "b.a", "order.x"]
    published = ["order.*", *pick.sample([*types, "a.*", "a.b.*", "b.*"], 2)]
    for name in published:
        catalogue.publish(name)
    outbox.tenant("t").subscriptions.add("https://a.test", active=False)
    for event_type in types:
        outbox.emit(type=event_type, tenant="t")
    outbox.route()
    expected = {
        kind
        for kind in types
        if any(kind == n or (n[-1] == "*" and kind.startswith(n[:-1])) for n in published)
    }
    queued = outbox.rows("select type from outbox.pending join outbox.events on seq = event_seq")
    assert {kind for (kind,) in queued} == expected
    assert {event["type"] for event in outbox.tenant("t").events.search()} == expected


def test_a_tenant_hears_only_of_its_own_subscriptions(outbox, receiver):
    receiver.respond = lambda request: {"/watch": 200, "/gone": 410}.get(request.path, 500)
    acme = outbox.tenant("acme")
    acme.subscriptions.add(f"{receiver.url}/watch", event_types="outbox.*")
    acme.subscriptions.add(receiver.url, name="own", max_attempts=1)
    outbox.subscribe(name="fraud-check", tenant="acme", max_attempts=1)
    outbox.subscribe("/gone", name="fraud-archive", tenant="acme")
    outbox.emit(tenant="acme")
    outbox.ok("run", "--drain")
    assert outbox.count("outbox.events") == 4
    assert [notice["subscription_name"] for notice in data_at(receiver, "/watch")] == ["own"]
    stories = [acme.events.story(event["id"]) for event in acme.events.search()]
    assert len(stories) == 2
    assert "fraud" not in str(stories)
    outbox.admin.subscriptions.update("own", tenant="acme", self_service=False)
    assert [event["type"] for event in acme.events.search()] == ["order.paid"]


def test_a_refused_unpublish_counts_what_it_would_discard(outbox, receiver):
    receiver.respond = 500
    for name in ("*", "invoice.*"):
        outbox.admin.event_types.publish(name)
    outbox.tenant("acme").subscriptions.add(receiver.url, name="s", max_attempts=1)
    outbox.emit(type="user.reset", tenant="acme")
    outbox.deliver()
    for type in ("user.reset", "user.left", "invoice.paid"):
        outbox.emit(type=type, tenant="acme")
    outbox.route()
    with pytest.raises(InvalidInput, match=r"dead letters: 2 of user\.reset, 1 of user\.left;"):
        outbox.admin.event_types.unpublish("*")
