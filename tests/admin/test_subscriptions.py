import socket

import psycopg
import pytest
import trustme
from psycopg.types.json import Jsonb

from outbox_relay import InvalidInput, OutboxError, verify
from outbox_relay.values.jsonable import to_json
from tests.support.outbox import KEY, data_of, wait_until

NEW_KEY = "2e" * 32
PEM = trustme.CA().cert_pem.bytes().decode()
BAD_ROWS = [
    *(
        ({"url": url}, "url")
        for url in ("ftp://a", "http://", "http://a b", "a.test", "handler:", "http://a:0")
    ),
    ({"url": None}, "url is required"),
    ({"active": None}, "active is required"),
    *(({"event_types": types}, "event_types") for types in ([], ["a*"], ["a.*.b"], [""])),
    ({"secret": "whsec_hush!"}, "padded base64"),
    ({"secret": ""}, "secret"),
    ({"envelope": "xml"}, "envelope"),
    ({"body_signature": "md5"}, "body_signature"),
    ({"header_prefix": "a b"}, "header_prefix"),
    ({"header_prefix": "Webhook"}, "header_prefix"),
    ({"headers": {"A": "hush\r\nB: c"}}, "line breaks"),
    ({"headers": {"A\nB": "hush"}}, "headers"),
    ({"headers": {"Webhook-Signature": "hush"}}, "signature"),
    ({"headers": {"x-webhook-signature": "hush"}, "body_signature": "hex"}, "signature"),
    ({"batch_size": 0}, "batch_size"),
    ({"batch_size": 2, "envelope": "raw"}, "cloudevents envelope"),
    ({"timeout": "0s"}, "timeout"),
    ({"retry_schedule": []}, "retry_schedule"),
    *(({name: 0}, name) for name in ("max_attempts", "rate_limit", "max_in_flight")),
    ({"url": "http://a.test", "pinned_cert_sha256": ["0" * 64]}, "https"),
    ({"pinned_cert_sha256": ["abc"]}, "64 hex"),
    ({"client_cert_pem": PEM}, "go together"),
    (
        {"client_cert_pem": f"{PEM} BEGIN PRIVATE KEY hush", "client_key_ref": "file:///k"},
        "never stored",
    ),
    ({"client_cert_pem": PEM, "client_key_ref": "kms://arn"}, "client_key_ciphertext"),
]


def test_a_bad_row_is_refused_by_name_and_never_echoed(outbox, postgres):
    for fields, cause in BAD_ROWS:
        row = {"url": "https://a.test", "secret": "hush"} | fields
        columns = ", ".join(row)
        with pytest.raises(psycopg.errors.CheckViolation, match=cause) as by_table:
            outbox.db.execute(
                f"insert into outbox.subscriptions ({columns}) "
                f"select {columns} from jsonb_populate_record(null::outbox.subscriptions, %s)",
                [Jsonb(row)],
            )
        with pytest.raises(InvalidInput, match=cause) as by_admin:
            outbox.admin.subscriptions.add(**row)
        assert "hush" not in f"{by_table.value} {by_admin.value}"
    assert "hush" not in postgres.log.read_text()
    assert outbox.count("outbox.subscriptions") == 0


def test_fields_as_people_type_them(outbox):
    row = outbox.subscribe(
        " HTTPS://Bücher.test/Hook \n",
        envelope="Raw",
        event_types=" a.*, b ",
        retry_schedule="1S, 2 min",
        headers="A: b\r\nC: d:e",
        tenant=7,
        filter='{"a": 1}',
    )
    assert (row["url"], row["envelope"]) == ("https://Bücher.test/Hook", "raw")
    assert (row["event_types"], row["header_names"]) == (["a.*", "b"], ["A", "C"])
    assert [step.seconds for step in row["retry_schedule"]] == [1, 120]
    assert (row["tenant"], row["filter"]) == ("7", {"a": 1})
    with pytest.raises(InvalidInput, match="max_atempts: no such field"):
        outbox.subscribe(max_atempts=3)


