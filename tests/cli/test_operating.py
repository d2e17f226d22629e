import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from outbox_relay import Admin, InvalidInput, OutboxError, Settings, emit_in_tx
from outbox_relay.testing.postgres import free_port
from tests.support.outbox import KEY, data_of, http, wait_until


def test_settings_come_from_files(tmp_path, monkeypatch):
    contents = {
        "DATABASE_URL": "postgres://a/b\r\n",
        "ENCRYPTION_KEY": f"{KEY}\n{KEY}\n",
        "ADMIN_TOKEN": "\ufefft\n",
    }
    for name, text in contents.items():
        (tmp_path / name).write_text(text)
        monkeypatch.setenv(f"OUTBOX_{name}_FILE", str(tmp_path / name))
    read = Settings()
    assert (read.database_url, len(read.encryption_keys()), read.admin_token) == (
        "postgresql://a/b",
        2,
        "t",
    )
    assert Settings(database_url="dbname=other").database_url == "dbname=other"
    (tmp_path / "ADMIN_TOKEN").write_text("\n")
    with pytest.raises(InvalidInput, match=r"OUTBOX_ADMIN_TOKEN_FILE: .* is empty"):
        Settings()
    (tmp_path / "ENCRYPTION_KEY").unlink()
    with pytest.raises(InvalidInput, match="OUTBOX_ENCRYPTION_KEY_FILE: cannot read"):
        Settings()
    monkeypatch.setenv("OUTBOX_DATABASE_URL", "dbname=x")
    with pytest.raises(InvalidInput, match="both set"):
        Settings()


def test_events_and_deliveries_are_listed(outbox):
    outbox.subscribe(name="s", tenant="t", event_types="order.*")
    older, newer = outbox.emit_many([1, 2], key=lambda _: "k", tenant="t")
    unmatched = outbox.emit(type="other")
    outbox.route()
    unrouted = outbox.emit()
    filters = [
        "--type",
        "order.*",
        "--subscription",
        "s",
        "--status",
        "Pending",
        "--since",
        "1h",
        "--until",
        "0",
    ]
    for command, cursor in (
        (["events", "--key", "k", "--tenant", "t"], "2"),
        (["delivery", "list"], "2.1"),
    ):
        first = outbox.ok(*command, *filters, "--limit", 1)
        assert (str(newer) in first, first.split()[-1]) == (True, cursor)
        (row,) = json.loads(outbox.ok(*command, *filters, "--before", cursor, "--json"))
        assert str(older) in row.values()
    for status, event_id in (("unmatched", unmatched), ("unrouted", unrouted)):
        assert [event["id"] for event in outbox.admin.events.search(status=status)] == [event_id]
    assert "status must be one of" in outbox.cli("events", "--status", "lost").stderr


def test_following_misses_no_event_that_commits_late_or_comes_to_fit(outbox, receiver):
    receiver.respond = 500
    outbox.subscribe(max_attempts=1, event_types="late")
    first = outbox.emit_many(range(3))
    every, failed = (outbox.admin.events.follow(limit=2, **f) for f in ({}, {"status": "failed"}))

    def news(feed):
        return [event["id"] for _ in range(3) for event in next(feed)]

    assert (news(every), news(failed)) == (first[1:], [])
    with outbox.connect() as slow:
        late = emit_in_tx(slow, "late", 1)
        early = outbox.emit_many(range(1500))
        outbox.deliver()
        assert (news(every), news(failed)) == (early, [])
    outbox.route()
    assert (news(every), news(failed)) == ([late], [])
    outbox.deliver()
    (notice,) = outbox.admin.events.search(type="outbox.*")
    assert (news(every), news(failed)) == ([notice["id"]], [late])
    for feed in (every, failed):
        feed.close()

    command = [
        sys.executable,
        "-m",
        "outbox_relay",
        "events",
        "--follow",
        "--type",
        "late",
        "--json",
    ]
    lines = outbox.launch(*command, stdout=subprocess.PIPE).stdout
    assert json.loads(lines.readline())["id"] == str(late)
    assert str(outbox.emit(type="late")) in lines.readline()


def test_pause_all_and_resume_all_leave_other_pauses_alone(outbox):
    for name in ("a", "b", "c"):
        outbox.subscribe(f"handler:{name}", name=name, active=name != "b")
    assert outbox.ok("subscription", "pause", "--all") == "Paused 2 subscriptions.\n"
    outbox.admin.subscriptions.pause("c")
    assert json.loads(outbox.ok("subscription", "resume", "--all", "--json")) == {"count": 1}
    listed = outbox.ok("subscription", "list", "--health", "paused", "--json")
    assert [row["name"] for row in json.loads(listed)] == ["b", "c"]
    assert outbox.ok("subscription", "list", "--tenant", "t") == "No subscriptions.\n"
    assert outbox.cli("subscription", "pause").returncode == 2


