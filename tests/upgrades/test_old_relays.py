"""A relay of release 0.1.0 exits once the schema is migrated, and loses nothing."""

from tests.support.outbox import data_of, wait_until
from tests.upgrades.databases import Producer

ADVICE = "this release needs 1; upgrade outbox-relay"


def test_an_idle_one_says_which_side_to_upgrade(old, first_release):
    # Its heartbeat gives the advice. A sweep that came first would fail like a busy relay's call.
    relay = old.spawn(tick="1m", **first_release.variables)
    wait_until(
        lambda: old.count("outbox.relays where seen_at > started_at")
    )  # past its first sweeps
    old.admin.migrate()
    assert relay.wait(30) == 1
    assert ADVICE in old.log.read_text()


def test_a_busy_one_leaves_its_work_to_its_successor(old, receiver, first_release):
    old.db.execute("insert into outbox.subscriptions (url) values (%s)", [receiver.url])
    relay = old.spawn(lease="1s", **first_release.variables)
    producer = Producer(old, first_release)
    receiver.wait_for(20)
    old.admin.migrate()
    emitted = producer.stop()
    assert relay.wait(30) == 1
    # Caught in the middle of a call, it fails with the database's error. Its restart explains.
    assert ADVICE in old.cli("run", **first_release.variables).stderr

    old.deliver()
    first_arrivals = list(dict.fromkeys(data_of(receiver.requests)))
    assert sorted(first_arrivals, key=lambda n: n % 4) == sorted(emitted, key=lambda n: n % 4)


def test_this_release_does_not_run_on_schema_version_1(old):
    for command in ("run", "status"):
        assert "version 1 and this release needs" in (said := old.cli(command).stderr)
        assert "run `outbox-relay migrate`" in said
    old.admin.migrate()