def test_plain_secrets_are_sealed_by_a_running_relay(outbox, receiver):
    outbox.start(tick="1h")
    outbox.subscribe(headers={"A": "1"})
    outbox.db.execute(
        """update outbox.subscriptions set secret = 'new', headers = headers || '{"B": "2"}'"""
    )
    wait_until(
        lambda: outbox.value(
            "select secret ~ '^sealed' and headers ->> 'B' <> '2' from outbox.subscriptions"
        )
    )
    outbox.emit()
    (request,) = receiver.wait_for(1)
    verify(request.body, request.headers, "new")
    assert (request.headers["A"], request.headers["B"]) == ("1", "2")


def test_rekey_moves_every_secret_to_the_newest_key(outbox, receiver):
    outbox.subscribe(name="s", secret="old", headers={"A": "1"})
    outbox.admin.subscriptions.rotate_secret("s", secret="new")
    assert "has none of the keys" in outbox.cli("run", encryption_key=NEW_KEY).stderr
    assert "Rekeyed 1 subscription." in outbox.ok(
        "rekey", encryption_key=f"{NEW_KEY.upper()}, {KEY}"
    )
    with pytest.raises(OutboxError, match="has none of the keys"):
        outbox.subscribe()
    outbox.emit()
    outbox.deliver(encryption_key=NEW_KEY)
    (request,) = receiver.requests
    for secret in ("old", "new"):
        verify(request.body, request.headers, secret)
    assert request.headers["A"] == "1"


def test_a_secret_that_will_not_open_stops_only_its_subscription(outbox, receiver):
    outbox.subscribe("/good")
    broken = outbox.subscribe("/broken", name="broken")
    outbox.db.execute(
        "update outbox.subscriptions set secret = "
        "(select secret from outbox.subscriptions where name is null)"
    )
    event_id = outbox.emit()
    outbox.ok("run", "--drain")
    assert [request.path for request in receiver.requests] == ["/good"]
    assert outbox.health(broken) == "stopped"
    assert "copied from another row" in outbox.ok("event", event_id)
    assert "1 of 2 subscriptions were not rekeyed" in outbox.cli("rekey").stderr
    outbox.admin.subscriptions.rotate_secret("broken", grace="0")
    outbox.deliver()
    assert receiver.requests[1].path == "/broken"


def test_remove_wants_force_when_work_would_be_lost(outbox):
    outbox.subscribe(name="s", active=False)
    outbox.emit()
    with pytest.raises(InvalidInput, match="set force to go ahead"):
        outbox.admin.subscriptions.remove("s")  # the event is not even routed yet
    outbox.db.execute("select outbox.route(0)")
    with pytest.raises(InvalidInput, match="1 pending deliveries and 0 dead letters"):
        outbox.admin.subscriptions.remove("s")
    outbox.admin.subscriptions.update("s", active=True, max_attempts=1)
    outbox.receiver.respond = 500
    outbox.deliver()
    with pytest.raises(InvalidInput, match="0 pending deliveries and 1 dead letters"):
        outbox.admin.subscriptions.remove("s")
    outbox.admin.subscriptions.remove("s", force=True)
    assert outbox.admin.subscriptions.list() == []


@pytest.mark.parametrize("by", ["update", "SQL"])
def test_replacing_a_secret_ends_every_grace(outbox, receiver, by):
    subscriptions = outbox.admin.subscriptions
    outbox.subscribe(name="s", secret="first")
    subscriptions.rotate_secret("s", secret="second")
    until = "(old_secrets -> 0 ->> 'until')::timestamptz"
    left = outbox.value(f"select date_part('epoch', {until} - now()) from outbox.subscriptions")
    assert 23 * 3600 < left < 24 * 3600
    with pytest.raises(InvalidInput, match="rotate it"):
        subscriptions.update("s", secret="third", grace="1h")
    if by == "SQL":
        outbox.db.execute("update outbox.subscriptions set secret = 'third'")
    else:
        subscriptions.update("s", secret="third")
    outbox.emit()
    outbox.deliver()
    (request,) = receiver.requests
    verify(request.body, request.headers, "third")
    assert " " not in request.headers["webhook-signature"]


def test_wider_filters_reach_routed_events_only_by_a_backfill(outbox, receiver):
    outbox.subscribe(name="s", event_types="a", filter={"n": 1}, starting_seq=0, active=False)
    for event_type, n in (("a", 1), ("a", 2), ("b", 2)):
        outbox.emit({"n": n}, event_type)
    outbox.db.execute("select outbox.route(0)")
    outbox.admin.subscriptions.update("s", event_types="a,b", filter={"n": 2}, active=True)
    outbox.deliver()
    assert data_of(receiver.requests) == [{"n": 1}]
    outbox.admin.subscriptions.update("s", starting_seq=0)
    outbox.deliver()
    assert data_of(receiver.requests) == [{"n": 1}, {"n": 2}, {"n": 2}]


