"""Databases that come from a dump."""

import gzip

import pytest

from outbox_relay import migration_statements, verify
from tests.support.outbox import ROOT, data_of
from tests.upgrades.databases import ALL_VERSIONS, dump_schema, psql, run


def test_a_database_from_schema_version_1_opens_and_delivers(blank, postgres, receiver):
    """The dump is never regenerated: every later migration is held to it."""
    dump = gzip.decompress((ROOT / "tests/dumps/version_1.sql.gz").read_bytes())
    psql(postgres, blank.url, dump.decode(), "-1")
    blank.ok("migrate")
    assert blank.count("outbox.deliveries where status = 'delivered'") == 1
    blank.admin.subscriptions.update("shop", tenant="t", url=receiver.url, active=True)
    assert blank.admin.dead_letters.replay(all=True) == 1
    blank.emit("new", key="k", tenant="t")
    blank.deliver(retention="36500d")
    assert data_of(receiver.requests) == ["held", "behind it", "unrouted", "new"]
    for request in receiver.requests:
        verify(request.body, request.headers, "second secret")
        assert request.headers["X-Token"] == "sealed header"


@pytest.mark.parametrize("version", ALL_VERSIONS)
def test_a_schema_restored_without_rows_migrates_and_delivers(
    blank, postgres, new_database, receiver, version
):
    run(original := new_database(), *migration_statements(0, version))
    psql(postgres, blank.url, dump_schema(postgres, original), "-1")
    assert blank.admin.migrate() == version
    blank.subscribe()
    blank.emit_many([1, 2], key=lambda _: "k")
    blank.deliver(lease="500ms")  # claims pause for a lease, as after a crash
    assert data_of(receiver.requests) == [1, 2]
    assert blank.violations() == []
