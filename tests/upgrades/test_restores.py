"""Databases that come from a dump."""

import gzip

import pytest

from outbox_relay import migration_statements, verify
from outbox_relay.subscriptions.signing import public_key
from outbox_relay.web import portal_app
from tests.support.oauth2 import TokenServer
from tests.support.outbox import ROOT, data_at, data_of, http
from tests.support.web import serving
from tests.upgrades.databases import ALL_VERSIONS, dump_schema, psql, run

PORTAL_TOKEN = "obx_fdadad15.06igdPXqIykS468pQvDRqkaxav4mbkdDyfkDQs8"


def restore(outbox, postgres, version):
    """A dump is never regenerated: every later migration is held to it."""
    dump = gzip.decompress((ROOT / f"tests/dumps/version_{version}.sql.gz").read_bytes())
    psql(postgres, outbox.url, dump.decode(), "-1")
    outbox.ok("migrate")


def test_a_database_from_schema_version_1_opens_and_delivers(blank, postgres, receiver):
    restore(blank, postgres, 1)
    assert blank.count("outbox.deliveries where status = 'delivered'") == 1
    blank.admin.subscriptions.update("shop", tenant="t", url=receiver.url, active=True)
    assert blank.admin.dead_letters.replay(all=True) == 1
    blank.emit("new", key="k", tenant="t")
    blank.deliver(retention="36500d")
    assert data_of(receiver.requests) == ["held", "behind it", "unrouted", "new"]
    for request in receiver.requests:
        verify(request.body, request.headers, "second secret")
        assert request.headers["X-Token"] == "sealed header"


def test_a_database_from_schema_version_2_opens_and_delivers(blank, postgres, receiver):
    restore(blank, postgres, 2)
    ours = blank.admin.subscriptions
    with serving(portal_app(blank.admin)) as url:
        page = http(f"{url}/api/event-types", Authorization=f"Bearer {PORTAL_TOKEN}")
    assert "Orders." in page[1]
    assert (ours.show("stream")["option_names"], ours.show("stream")["pending"]) == (
        ["linger.ms"],
        4,
    )
    with TokenServer() as server:
        ours.update("ours", url=f"{receiver.url}/ours", oauth2=server.client, active=True)
        theirs = ours.update("theirs", tenant="t", url=f"{receiver.url}/theirs")
        assert blank.admin.dead_letters.replay(all=True) == 1
        blank.start(retention="36500d", lease="500ms")
        receiver.wait_for(7)
    assert data_at(receiver, "/theirs") == ["held", "behind it", "unrouted"]
    first, *_ = (request for request in receiver.requests if request.path == "/ours")
    assert first.json == {"said": "delivered", "note": "delivered"}
    verify(first.body, first.headers, "a secret")
    last = [request for request in receiver.requests if request.path == "/theirs"][-1]
    assert (last.json["specversion"], last.headers["X-Token"]) == ("1.0", "sealed header")
    for key in (theirs["public_key"], public_key("whsk_" + "A" * 43 + "=", "ed25519")):
        verify(last.body, last.headers, key)
    assert blank.admin.rekey() == 3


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