def test_no_url_that_the_table_accepts_stops_a_relay(outbox, receiver, monkeypatch):
    def no_such_name(*_, **__):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", no_such_name)
    hosts = [
        "xn--a.test",
        "a" * 70 + ".test",
        "a..b",
        "[::1::]",
        "\u2100.test",
        "a\\b",
        "%zz",
        "127.1",
    ]
    urls = [
        *(f"http://{host}/" for host in hosts),
        receiver.url.replace("//", f"//u:{'p' * 4000}@"),
    ]
    for url in urls:
        outbox.db.execute(
            "insert into outbox.subscriptions (url, max_attempts) values (%s, 1)", [url]
        )
    outbox.emit()
    outbox.start(allow_networks="127.0.0.1/32")
    stopped = "outbox.subscriptions where fault is not null"
    wait_until(lambda: outbox.count(stopped) + outbox.count("outbox.attempts") == len(urls))
    assert len(receiver.requests) == 1


@pytest.mark.parametrize(
    "text",
    ['{"n": 1e5000}', '{"n": 12345678901234567890.5}', "[" * 1100 + "]" * 1100],
    ids=["huge", "long", "deep"],
)
def test_a_filter_that_python_cannot_hold_is_applied_and_shown(outbox, receiver, text):
    insert = "insert into outbox.subscriptions (name, url, filter) values ('s', %s, %s)"
    outbox.db.execute(insert, [receiver.url, text])
    for payload in (text, '{"n": 12345678901234567890.6}'):
        outbox.db.execute("select outbox.emit('a', %s)", [payload])
    outbox.ok("run", "--drain")
    (request,) = receiver.requests
    assert text.encode() in request.body
    shown = outbox.admin.subscriptions.show("s")["filter"]
    as_text = shown if isinstance(shown, str) else to_json(shown)
    assert outbox.value("select %s::jsonb = %s::jsonb", as_text, text)
    assert all(outbox.ok("subscription", "show", "s", *flags) for flags in ([], ["--json"]))


@pytest.mark.parametrize("number", ["1e5000", "12345678901234567890.5", "0.1", "-1e-400"])
def test_a_filter_keeps_its_numbers_through_the_command(outbox, number):
    text = f'{{"n": {number}}}'
    printed = outbox.ok("subscription", "add", "handler:h", "--filter", text, "--json")
    same = "select filter = %s::jsonb and filter = %s::jsonb -> 'filter' from outbox.subscriptions"
    assert outbox.value(same, text, printed)


def test_a_filter_that_cannot_be_stored_is_refused(outbox):
    too_large = [
        "[" * 5000 + "]" * 5000,
        '{"n": 1e999999}',
        f"[{'1e131000,' * 9000}1]",
        ["x" * 70000],
    ]
    for bad in ('{"n": NaN}', {"n": float("inf")}, *too_large):
        with pytest.raises(InvalidInput):
            outbox.subscribe(filter=bad)
    with pytest.raises(psycopg.errors.CheckViolation, match="too deep"):
        outbox.db.execute(
            "insert into outbox.subscriptions (url, filter) values ('handler:h', %s)",
            ["[" * 3000 + "]" * 3000],
        )


@pytest.mark.parametrize(
    "damage",
    [
        """old_secrets = '[{"until": "soon"}]', headers = '{"A": "not sealed"}'""",
        "old_client = '7'",
        "consecutive_failures = 2147483647",
        "probe_at = 'infinity'",
    ],
)
def test_no_row_stops_a_relay(outbox, receiver, damage):
    receiver.respond = lambda request: 200 if request.path == "/good" else 500
    outbox.subscribe("/good")
    outbox.subscribe("/bad", name="bad", max_attempts=1)
    outbox.db.execute(f"update outbox.subscriptions set {damage} where name = 'bad'")
    outbox.emit()
    outbox.ok("run", "--drain")
    assert "/good" in [request.path for request in receiver.requests]
