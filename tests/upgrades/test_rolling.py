"""This release keeps working on a made-up next version of the schema, where that allows it."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from outbox_relay import __version__
from tests.support.outbox import data_of, wait_until
from tests.upgrades.databases import CURRENT, VERSION, Producer, add_handler, handled

NEW_COLUMNS = """
select outbox.lock_patiently(
    '{outbox.events, outbox.pending, outbox.subscriptions}', clock_timestamp() + '1 minute'
);
alter table outbox.subscriptions add column colour text not null default 'red';
alter table outbox.pending add column weight integer not null default 1;
drop routine outbox.outwait, outbox.lock_patiently;
"""
NEW_RESULTS = (
    (r"(call outbox\.settle\(.*)\);", r"\1, spare);"),
    (r"(call outbox\.poll\(.*)\);", r"\1, spare);"),
    *(
        (rf"(call outbox\.{name}\(.*)\);", r"\1, spare);")
        for name in ("replay_dead", "discard_dead", "erase", "erase_for_tenant")
    ),
    (r"(end, p\.position)\s*\)\)", r"\1, p.weight))"),
    (r"(report := json_build_array\(.*)\);", r"\1, 'more');"),
    (r"(?s)(create type outbox.prospect as \(.*?)\n\);", r"\1\n, colour text);"),
    (r"\)::outbox.prospect\n", ", 'red')::outbox.prospect\n"),
)
PROCEDURES_WITH_RESULTS = re.findall(
    r"create procedure outbox\.(\w+)\([^$]*inout",
    "".join(path.read_text() for path in CURRENT.root.glob("sql/functions/*.sql")),
)


def make_additive_version(draft):
    directory = draft.begin_next_version()
    shutil.copy(draft.root / "sql/migrations/0002/00_locking.sql", directory)
    (directory / "01_tables.sql").write_text(NEW_COLUMNS)
    for edit in NEW_RESULTS:
        draft.edit_functions(*edit)
    for name in PROCEDURES_WITH_RESULTS:
        heading = rf"(?s)(create procedure outbox.{name}\(.*?)\)\s+language"
        draft.edit_functions(heading, r"\1, inout spare integer = 7) language")
    draft.freeze()


def operate(admin, stopping):
    while not stopping.is_set():
        admin.status()
        admin.subscriptions.update("shop", description="in use")
        admin.events.story(admin.events.search(limit=1)[0]["id"])


def test_relays_and_operators_work_through_an_additive_version(outbox, receiver, draft):
    make_additive_version(draft)
    add_handler(outbox)
    outbox.subscribe(name="shop", event_types="order.paid")
    relays = [outbox.spawn("--app", "handlers:relay", **CURRENT.variables) for _ in range(2)]
    producer, stopping = Producer(outbox, CURRENT), Event()
    with ThreadPoolExecutor(1) as thread:
        operating = thread.submit(operate, outbox.admin, stopping)
        try:
            outbox.ok("migrate", **draft.variables)
            noticed = f"the schema is now version {VERSION + 1}"
            wait_until(lambda: outbox.log.read_text().count(noticed) == 2)
            emitted = producer.stop()
        finally:
            stopping.set()
        operating.result()
    outbox.wait_until_idle()
    assert [relay.poll() for relay in relays] == [None, None]
    assert outbox.rows("select error from outbox.attempt_log where error_code is not null") == []
    assert handled(outbox) == emitted
    arrivals = data_of(receiver.requests)
    assert sorted(arrivals, key=lambda n: n % 4) == sorted(emitted, key=lambda n: n % 4)


def test_this_release_starts_on_an_additive_version(outbox, receiver, draft):
    make_additive_version(draft)
    outbox.ok("migrate", **draft.variables)
    assert f"already at version {VERSION + 1}" in outbox.ok("migrate")
    outbox.ok("subscription", "add", receiver.url, "--name", "shop")
    outbox.emit_many([1, 2], key=lambda payload: payload)
    outbox.ok("run", "--drain")
    assert outbox.ok("replay", "--key", 1) == "Queued 1 delivery.\n"
    outbox.start()
    assert sorted(data_of(receiver.wait_for(3))) == [1, 1, 2]
    outbox.wait_until_idle()
    for command in (["doctor"], ["status"], ["event", 1], ["subscription", "show", "shop"]):
        outbox.ok(*command)
    assert outbox.admin.events.erase(key=1) == outbox.admin.prune("0") == 1
    outbox.admin.subscriptions.remove("shop")
    wait_until(lambda: not outbox.count("outbox.removals"))


def test_a_version_that_needs_a_newer_release_names_it(outbox, draft):
    draft.begin_next_version(oldest_release="0.100.0")
    draft.freeze()
    relay = outbox.spawn()
    outbox.ok("migrate", **draft.variables)
    advice = f"this is release {__version__}, and it needs release 0.100.0 or newer; upgrade"
    for command in ("run", "migrate", "status"):
        assert advice in outbox.cli(command).stderr
    assert relay.wait(30) == 1
    assert advice in outbox.log.read_text()
    outbox.ok("status", **draft.variables)


def test_a_subscription_that_needs_a_newer_feature_is_left_alone(outbox, receiver, draft):
    draft.begin_next_version()
    draft.edit_functions(
        r"(?s)(create function outbox.needs\(.*?\breturn .*?);",
        r"\1 || case when s.name = 'new' then '{teleport}'::text[] end;",
    )
    draft.freeze()
    outbox.ok("migrate", **draft.variables)
    outbox.subscribe("/new", name="new")
    outbox.subscribe("/plain")
    event_id = outbox.emit()
    outbox.ok("run", "--drain")
    assert [request.path for request in receiver.requests] == ["/plain"]
    assert outbox.rows("select attempts, lease from outbox.pending") == [(0, None)]
    outbox.spawn()
    waiting = outbox.admin.events.story(event_id)["deliveries"][0]["waiting"]
    assert waiting == "no running relay has webhook and teleport"
