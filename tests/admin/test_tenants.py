import random

import pytest
import trustme

from outbox_relay import Admin, InvalidInput, NotFound
from outbox_relay.testing import RecordingReceiver
from tests.support.outbox import Gate, data_of, wait_until
from tests.support.tls import client_fields


@pytest.fixture(autouse=True)
def catalogue(outbox):
    outbox.admin.event_types.publish("order.*")
    return outbox.admin.event_types


def at(receiver, path):
    return data_of(request for request in receiver.requests if request.path == path)


def test_a_tenant_sees_and_touches_only_its_own(outbox, receiver):
    receiver.respond = 500
    acme = outbox.tenant("acme")
    mine = acme.subscriptions.add(receiver.url, name="main", max_attempts=1)
    theirs = outbox.subscribe(name="main", tenant="globex", max_attempts=1, self_service=True)
    outbox.subscribe(name="everything", tenant="*", max_attempts=1)
    my_event, their_event = (outbox.emit(tenant=name, key="k") for name in ("acme", "globex"))
    outbox.deliver()

    assert (
        [s["id"] for s in acme.subscriptions.list()]
        == [acme.subscriptions.show("main")["id"]]
        == [mine["id"]]
    )
    assert [d["subscription_id"] for d in acme.events.story(my_event)["deliveries"]] == [mine["id"]]
    assert {e["tenant"] for e in acme.events.search()} == {"acme"}
    assert [d["subscription_id"] for d in acme.dead_letters.list()] == [mine["id"]]
    assert (acme.status()["dead_letters"], "relays" in acme.status()) == (1, False)
    operations = ("show", "update", "pause", "resume", "retry", "rotate_secret", "test", "remove")
    for call, target in (
        *((getattr(acme.subscriptions, name), theirs["id"]) for name in operations),
        (acme.events.story, their_event),
        (acme.dead_letters.show, their_event),
        (acme.dead_letters.discard, [their_event]),
    ):
        with pytest.raises(NotFound):
            call(target)
    for fields in (
        {"tenant": "*"},
        {"tenant": None},
        {"url": " HANDLER:x"},
        {"client_key_ref": "file:///k"},
        {"timeout": "1h"},
        {"self_service": False},
    ):
        with pytest.raises(InvalidInput, match="a tenant cannot"):
            acme.subscriptions.update("main", **fields)
    for call in (acme.prune, acme.rekey, acme.doctor, acme.history, acme.migrate):
        with pytest.raises(InvalidInput, match="not available"):
            call()
    for tenant in ("*", "", None):
        with pytest.raises(InvalidInput):
            Admin(tenant=tenant, **outbox.settings)
    with pytest.raises(InvalidInput, match="several tenants"):
        outbox.admin.subscriptions.show("main")
    assert acme.events.erase([their_event]) == acme.events.erase(tenant="globex") == 0
    assert acme.dead_letters.replay(all=True) == 1


def test_a_tenant_cannot_borrow_the_operators_handler_or_certificate(outbox, tmp_path):
    handler = outbox.subscribe("handler:bill", tenant="acme")
    identity = client_fields(trustme.CA(), tmp_path / "key")
    outbox.subscribe(
        "https://acme.test", name="secure", tenant="acme", self_service=True, **identity
    )
    theirs = Admin(tenant="acme", **outbox.settings).subscriptions
    assert [row["name"] for row in theirs.list()] == ["secure"]
    with pytest.raises(NotFound):
        theirs.pause(handler["id"])
    with pytest.raises(InvalidInput, match="a tenant cannot"):
        theirs.update("secure", url="https://bank.test")
    assert not theirs.pause("secure")["active"]


def test_an_operators_webhook_for_a_tenant_is_not_the_tenants(outbox, receiver):
    audit = outbox.subscribe(name="audit", tenant="acme")
    theirs = outbox.tenant("acme").subscriptions
    assert (audit["self_service"], theirs.list()) == (False, [])
    own = theirs.add(receiver.url, name="audit", description="Ours")
    assert (own["self_service"], theirs.show("audit")["description"]) == (True, "Ours")
    assert outbox.admin.subscriptions.show("audit")["id"] == audit["id"]
    outbox.ok("subscription", "update", own["id"], "--name", "taken", "--no-self-service")
    assert theirs.list() == []
    for fields in ({}, {"tenant": "*"}, {"tenant": "acme", "url": "handler:h"}):
        with pytest.raises(InvalidInput, match="self_service needs"):
            outbox.subscribe(self_service=True, **fields)


