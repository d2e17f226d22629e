import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from outbox_relay import migration_statements
from outbox_relay.testing.postgres import free_port
from tests.support.outbox import ROOT, data_of, http, wait_until
from tests.support.pgbouncer import is_open


@pytest.mark.parametrize(
    ("command", "settings", "cause"),
    [
        ("run", {"database_url": None}, "OUTBOX_DATABASE_URL is not set"),
        ("run", {"database_url": "db:hush@5432"}, "OUTBOX_DATABASE_URL: write it as"),
        ("run", {"database_url": "CLOSED"}, "cannot reach the database"),
        ("run --workers 2", {"database_url": "EMPTY"}, "run `outbox-relay migrate`"),
        ("emit a 1", {"database_url": "EMPTY"}, "run `outbox-relay migrate`"),
        ("run", {"encryption_key": None}, "`outbox-relay keygen`"),
        ("run", {"tick": "soon"}, "OUTBOX_TICK"),
        ("run", {"metrics_address": "TAKEN"}, "cannot listen on"),
        ("run --app nowhere:relay", {}, "No module named 'nowhere'"),
        ("run --workers 0", {}, "--workers"),
        ("subscription show nobody", {}, "no subscription has the name"),
        ("subscription add example.test", {}, "url must be"),
        ("subscription add http://a.test --max-attempts 99999999999", {}, "out of range"),
        ("event nothing", {}, "no event has the id"),
        ("dlq replay", {}, "--all"),
        ("dlq list --since yesterday", {}, "not a time"),
        ("erase 12", {}, "not an event id"),
        ("listen --address 9000", {}, "host:port"),
    ],
)
def test_a_mistake_gets_one_clear_line(outbox, new_database, command, settings, cause):
    stand_ins = {
        "CLOSED": lambda: f"postgresql://me:hush@127.0.0.1:{free_port()}/x",
        "EMPTY": new_database,
        "TAKEN": lambda: outbox.receiver.url.removeprefix("http://"),
    }
    settings = {name: stand_ins[v]() if v in stand_ins else v for name, v in settings.items()}
    result = outbox.cli(*command.split(), **settings)
    assert result.returncode != 0
    assert re.fullmatch(r"error: [^\n]+\n", result.stderr), result.stderr
    assert cause in result.stderr
    assert "hush" not in result.stderr


def test_the_quickstart(outbox, empty_url):
    port = free_port()
    mine = {"database_url": empty_url, "encryption_key": outbox.ok("keygen").strip()}
    outbox.ok("migrate", **mine)
    listen = [sys.executable, "-m", "outbox_relay", "listen", "--address", f"127.0.0.1:{port}"]
    listener = outbox.launch(*listen, stdout=subprocess.PIPE)
    hint = wait_until(
        lambda: re.search(r"outbox-relay (subscription add .*)\n", outbox.log.read_text())
    )
    outbox.ok(*hint[1].split(), **mine)
    event_id = outbox.ok("emit", "order.paid", '{"id": 42}', **mine).strip()
    outbox.ok("run", "--drain", **mine)
    assert re.search(rf'verified {event_id} .*"data":{{"id": 42}}', listener.stdout.readline())
    assert http(f"http://127.0.0.1:{port}", "POST", b"\x1b[2J")[0] == 401
    assert re.search(r"REFUSED .*\\x1b\[2J", listener.stdout.readline())
    assert "attempt 1" in outbox.ok("event", event_id, **mine)


def test_a_subscriptions_life(outbox, receiver):
    def run(*arguments):
        return json.loads(outbox.ok("subscription", *arguments, "--json"))

    added = run(
        "add",
        receiver.url,
        "--name",
        "s",
        "--type",
        "a.*,b",
        "--type",
        "c",
        "--no-ordered",
        "--filter",
        "{}",
    )
    assert (added["event_types"], added["ordered"], added["secret"][:6]) == (
        ["a.*", "b", "c"],
        False,
        "whsec_",
    )
    updated = run("update", added["id"], "--timeout", "1m", "--clear", "filter")
    assert (updated["timeout"], updated["filter"], updated["ordered"]) == (60, None, False)
    assert [run(verb, "s")["health"] for verb in ("pause", "retry", "resume")] == [
        "paused",
        "paused",
        "stopped",  # since no relay is running
    ]
    assert run("rotate-secret", "s", "--grace", "0")["secret"] != added["secret"]
    assert run("test", "s")["delivered"]
    assert receiver.requests[0].json["type"] == "outbox.test"
    receiver.respond = 500
    assert outbox.cli("subscription", "test", "s").returncode == 1
    assert "whsec" not in outbox.ok("subscription", "show", "s") + outbox.ok("subscription", "list")
    run("remove", "s")
    assert run("list") == []


