import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import wraps

import pytest
from sqlalchemy.ext.asyncio import async_sessionmaker
from sqlalchemy.orm import sessionmaker

from outbox_relay import InvalidInput, Relay


def declaring(outbox, seen=None, **options):
    relay = Relay(database_url=outbox.url)
    options.setdefault("types", ["order.*"])

    @relay.handler("ship", transactional=False, **options)
    def ship(event):
        seen.append(event.payload)

    asyncio.run(relay.declare())
    return relay


def shown(outbox, *names):
    (row,) = outbox.admin.subscriptions.list()
    return tuple(row[name] for name in names)


def test_a_new_row_gets_every_tenants_events_that_are_not_yet_routed(outbox):
    outbox.emit("routed")
    late = outbox.connect()
    late.execute("""select outbox.emit('order.paid', '"committed late"')""")
    outbox.emit("routed too")
    outbox.route()
    late.commit()
    outbox.emit("waiting", tenant="acme")
    outbox.emit("of another type", type="user.created")
    seen = []
    outbox.deliver(declaring(outbox, seen))
    assert sorted(seen) == ["committed late", "waiting"]
    assert shown(outbox, "name", "url", "tenant") == ("ship", "handler:ship", "*")


def test_starting_seq_backfills_a_new_row_once(outbox):
    outbox.emit("kept")
    outbox.route()
    seen = []
    for _ in range(2):
        outbox.deliver(declaring(outbox, seen, starting_seq=0))
    assert seen == ["kept"]


def test_the_code_owns_what_it_gives_and_an_operator_the_rest(outbox):
    declaring(outbox, timeout="5s", ordered=False, filter={"paid": True})
    outbox.admin.subscriptions.update("ship", rate_limit=5, timeout="9s", active=False)
    declaring(outbox, types="order.paid, order.placed", timeout=7)
    assert shown(outbox, "event_types", "timeout", "ordered", "filter", "rate_limit", "active") == (
        ["order.paid", "order.placed"], timedelta(seconds=7), True, None, 5, False,
    )  # fmt: skip


def test_declaring_the_same_again_touches_nothing_and_waits_for_nobody(outbox):
    options = {"filter": {"n": 1}, "retry_schedule": "1s,1m", "rate_limit": 0.1}
    declaring(outbox, **options)
    version = outbox.value("select version from outbox.subscriptions")
    with outbox.connect() as operator:
        operator.execute("select from outbox.subscriptions for update")
        declaring(outbox, **options)
    assert outbox.value("select version from outbox.subscriptions") == version


def test_an_existing_row_is_adopted_with_its_tenant_and_pause(outbox):
    added = outbox.subscribe("handler:ship", name="old", tenant="acme", active=False)
    declaring(outbox, tenant="globex", active=True)
    assert shown(outbox, "id", "name", "tenant", "active", "event_types") == (
        added["id"], "old", "acme", False, ["order.*"],
    )  # fmt: skip
    outbox.subscribe("handler:ship")
    with pytest.raises(InvalidInput, match="2 subscriptions have the url handler:ship"):
        declaring(outbox)


def test_replicas_that_start_together_add_one_row_and_none_removes_it(outbox):
    with ThreadPoolExecutor(3) as threads, outbox.connect() as holder:
        holder.execute("lock outbox.subscriptions in share mode")  # all can look, and none can add
        replicas = [threads.submit(declaring, outbox) for _ in range(3)]
        outbox.wait_until_blocked(3)
    assert [replica.exception() for replica in replicas] == [None] * 3
    outbox.deliver()
    assert shown(outbox, "name") == ("ship",)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"types": ["order paid"]}, "ship: event_types must be"),
        ({"types": []}, "ship: event_types must not be empty"),
        ({"batch_size": 5000}, "ship: batch_size must be 1 to 1000"),
        ({"timeout": "soon"}, "ship: timeout: 'soon' is not a duration"),
        ({"retries": 3}, "ship: retries: no such field"),
        ({"secret": "s"}, "ship: secret does not apply"),
        ({"types": None, "timeout": "5s"}, "ship: timeout needs types="),
    ],
)
def test_a_bad_declaration_names_the_handler_and_the_column(outbox, options, message):
    with pytest.raises(InvalidInput, match=message):
        declaring(outbox, **options)


def test_a_name_that_is_taken_is_refused(outbox):
    outbox.subscribe(name="ship", tenant="*")
    with pytest.raises(InvalidInput, match="another subscription has its name"):
        declaring(outbox)


async def takes_two(conn, event): ...


def yields(conn, event):
    yield


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda event: None, {}, r"function of \(conn, event\)"),
        (takes_two, {"transactional": False}, r"function of \(event\)"),
        (yields, {}, "must not yield"),
        (takes_two, {"session": sessionmaker()}, "a `def` with a sessionmaker"),
        (lambda s, e: None, {"session": async_sessionmaker()}, "an `async def` with"),
        (lambda s, e: None, {"session": sessionmaker()()}, "needs a sessionmaker"),
        (lambda e: None, {"session": sessionmaker(), "transactional": False}, "cannot have both"),
    ],
)
def test_a_function_that_does_not_fit_is_refused_at_once(function, options, message):
    with pytest.raises(InvalidInput, match=message):
        Relay().handler("ship", **options)(function)


def test_a_handler_is_named_once():
    relay = Relay()
    relay.handler("ship")(takes_two)
    with pytest.raises(InvalidInput, match="already"):
        relay.handler("ship")(takes_two)


def test_a_coroutine_behind_a_plain_decorator_is_never_taken_for_done(outbox):
    relay = Relay()
    hidden = wraps(takes_two)(lambda *arguments: takes_two(*arguments))
    relay.handler("ship", types="*", max_attempts=1)(hidden)
    outbox.emit()
    outbox.deliver(relay)
    assert "make it `async def`" in outbox.value("select error from outbox.dead_letters")
