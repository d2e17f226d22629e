import json
from datetime import timedelta

import pytest

from outbox_relay import InvalidInput, verify
from outbox_relay.cli.yaml_file import read_manifest

FILE = """
x-usual: &usual
  timeout: 90m
  Max-Attempts: 3

event_types:
  - name: order.*
    description: Orders in Zürich
    example: {id: 1, paid: True, day: 2027-01-31, country: NO, code: "12"}
  - invoice.paid

subscriptions:
  - name: 007
    <<: *usual
    url: ${RECEIVER}/in   # a comment
    secret: ${SECRET}
    tenant: 0123
    event_types: [order.paid]
    filter: {total: 12345678901234567890.5}
    retry_schedule: [5s, 1m]
    ordered: no
    description: costs $${PRICE}
    headers:
      X-Version: 1.10
      Authorization: "Bearer ${SECRET}"
  - name: stream
    url: KAFKA://me:${PASSWORD}@127.0.0.1:1
    options: {linger.ms: 5, client.id: a}
  - name: keyed
    url: https://a.test
    signing: ed25519
    oauth2: {token_url: "https://a.test/token", client_id: a, client_secret: "${SECRET}"}
"""
SECRET = "hush: #1"


@pytest.fixture
def apply(outbox, receiver, monkeypatch):
    for name, value in (("RECEIVER", receiver.url), ("SECRET", SECRET), ("PASSWORD", "hush")):
        monkeypatch.setenv(name, value)
    return lambda text, **options: outbox.admin.apply(read_manifest(text), **options)


def state(outbox):
    return outbox.rows("select * from outbox.subscriptions"), outbox.admin.event_types.list()


def test_a_file_as_people_save_it_is_applied_once(outbox, receiver, apply, tmp_path):
    path = tmp_path / "outbox.yaml"
    path.write_bytes(FILE.replace("\n", "\r\n").encode("utf-16"))
    planned = outbox.ok("apply", path, "--dry-run")
    assert ("+ subscription 007" in planned, state(outbox)) == (True, ([], []))
    made = outbox.ok("apply", path)
    assert "Made 5 changes." in made
    assert not [word for word in ("hush", "whsk_", "whsec_", "/in") if word in planned + made]
    before = state(outbox)
    assert (
        outbox.ok("apply", "-", "--prune", input=FILE.encode("utf-8-sig")) == "Nothing to change.\n"
    )
    assert state(outbox) == before

    example = {"id": 1, "paid": True, "day": "2027-01-31", "country": "NO", "code": "12"}
    assert before[1][1]["example"] == example
    row = outbox.admin.subscriptions.show("007")
    assert (row["tenant"], row["ordered"], row["description"]) == ("0123", False, "costs ${PRICE}")
    assert (row["timeout"], str(row["filter"]["total"])) == (
        timedelta(minutes=90),
        "12345678901234567890.5",
    )
    outbox.admin.subscriptions.test("007")
    (request,) = receiver.requests
    verify(request.body, request.headers, SECRET)
    assert (request.headers["X-Version"], request.headers["Authorization"]) == (
        "1.10",
        f"Bearer {SECRET}",
    )


def test_what_is_left_out_goes_back_to_its_default_but_for_three(
    outbox, receiver, apply, monkeypatch
):
    apply(FILE)
    outbox.admin.subscriptions.pause("007")
    monkeypatch.setenv("PASSWORD", "hush2")
    text = FILE.replace(", client.id: a", "").replace("    description: Orders in Zürich\n", "")
    start, end = text.index("    <<:"), text.index("  - name: stream")
    text = text[:start] + "    url: ${RECEIVER}/in\n" + text[end:]
    changes = {change["name"]: change["fields"] for change in apply(text)}
    assert changes["order.*"] == {"description": ("Orders in Zürich", None)}
    assert changes["stream"].keys() == {"url", "options"}
    assert (changes["007"]["max_attempts"], "hush" in str(changes)) == ((3, None), False)
    assert outbox.admin.subscriptions.show("stream")["option_names"] == ["linger.ms"]
    row = outbox.admin.subscriptions.show("007")
    assert (row["active"], row["ordered"], row["tenant"], row["header_names"]) == (
        False,
        True,
        None,
        [],
    )
    outbox.admin.subscriptions.test("007")
    verify(receiver.requests[0].body, receiver.requests[0].headers, SECRET)
    assert apply(text) == []