def test_skipping_a_backlog_keeps_what_is_scheduled_and_what_comes_after(outbox, receiver):
    outbox.subscribe(name="s", active=False)
    outbox.subscribe("handler:other")
    outbox.emit_many(range(6000), key=lambda n: n % 3 or None)
    outbox.route()  # only some of them
    outbox.emit("scheduled", deliver_at=datetime.now(UTC) + timedelta(days=1))
    outbox.ok("subscription", "resume", "s", "--skip-backlog")
    outbox.emit("new", key=1)
    outbox.ok("run", "--drain")
    assert data_of(receiver.requests) == ["new"]
    assert [row["pending"] for row in outbox.admin.subscriptions.list()] == [1, 6002]
    assert outbox.count("outbox.deliveries where status = 'discarded'") == 6000


def test_a_sanitized_copy_has_no_secret_and_sends_nothing(outbox, receiver):
    outbox.admin.event_types.publish("*")
    client = {"token_url": receiver.url, "client_id": "a", "client_secret": "b"}
    outbox.subscribe(receiver.url.replace("//", "//a:b@"), name="s", headers={"A": "b"})
    outbox.admin.subscriptions.rotate_secret("s")
    outbox.tenant("t").subscriptions.add(receiver.url, name="own", oauth2=client, signing="ed25519")
    outbox.subscribe("kafka://127.0.0.1:1", options={"client.id": "a"}, active=False)
    outbox.subscribe("handler:h")
    with outbox.running():
        wait_until(lambda: outbox.count("outbox.live_relays"))
        with pytest.raises(OutboxError, match="a relay is running"):
            outbox.admin.sanitize()
    outbox.tenant("t").portal_token()
    outbox.emit_many(range(3))
    outbox.route()
    outbox.emit(tenant="t")
    assert outbox.cli("sanitize", input=b"n\n").returncode
    assert outbox.cli("sanitize").returncode
    assert outbox.count("outbox.pending")

    assert "paused 4 subscriptions" in outbox.ok("sanitize", input=b"y\n", encryption_key=None)
    assert "sealed." not in str(outbox.rows("select * from outbox.subscriptions"))
    assert outbox.count("outbox.passes") == outbox.admin.status()["backlog"] == 0
    staging = {"encryption_key": "2e" * 32}
    with pytest.raises(InvalidInput, match="an operator has paused"):
        Admin(**outbox.settings | staging, tenant="t").subscriptions.resume("own")
    outbox.emit("in staging")
    outbox.ok("run", "--drain", **staging)
    assert receiver.requests == []
    outbox.ok("subscription", "resume", "s")
    outbox.ok("run", "--drain", **staging)
    assert data_of(receiver.requests) == ["in staging"]
    assert json.loads(outbox.ok("sanitize", "--yes", "--json")) == {"paused": 4}


@pytest.mark.parametrize("command", ["portal", "console"])
def test_the_servers_run_under_a_prefix(outbox, command):
    address = f"127.0.0.1:{free_port()}"
    token = outbox.ok("portal-token", "issue", "acme", "--ttl", "5m").strip()
    arguments = [command, "--address", address, "--prefix", "/hooks"]
    outbox.launch(sys.executable, "-m", "outbox_relay", *arguments, admin_token=token)

    def status():
        return http(f"http://{address}/hooks/api/status", Authorization=f"Bearer {token}")[0]

    assert wait_until(status) == 200
    assert json.loads(outbox.ok("portal-token", "revoke", "acme", "--json")) == {"count": 1}
    assert status() == (401 if command == "portal" else 200)


def test_a_relay_that_starts_during_sanitize_sends_nothing(outbox, receiver):
    outbox.subscribe()
    outbox.emit()
    sanitizing = outbox.connect()
    sanitizing.execute("lock table outbox.relays in exclusive mode")  # the first that it takes
    with outbox.running():
        outbox.wait_until_blocked()
        outbox.db.execute("insert into outbox.subscriptions (url) values ('handler:h')")
        wait_until(lambda: not outbox.count("outbox.subscriptions where needs_sealing"))
        assert outbox.count("outbox.unrouted") == 1
        sanitizing.rollback()
        receiver.wait_for(1)
