"""The options that no other test needs."""

import json
import subprocess
import sys

import pytest
import trustme

from outbox_relay.subscriptions.model import FIELDS
from outbox_relay.testing.postgres import free_port
from tests.support.outbox import wait_until
from tests.support.pgbouncer import is_open

PIN = "ab" * 32
# The option, what is typed, and the column as `--json` shows it.
WEBHOOK = [
    ("--url", "https://b.test", {"url": "https://b.test"}),
    ("--description", "text", {"description": "text"}),
    ("--event-types", "a.*,b", {"event_types": ["a.*", "b"]}),
    ("--tenant", "t", {"tenant": "t"}),
    ("--filter", '{"a": 1}', {"filter": {"a": 1}}),
    ("--starting-seq", "0", {"starting_seq": 0}),
    ("--self-service", None, {"self_service": True}),
    ("--no-active", None, {"active": False}),
    ("--envelope", "cloudevents", {"envelope": "cloudevents"}),
    ("--batch-size", "5", {"batch_size": 5}),
    ("--body-signature", "hex", {"body_signature": "hex"}),
    ("--header-prefix", "X-Shop", {"header_prefix": "X-Shop"}),
    ("--header", "A: b", {"header_names": ["A"]}),
    ("--secret", "whsec_YQ==", {"secret": "whsec_YQ=="}),
    ("--max-attempts", "2", {"max_attempts": 2}),
    ("--retry-schedule", "5s 1m", {"retry_schedule": [5, 60]}),
    ("--timeout", "3s", {"timeout": 3}),
    ("--rate-limit", "0.5", {"rate_limit": 0.5}),
    ("--max-in-flight", "7", {"max_in_flight": 7}),
    ("--expire-after", "1h", {"expire_after": 3600}),
    ("--no-ordered", None, {"ordered": False}),
    ("--hold-on-dead-letter", None, {"hold_on_dead_letter": True}),
    ("--no-retry-client-errors", None, {"retry_client_errors": False}),
    ("--pin", PIN, {"pinned_cert_sha256": [PIN]}),
    ("--client-key-ref", "kms://key", {"client_key_ref": "kms://key"}),
    ("--client-key-ciphertext", "YQ==", {}),
]
SIGNED = [
    ("--url", "https://b.test", {}),
    ("--signing", "ed25519", {"signing": "ed25519"}),
    ("--transform", "data", {"transform": "data"}),
    ("--oauth2", "token_url=https://c.test", {}),
    ("--oauth2", "client_secret=a=b", {}),
    ("--oauth2", "client_id=i", {"oauth2": {"token_url": "https://c.test", "client_id": "i"}}),
]
BROKER = [
    ("--url", "redis://a.test", {}),
    ("--topic", "orders", {"topic": "orders"}),
    ("--option", "password=p", {"option_names": ["password"]}),
]


@pytest.fixture
def run(outbox):
    return lambda *arguments: json.loads(outbox.ok(*arguments, "--json"))


@pytest.mark.parametrize("verb", ["add", "update"])
def test_every_setting_has_an_option_that_sets_it(outbox, run, tmp_path, verb):
    outbox.admin.event_types.publish("*")
    (pem := tmp_path / "ca.pem").write_bytes(trustme.CA().cert_pem.bytes())
    files = [
        (option, pem, {column: pem.read_text()})
        for option, column in (("--ca", "ca_pem"), ("--client-cert", "client_cert_pem"))
    ]
    checked = set()
    for options in (WEBHOOK + files, SIGNED, BROKER):
        words = [word for option, typed, _ in options for word in (option, typed) if word]
        if verb == "update":
            words += [outbox.subscribe("http://a.test")["id"], "--grace", "0"]
        wanted = {column: value for *_, shown in options for column, value in shown.items()}
        assert run("subscription", verb, *words).items() >= wanted.items()
        checked |= wanted.keys()
    assert {name for name, field in FIELDS.items() if field.is_shown} - checked == {"name"}
    assert outbox.count("outbox.subscriptions where client_key_ciphertext = 'YQ=='") == 1


def test_each_filter_narrows_a_replay_an_erasure_and_the_dead_letters(outbox, receiver, run):
    receiver.respond = 500
    for name in ("s", "other"):
        outbox.subscribe(name=name, tenant="*", max_attempts=1)
    labels = ["--key", "k", "--tenant", "t"]
    emit = ["emit", "a", "1", "--idempotency-key", "once", *labels]
    (event_id,) = run(*emit)
    assert run(*emit) == [event_id]
    outbox.emit(type="b", key="k")
    outbox.deliver()
    assert len(run("event", "k", "--limit", "1")) == 1

    times = ["--since", "1h", "--until", "0"]
    for narrowing, count in ((["--type", "a"], 1), (["--tenant", "t"], 1), (["--until", "1h"], 0)):
        assert run("replay", "--subscription", "s", *narrowing, "--dry-run")["count"] == count
    assert run("replay", *labels, *times, "--dry-run") == {"count": 1, "dry_run": True}
    chosen = ["--subscription", "s", "--error-code", "webhook_http_error", *times]
    newer, older = run("dlq", "list", *chosen)
    assert run("dlq", "list", *chosen, "--limit", "1", "--before", newer["id"]) == [older]
    assert run("dlq", "show", older["id"])["event"]["id"] == event_id
    assert run("delivery", "show", event_id, "s")["status"] == "failed"
    assert run("dlq", "discard", *chosen, "--dry-run")["count"] == 2
    assert run("dlq", "replay", *chosen)["count"] == 2
    assert (len(run("dlq", "list")), len(run("dlq", "list", "--all"))) == (2, 4)
    assert run("dlq", "discard", "--all")["count"] == 2
    assert run("dlq", "replay", "--all")["count"] == 0
    assert (
        run("erase", *labels, "--dry-run")["count"] == run("erase", *labels, "--yes")["count"] == 1
    )
    assert run("subscription", "remove", "s", "--force")["pending"] == 1


def test_upkeep_commands_answer_in_json(outbox, run):
    outbox.subscribe(name="s")
    assert run("migrate")["from"] == run("migrate")["to"]
    assert (run("rekey"), run("prune")) == ({"rekeyed": 1}, {"pruned": 0})
    assert run("subscription", "rotate-secret", "s", "--secret", "a")["secret"] == "whsec_YQ=="
    assert run("event-type", "publish", "a")["name"] == "a"
    assert run("event-type", "unpublish", "a") == {"cut_off": []}
    assert run("portal-token", "issue", "t")["token"]
    outbox.connect().execute("select txid_current()")
    findings = json.loads(outbox.cli("doctor", "--long-transaction", "1ms", "--json").stdout)
    assert {finding["check"] for finding in findings if not finding["ok"]} == {"relays", "vacuum"}


def test_listen_verifies_and_answers_as_it_is_told(outbox):
    port = free_port()
    options = ["--address", f"127.0.0.1:{port}", "--secret", "a", "--status", "418", "--json"]
    listener = outbox.launch(
        sys.executable, "-m", "outbox_relay", "listen", *options, stdout=subprocess.PIPE
    )
    wait_until(lambda: is_open(port))
    for secret, status in (("a", 418), ("b", 401)):
        added = outbox.subscribe(f"http://127.0.0.1:{port}", secret=secret)
        assert outbox.admin.subscriptions.test(added["id"])["status"] == status
        assert json.loads(listener.stdout.readline())["verified"] == (status == 418)