@pytest.mark.parametrize("state", ["queued", "dead"])
@pytest.mark.parametrize(
    ("event", "change"),
    [
        ({"tenant": "globex"}, {"tenant": "acme"}),
        ({"tenant": None}, {"tenant": "acme"}),
        ({"tenant": "acme"}, {"tenant": None}),
        ({"tenant": "acme", "type": "private"}, {"tenant": "acme", "self_service": True}),
    ],
)
def test_a_subscription_keeps_its_tenant_while_it_holds_anothers_work(
    outbox, receiver, state, event, change
):
    receiver.respond = 500
    outbox.subscribe(name="s", tenant="*", max_attempts=1, active=state == "dead")
    outbox.emit(key="k", **event)
    outbox.ok("run", "--drain")
    with pytest.raises(InvalidInput, match="1 pending deliveries or dead letters"):
        outbox.admin.subscriptions.update("s", **change)
    outbox.admin.subscriptions.resume("s")
    outbox.deliver()
    outbox.admin.dead_letters.discard(all=True)
    assert outbox.admin.subscriptions.update("s", **change)["tenant"] == change["tenant"]


def test_what_is_routed_as_the_tenant_changes_is_not_sent(outbox, receiver):
    outbox.subscribe(name="s", tenant="globex")
    operator = outbox.connect()
    operator.execute("update outbox.subscriptions set tenant = 'acme'")
    outbox.emit_many([1, 2], key=lambda _: "k", tenant="globex")
    outbox.route()
    operator.commit()
    assert outbox.violations() == [("wrong tenant", 1), ("wrong tenant", 2)]
    assert outbox.claim() == []
    outbox.deliver()
    assert receiver.requests == []
    letters = outbox.admin.dead_letters
    assert [letter["error_code"] for letter in letters.list()] == ["WRONG_TENANT"] * 2
    assert letters.replay(all=True) == 0
    outbox.admin.subscriptions.update("s", tenant="globex")
    assert letters.replay(all=True) == 2


def test_sealed_headers_do_not_follow_a_tenant_to_another_origin(outbox, receiver):
    secret = {"Authorization": "the operator's"}
    url = receiver.url.replace("//", "//user:password@")
    added = outbox.subscribe(url, name="s", tenant="acme", self_service=True, headers=secret)
    theirs = outbox.tenant("acme").subscriptions
    assert theirs.update("s", url=f" {receiver.url.upper()}/moved")["header_names"] == [*secret]
    with RecordingReceiver() as elsewhere:
        theirs.update("s", url=elsewhere.url)
        assert theirs.test("s")["delivered"]
        assert "Authorization" not in elsewhere.requests[0].headers
    assert theirs.update("s", url=receiver.url, headers={"A": "1"})["header_names"] == ["A"]
    assert outbox.admin.subscriptions.update(added["id"], url="http://a.test")["header_names"] == [
        "A"
    ]


@pytest.mark.parametrize("by", ["Admin", "SQL"])
def test_a_tenant_cannot_undo_an_operators_pause(outbox, receiver, by):
    theirs = outbox.tenant("acme").subscriptions
    theirs.add(receiver.url, name="s", active=False)
    assert theirs.resume("s")["active"]
    theirs.pause("s")
    if by == "SQL":
        outbox.db.execute("update outbox.subscriptions set active = false")
    else:
        outbox.admin.subscriptions.pause("s")
    theirs.pause("s")
    for call in (theirs.resume, theirs.test, theirs.remove):
        with pytest.raises(InvalidInput, match="an operator has paused"):
            call("s")
    outbox.admin.subscriptions.resume("s")
    theirs.pause("s")
    outbox.admin.subscriptions.update("s", tenant="acme", self_service=True)  # as it already is
    assert theirs.resume("s")["active"]


def test_handing_a_subscription_over_keeps_the_operators_limits(outbox):
    outbox.subscribe(name="s", tenant="acme", rate_limit=2.5, active=False)
    handed_over = outbox.admin.subscriptions.update("s", self_service=True)
    assert handed_over["operator_limits"] == {"rate_limit": 2.5, "active": 0}


def test_a_bare_name_never_changes_a_customers_subscription(outbox, receiver):
    ours = outbox.subscribe(name="audit")
    theirs = [outbox.tenant(t).subscriptions.add(receiver.url, name="audit") for t in ("a", "b")]
    operator = outbox.admin.subscriptions
    assert operator.remove("audit")["id"] == ours["id"]
    assert operator.update("audit", tenant="b", description="B's")["id"] == theirs[1]["id"]
    outbox.ok("subscription", "rotate-secret", "audit", "--tenant", "b")
    outbox.ok("subscription", "remove", "audit", "--tenant", "b")
    assert operator.pause("audit")["id"] == theirs[0]["id"]
    for call in (operator.update, operator.rotate_secret, operator.remove):
        with pytest.raises(InvalidInput, match="is a customer's"):
            call("audit")
    with pytest.raises(InvalidInput, match="cannot act for another"):
        outbox.tenant("b").subscriptions.remove("audit", tenant="a")