def test_the_jobs_of_the_person_on_call(outbox, receiver):
    receiver.respond = 404
    outbox.subscribe(name="acme[red]\x1b[2J", tenant="acme", retry_client_errors=False)
    ids = outbox.emit_many(["\u009b2J", 2], key=lambda _: "order-1", tenant="acme")
    outbox.emit(tenant="globex")
    outbox.deliver()

    status, letters, story = (
        outbox.ok(*c.split()) for c in ("status", "dlq list", "event order-1")
    )
    assert "Dead letters  2" in status
    assert "none running" in status
    assert re.search(r"acme\[red\]\\x1b\[2J +stopped .* no relay is running", status)
    assert all(str(event_id) in letters and str(event_id) in story for event_id in ids)
    assert "HTTP 404" in outbox.ok("dlq", "show", 1)
    assert not re.search("[\x1b\x9b]", status + letters + story)

    receiver.respond = 200
    assert (
        outbox.ok("dlq", "replay", "--since", "10m", "--dry-run")
        == "Would replay 2 dead letters.\n"
    )
    assert outbox.ok("dlq", "discard", ids[0]) == "Discarded 1 dead letter.\n"
    assert outbox.ok("dlq", "replay", "--since", "10m") == "Replayed 1 dead letter.\n"
    outbox.deliver()
    assert data_of(receiver.requests)[2:] == [2]
    outbox.ok("erase", "--tenant", "acme")
    assert outbox.rows("select tenant from outbox.events") == [("globex",)]


def test_status_keeps_watching(outbox):
    command = [sys.executable, "-m", "outbox_relay", "status", "--watch", "--json"]
    watcher = outbox.launch(*command, stdout=subprocess.PIPE)
    assert json.loads(watcher.stdout.readline())["backlog"] == 0
    outbox.emit()
    wait_until(lambda: json.loads(watcher.stdout.readline())["backlog"] == 1)


def test_a_secret_is_shown_for_a_webhook_and_not_for_a_handler(outbox, receiver):
    assert "whsec_" in outbox.ok("subscription", "add", receiver.url)
    assert "whsec_" not in outbox.ok("subscription", "add", "handler:ship")


def test_a_clone_can_be_imported_however_the_package_was_installed():
    """Python puts the current directory first. -S turns off the hook of an editable install."""
    program = "import outbox_relay; print(len(outbox_relay.migration_statements()))"
    libraries = {"PYTHONPATH": sysconfig.get_path("purelib")}
    shown = subprocess.check_output([sys.executable, "-S", "-c", program], cwd=ROOT, env=libraries)
    assert int(shown) == len(migration_statements())


@pytest.mark.parametrize("binaries", ["", "embedded"])
def test_the_demo_runs_and_cleans_up(outbox, binaries):
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        chosen = {"OUTBOX_POSTGRES_BIN": binaries} if binaries else {}
        shown = outbox.ok("demo", TMPDIR=directory, **chosen)
        assert (shown.count("✓"), os.listdir(directory)) == (4, [])
    assert outbox.count("outbox.events") == 0  # OUTBOX_DATABASE_URL was set, and left alone


def test_the_demo_ignores_modules_in_its_directory_and_says_why_a_relay_fails(tmp_path):
    (tmp_path / "uvloop.py").write_text("raise RuntimeError('a broken install')")
    demo = [Path(sys.executable).with_name("outbox-relay"), "demo"]
    assert subprocess.run(demo, cwd=tmp_path, capture_output=True).returncode == 0
    broken = os.environ | {"PYTHONPATH": str(tmp_path)}
    failed = subprocess.run(demo, env=broken, capture_output=True, text=True)
    assert failed.returncode == 1
    assert "could not start: RuntimeError: a broken install" in failed.stderr


def test_the_demo_keeps_running_with_a_console(outbox):
    demo = outbox.launch(
        sys.executable, "-m", "outbox_relay", "demo", "--console", stdout=subprocess.PIPE
    )
    try:
        url, token = wait_until(
            lambda: re.search(r"(http\S+)/#token=(\S+)", demo.stdout.readline())
        ).groups()
        wait_until(
            lambda: '"delivered"' in http(f"{url}/api/events", Authorization=f"Bearer {token}")[1]
        )
    finally:
        demo.send_signal(signal.SIGTERM)
        assert demo.wait(30) == 0
    assert not is_open(int(url.rpartition(":")[2]))
