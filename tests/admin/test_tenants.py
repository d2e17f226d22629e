from datetime import UTC, datetime, timedelta

import pytest
import trustme

from outbox_relay import Admin, InvalidInput, NotFound
from outbox_relay.testing import RecordingReceiver
from tests.support.outbox import Gate, data_at, wait_until
from tests.support.tls import client_fields


@pytest.fixture(autouse=True)
def published_orders(outbox):
    outbox.admin.event_types.publish("order.*")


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
        with pytest.raises(InvalidInput, match="self_service"):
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
    assert letters.replay(all=True) == outbox.admin.subscriptions.recover("s", since="1h") == 0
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


def test_a_mistyped_name_of_a_customers_does_not_give_it_the_operators(outbox, receiver):
    ours, operator = outbox.subscribe(name="billing", tenant="*"), outbox.admin.subscriptions
    outbox.tenant("acme").subscriptions.add(receiver.url, name="Billing")
    for change in ({"url": "https://acme.test"}, {"self_service": False}):
        with pytest.raises(InvalidInput, match="'acme' has no subscription 'billing'"):
            operator.update("billing", tenant="acme", **change)
    with pytest.raises(NotFound, match="'acme' manages no subscription 'billing'"):
        operator.remove("billing", tenant="acme")
    assert operator.show("billing")["tenant"] == "*"
    assert operator.update(ours["id"], tenant="globex", timeout="1s")["tenant"] == "globex"


@pytest.mark.parametrize("self_service", [False, True])
def test_recovering_does_not_undo_the_pause_of_a_disabled_one(outbox, receiver, self_service):
    receiver.respond, operator = 410, outbox.admin.subscriptions
    outbox.subscribe(name="s", tenant="acme", self_service=self_service)
    outbox.emit(tenant="acme")
    outbox.ok("run", "--drain")
    assert operator.pause("s")["health"] == "paused"
    operator.recover("s", since="1h")
    shown = operator.show("s")
    assert (shown["active"], "active" in shown["operator_limits"]) == (False, self_service)