def test_prune_takes_only_its_own_and_asks_before_dropping_a_queue(outbox, apply):
    outbox.admin.event_types.publish("by.hand")
    outbox.subscribe(name="by hand")
    outbox.subscribe(name="adopted")
    theirs = outbox.tenant("t").subscriptions.add("http://a.test", name="made")
    both = "subscriptions: [{name: made, url: 'handler:a'}, {name: adopted, url: 'handler:b'}]"
    assert [change["action"] for change in apply(f"{both}\nevent_types: [a]")] == [
        "add",
        "add",
        "update",
    ]
    assert apply("event_types: [a]", prune=True) == []
    outbox.emit()
    empty, before = b"subscriptions:\nevent_types: []", state(outbox)
    refused = outbox.cli("apply", "-", "--prune", input=empty)
    assert "'made': this would discard 1 pending deliveries" in refused.stderr
    assert ("--force" in refused.stderr, state(outbox)) == (True, before)
    changes = json.loads(outbox.ok("apply", "-", "--prune", "--force", "--json", input=empty))
    assert [(change["action"], change["name"]) for change in changes] == [
        ("remove", "made"),
        ("remove", "a"),
    ]
    assert changes[0]["fields"] == {"pending": [1, 0]}
    assert [row["name"] for row in outbox.admin.subscriptions.list()] == [
        "by hand",
        "adopted",
        "made",
    ]
    assert outbox.admin.subscriptions.show(theirs["id"])["url"] == "http://a.test"


def test_a_mistake_is_named_with_its_entry_and_field_and_changes_nothing(outbox, apply):
    start = "event_types: [a]\nsubscriptions:\n- {name: fine, url: 'handler:a'}\n- name: b\n  url: http://a.test\n"
    for rest, said in (
        ("  timeout: 5", r"subscriptions, entry 2 \(b\): timeout: '5' is not a duration"),
        ("  timout:", r"entry 2 \(b\): timout: no such field"),
        ("  max_attempts: 0", r"entry 2 \(b\): max_attempts must be 1 or more"),
        ("  secret: ${UNSET}", r"entry 2 \(b\): secret: the variable UNSET is not set"),
        ("  secret: $SECRET", "secret: write a variable as"),
        ("  secret: ${A:-b}", "secret: .* no default"),
        ("  event_types:\n  # - a", "event_types is empty"),
        ("  headers: {A: Bearer ${B}}", "line 6: put quotes around"),
        ("  url: again", "entry 2: url: given twice, again on line 6"),
        ("  tenant: *", "line 6: put quotes around"),
        ("  event_types: [${A}]", "line 6: put quotes around"),
        ("  secret: !hush", "secret: put quotes around"),
        ("\tordered: true", "line 6: indent with spaces"),
        ("- {name: b, url: 'handler:b'}", r"entry 3 \(b\): name: an earlier entry"),
        ("- url: handler:c", "entry 3: name is required"),
        ("- name: c", r"entry 3 \(c\): url is required"),
        ("subscription: []", "'subscription' is neither"),
        ("---\nevent_types: [{name: b, schema: [1]}]", r"event_types, entry 2 \(b\): schema"),
    ):
        with pytest.raises(InvalidInput, match=said):
            apply(start + rest)
    for text, said in (("# nothing", "neither"), ("subscriptions: {a: b}", "must be a list")):
        with pytest.raises(InvalidInput, match=said):
            apply(text, prune=True)
    assert state(outbox) == ([], [])


def test_an_empty_variable_does_not_clear_a_setting(monkeypatch):
    monkeypatch.setenv("PIN", "")
    with pytest.raises(InvalidInput, match=r"pinned_cert_sha256: \$\{PIN\} is empty"):
        read_manifest("subscriptions:\n- name: a\n  pinned_cert_sha256: ${PIN}")


def test_an_entry_for_a_customer_leaves_the_operators_namesake_alone_and_keeps_its_name(outbox):
    ours = outbox.subscribe(name="feed", tenant="*")
    entry = {"name": "feed", "url": "https://acme.test", "tenant": "acme", "self_service": True}
    outbox.admin.apply({"event_types": ["*"], "subscriptions": [entry]})
    assert outbox.admin.subscriptions.show(ours["id"])["tenant"] == "*"
    theirs = outbox.tenant("acme").subscriptions
    assert theirs.update("feed", name="feed", description="Ours")["description"] == "Ours"
    with pytest.raises(InvalidInput, match="cannot change the name"):
        theirs.update("feed", name="other")