def test_a_claim_checks_the_catalogue_as_it_is_now(outbox):
    outbox.tenant("acme").subscriptions.add("https://a.test")
    outbox.emit(tenant="acme")
    outbox.route()
    outbox.db.execute("delete from outbox.event_types")
    assert outbox.claim() == []
    assert outbox.rows("select status from outbox.deliveries") == [("discarded",)]


def test_a_tenant_resumes_what_a_relay_has_disabled(outbox, receiver):
    receiver.respond = 410
    theirs = outbox.tenant("acme").subscriptions
    theirs.add(receiver.url, name="s")
    outbox.emit(tenant="acme")
    outbox.ok("run", "--drain")
    assert theirs.show("s")["health"] == "disabled"
    assert theirs.resume("s")["health"] == "healthy"


@pytest.mark.parametrize("limit", ["rate_limit", "max_in_flight", "max_attempts", "timeout"])
def test_a_tenant_tightens_an_operators_limit_and_cannot_loosen_it(outbox, receiver, limit):
    theirs = outbox.tenant("acme").subscriptions
    theirs.add(receiver.url, name="s", **{limit: 2})
    theirs.update("s", **{limit: 5})  # its own limit
    outbox.admin.subscriptions.update("s", tenant="acme", **{limit: 5})
    for allowed in (1, 5):
        theirs.update("s", **{limit: allowed})
    for looser in (6, None):
        with pytest.raises(InvalidInput, match=f"{limit}, which an operator has limited to 5"):
            theirs.update("s", **{limit: looser})
    outbox.admin.subscriptions.update("s", tenant="acme", **{limit: None})
    theirs.update("s", **{limit: 6})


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
    assert at(receiver, "/live") == at(receiver, "/backfilled") == ["order"]
    assert sorted(at(receiver, "/operator")) == ["order", "token"]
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
    assert at(receiver, "/") == ["order.held", "order.paid"]
    assert len(at(receiver, "/operator")) == 3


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
    assert [notice["subscription_name"] for notice in at(receiver, "/watch")] == ["own"]
    stories = [acme.events.story(event["id"]) for event in acme.events.search()]
    assert len(stories) == 2
    assert "fraud" not in str(stories)
    outbox.admin.subscriptions.update("own", tenant="acme", self_service=False)
    assert [event["type"] for event in acme.events.search()] == ["order.paid"]


@pytest.mark.parametrize("routed", [False, True])
def test_a_tenants_erasure_leaves_the_operators_deliveries_to_finish(outbox, receiver, routed):
    acme = outbox.tenant("acme")
    acme.subscriptions.add(f"{receiver.url}/own", name="own", active=False)
    outbox.subscribe("/ledger", name="ledger", tenant="*", active=False)
    erased, _ = outbox.emit_many(["erased", "kept"], key=lambda _: "k", tenant="acme")
    if routed:
        outbox.route()
    assert acme.events.erase([erased]) == 1
    with pytest.raises(NotFound):
        acme.events.story(erased)
    acme.subscriptions.update("own", active=True, starting_seq=0)
    outbox.ok("run", "--drain")
    assert outbox.admin.prune() == 0
    assert "its tenant has erased it" in outbox.admin.events.story(erased)["note"]
    outbox.admin.subscriptions.resume("ledger")
    outbox.start(retention="4s")  # which also sets how often it looks
    wait_until(lambda: not outbox.count(f"outbox.events where id = '{erased}'"))
    assert outbox.count("outbox.events") == 1
    assert (at(receiver, "/own"), at(receiver, "/ledger")) == (["kept"], ["erased", "kept"])
    assert outbox.count("outbox.hidden") == 0


def test_a_tenants_erasure_of_finished_work_leaves_no_trace(outbox, receiver):
    receiver.respond = 500
    acme = outbox.tenant("acme")
    acme.subscriptions.add(receiver.url, max_attempts=1)
    event_id = outbox.emit(tenant="acme")
    outbox.deliver()
    assert acme.events.erase([event_id]) == 1
    assert not any(outbox.count(f"outbox.{t}") for t in ("events", "attempt_log", "dead", "hidden"))


def test_an_operators_dead_letter_outlasts_a_tenants_erasure(outbox, receiver):
    receiver.respond = gate = Gate()
    outbox.subscribe(tenant="*", max_attempts=1)
    erased_in_flight, erased_dead = outbox.emit_many([1, 2], tenant="acme")
    with outbox.running():
        receiver.wait_for(2)
        outbox.tenant("acme").events.erase(erased_in_flight)
        gate.open(500)
        outbox.wait_until_idle()
    outbox.tenant("acme").events.erase([erased_dead])
    assert outbox.count("outbox.events") == 4
    assert (outbox.admin.prune(), outbox.admin.dead_letters.discard(all=True)) == (0, 2)
    assert outbox.admin.prune() == 4  # with the notices of their deaths
    assert outbox.count("outbox.hidden") == 0