@pytest.mark.parametrize(
    "setting",
    [
        {"headers": {f"H{n}": "1" for n in range(101)}},
        {"headers": {"H": "1" * 70_000}},
        {"retry_schedule": ["1s"] * 101},
        {"pinned_cert_sha256": ["0" * 64] * 101},
        {"event_types": ["order.paid"] * 1001},
        {"secret": "s" * 70_000},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_tenants_settings_cannot_be_so_large_that_they_slow_the_relay(outbox, setting):
    with pytest.raises(InvalidInput, match=f"{next(iter(setting))}: must "):
        outbox.tenant("acme").subscriptions.add("https://acme.test", **setting)


def test_a_tenant_does_not_see_an_event_before_its_time(outbox, receiver):
    acme, tomorrow = outbox.tenant("acme"), datetime.now(UTC) + timedelta(days=1)
    acme.subscriptions.add(receiver.url, name="s")
    early = outbox.emit(tenant="acme", deliver_at=tomorrow)
    due = outbox.emit(tenant="acme", deliver_at=datetime.now(UTC))
    outbox.route()
    assert [e["id"] for e in acme.events.search()] == [due]
    assert [d["event_id"] for d in acme.deliveries.list()] == [due]
    with pytest.raises(NotFound):
        acme.deliveries.show(early, "s")
    assert len(outbox.admin.deliveries.list()) == 2
    assert acme.events.replay(all=True, subscription="s", dry_run=True) == 1
    assert acme.events.erase([early]) == 1


def test_a_tenant_resumes_what_a_relay_has_disabled(outbox, receiver):
    receiver.respond = 410
    theirs = outbox.tenant("acme").subscriptions
    theirs.add(receiver.url, name="s")
    outbox.emit(tenant="acme")
    outbox.ok("run", "--drain")
    assert theirs.show("s")["health"] == "disabled"
    assert theirs.resume("s")["active"]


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
    wait_until(lambda: "kept" in data_at(receiver, "/ledger"))
    assert (data_at(receiver, "/own"), data_at(receiver, "/ledger")) == (
        ["kept"],
        ["erased", "kept"],
    )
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


def test_a_name_with_a_tenant_means_the_customers_even_if_the_operator_has_that_name(outbox):
    outbox.admin.event_types.publish("*")
    ours = outbox.subscribe(name="main", headers={"Authorization": "ours"})
    theirs = outbox.tenant("acme").subscriptions.add("http://a.test", name="main")
    changed = outbox.admin.subscriptions.update("main", tenant="acme", url="http://b.test")
    assert changed["id"] == theirs["id"]
    assert outbox.admin.subscriptions.show("main")["url"] == ours["url"]


def test_a_tenants_own_pause_does_not_strand_it_after_a_pause_of_all(outbox):
    outbox.admin.event_types.publish("*")
    theirs = outbox.tenant("acme").subscriptions
    theirs.add("http://a.test", name="s")
    outbox.admin.subscriptions.pause_all()
    theirs.pause("s")
    outbox.admin.subscriptions.resume_all()
    assert theirs.resume("s")["active"]


def test_a_tenant_cannot_pile_up_secrets_to_sign_with(outbox):
    outbox.admin.event_types.publish("*")
    theirs = outbox.tenant("acme").subscriptions
    theirs.add("http://a.test", name="s")
    for _ in range(10):
        theirs.rotate_secret("s")
    with pytest.raises(InvalidInput, match="too many old secrets"):
        theirs.update("s", signing="ed25519")
    assert theirs.rotate_secret("s", grace="0")["old_secrets_until"] == []


def test_a_tenant_cannot_shed_an_operators_limits_by_adding_another_subscription(outbox, receiver):
    limits = {"rate_limit": 0.5, "max_in_flight": 2, "max_attempts": 3, "timeout": 1.5}
    theirs, operators = outbox.tenant("acme").subscriptions, outbox.admin.subscriptions
    limited = theirs.add(receiver.url)["id"]
    operators.update(limited, **limits)
    beside = theirs.add(receiver.url, max_in_flight=1)
    assert (beside["operator_limits"], beside["max_in_flight"]) == (limits, 1)
    for subscription in (limited, beside["id"]):
        theirs.remove(subscription)
    with pytest.raises(InvalidInput, match=r"limited to 0\.5"):
        theirs.add(receiver.url, rate_limit=100)
    after = theirs.add(receiver.url, rate_limit=None)
    assert after["operator_limits"] == limits
    assert (after["rate_limit"], after["timeout"].total_seconds()) == (0.5, 1.5)
    assert outbox.tenant("globex").subscriptions.add(receiver.url)["operator_limits"] == {}

    operators.update(after["id"], **dict.fromkeys(limits) | {"max_in_flight": 500})
    unlimited = theirs.add(receiver.url)
    assert (unlimited["operator_limits"], unlimited["max_in_flight"]) == ({}, None)
    operators.update(after["id"], rate_limit=1)
    operators.remove(after["id"])
    assert theirs.add(receiver.url)["operator_limits"] == {}


def test_a_limit_that_equals_the_default_is_inherited_too(outbox, receiver):
    theirs = outbox.tenant("acme").subscriptions
    outbox.admin.subscriptions.update(theirs.add(receiver.url)["id"], max_attempts=14, timeout="1h")
    with pytest.raises(InvalidInput, match="limited to 14"):
        theirs.add(receiver.url, max_attempts=1000)
    assert theirs.add(receiver.url)["timeout"] == outbox.admin.settings.total_timeout


def test_a_pause_of_all_ends_with_resume_all_or_with_the_last_resume(outbox, receiver):
    operators, application = outbox.admin.subscriptions, outbox.connect()
    outbox.subscribe(name="old")
    operators.pause_all()
    application.execute("select")
    Admin(connection=application, **outbox.settings).subscriptions.add(receiver.url, name="late")
    operators.resume_all()
    application.commit()
    assert outbox.subscribe(name="next")["active"]
    operators.pause_all()
    for name in ("old", "late", "next"):
        assert not outbox.subscribe(name=f"before {name}")["active"]
        operators.remove(f"before {name}")
        operators.resume(name)
    assert outbox.subscribe()["active"]


def test_a_tenants_own_pause_during_a_pause_of_all_outlasts_it(outbox, receiver):
    theirs = outbox.tenant("acme").subscriptions
    theirs.add(receiver.url, name="s")
    outbox.admin.subscriptions.pause_all()
    theirs.pause("s")
    assert not theirs.resume("s")["active"]
    theirs.pause("s")
    assert outbox.admin.subscriptions.resume_all() == 0
    assert theirs.resume("s")["active"]


def test_headers_that_are_kept_count_towards_their_size(outbox):
    theirs = outbox.tenant("acme").subscriptions
    theirs.add("https://acme.test", name="s", headers={"A": "1" * 40_000})
    with pytest.raises(InvalidInput, match="headers: must be at most"):
        theirs.update("s", headers={"A": "***", "B": "1" * 40_000})


def test_a_tenant_whose_subscriptions_are_all_paused_cannot_add_one_that_sends(outbox, receiver):
    theirs, operators = outbox.tenant("acme").subscriptions, outbox.admin.subscriptions
    operators.pause(theirs.add(receiver.url)["id"])
    added = theirs.add(receiver.url, active=True)
    assert not added["active"]
    with pytest.raises(InvalidInput, match="an operator has paused"):
        theirs.resume(added["id"])
    operators.resume(added["id"])
    assert theirs.add(receiver.url)["active"]


def test_nothing_starts_sending_between_pause_all_and_resume_all(outbox, receiver):
    theirs, operators = outbox.tenant("acme").subscriptions, outbox.admin.subscriptions
    outbox.subscribe(name="old")
    theirs.add(receiver.url, name="resting", active=False)
    assert operators.pause_all() == 1
    assert not outbox.subscribe(name="ours")["active"]
    assert not outbox.subscribe(name="off", active=False)["active"]
    assert not theirs.resume("resting")["active"]
    assert not theirs.add(receiver.url, name="new")["active"]
    with pytest.raises(InvalidInput, match="an operator has paused"):
        theirs.resume("new")
    assert operators.resume("ours")["active"]
    assert [f["ok"] for f in outbox.admin.doctor() if f["check"] == "pause"] == [False]
    assert operators.resume_all() == 3
    assert [row["name"] for row in operators.list() if not row["active"]] == ["off"]
    assert theirs.add(receiver.url)["active"]


def test_a_tenants_erasure_does_not_let_a_repeat_through(outbox, receiver):
    outbox.subscribe(tenant="*")
    first = outbox.emit("first", tenant="acme", idempotency_key="credit-77")
    outbox.deliver()
    assert outbox.tenant("acme").events.erase([first]) == 1
    assert outbox.count("outbox.events") == 0
    outbox.emit("repeat", tenant="acme", idempotency_key="credit-77")
    outbox.emit("another's", tenant="globex", idempotency_key="credit-77")
    outbox.deliver()
    outbox.admin.prune("0")
    outbox.emit("after the retention time", tenant="acme", idempotency_key="credit-77")
    outbox.deliver()
    assert data_at(receiver, "/") == ["first", "another's", "after the retention time"]
