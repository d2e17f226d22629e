import ssl
import subprocess
from contextlib import suppress
from datetime import timedelta

import boto3
import pytest
import trustme
from moto.server import ThreadedMotoServer

from tests.support.outbox import data_of, wait_until
from tests.support.sockets import raw_server, read_request
from tests.support.tls import TlsReceiver, client_fields

CLIENTS, STRANGERS = trustme.CA(), trustme.CA()
VERSIONS = [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3]


def last_attempt(outbox):
    outbox.emit()
    outbox.deliver()
    query = "select error_code, split_part(error, ':', 1) from outbox.attempts order by started_at"
    return outbox.rows(query)[-1]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        (None, None),
        ("pin", "cert_pin_mismatch"),
        ("ca", "handshake_failure"),
        ("host name", "handshake_failure"),
        ("client", "handshake_failure"),
    ],
)
def test_pin_ca_host_name_and_client_certificate_all_apply(
    outbox, tmp_path, version, wrong, reason
):
    name = "other.test" if wrong == "host name" else "127.0.0.1"
    server = outbox.enter_context(TlsReceiver(CLIENTS, name, version))
    as_openssl_prints = ":".join(server.pin[n : n + 2] for n in range(0, 64, 2)).upper()
    outbox.subscribe(
        server.url,
        max_attempts=1,
        ca_pem=TlsReceiver().ca_pem if wrong == "ca" else server.ca_pem.replace("\n", "\r\n"),
        pinned_cert_sha256=["0" * 64, "1" * 64 if wrong == "pin" else as_openssl_prints],
        **client_fields(STRANGERS if wrong == "client" else CLIENTS, tmp_path / "a key.pem"),
    )
    assert last_attempt(outbox) == (reason and "WEBHOOK_MTLS_FAILURE", reason)
    assert len(server.requests) == (0 if wrong else 1)


def test_an_unknown_ca_is_refused_by_default(outbox):
    server = outbox.enter_context(TlsReceiver())
    outbox.subscribe(server.url, max_attempts=1)
    assert last_attempt(outbox)[0] == "WEBHOOK_TLS_ERROR"


def test_a_pin_alone_adds_to_the_systems_cas(outbox, tmp_path):
    server = outbox.enter_context(TlsReceiver())
    outbox.subscribe(server.url, max_attempts=1, pinned_cert_sha256=server.pin)
    assert last_attempt(outbox) == ("WEBHOOK_MTLS_FAILURE", "handshake_failure")
    (tmp_path / "trusted.pem").write_text(server.ca_pem)
    outbox.emit("trusted")
    outbox.ok("run", "--drain", SSL_CERT_FILE=tmp_path / "trusted.pem")
    assert data_of(server.requests) == ["trusted"]


def test_an_intermediate_will_do_as_the_ca(outbox):
    server = outbox.enter_context(TlsReceiver(ca=trustme.CA().create_child_ca()))
    outbox.subscribe(server.url, max_attempts=1, ca_pem=server.ca_pem)
    assert last_attempt(outbox) == (None, None)


def test_a_server_may_ask_for_the_certificate_after_the_handshake(outbox, tmp_path):
    server, shown = TlsReceiver(CLIENTS), []
    server.context.post_handshake_auth = True

    def handle(conn):
        with server.context.wrap_socket(conn, server_side=True) as secure:
            read_request(secure)
            secure.verify_client_post_handshake()
            secure.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
            secure.settimeout(0.05)
            while not shown:
                with suppress(TimeoutError, ValueError):
                    secure.recv(1)
                with suppress(ValueError):
                    shown.extend(filter(None, [secure.getpeercert()]))
            secure.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")

    url = f"https://127.0.0.1:{outbox.enter_context(raw_server(handle))}"
    fields = client_fields(CLIENTS, tmp_path / "key")
    outbox.subscribe(url, max_attempts=1, ca_pem=server.ca_pem, **fields)
    assert last_attempt(outbox) == (None, None)
    assert shown[0]["subjectAltName"] == (("DNS", "relay.test"),)


def test_subscriptions_to_one_host_never_share_a_connections_trust(outbox, tmp_path):
    server = outbox.enter_context(TlsReceiver(CLIENTS))
    good = client_fields(CLIENTS, tmp_path / "key") | {"ca_pem": server.ca_pem}
    outbox.subscribe(f"{server.url}/good", event_types="first", **good)
    for fields in ({"ca_pem": server.ca_pem}, good | {"pinned_cert_sha256": "0" * 64}):
        outbox.subscribe(f"{server.url}/bad", event_types="second", max_attempts=1, **fields)
    outbox.start()
    for event_type in ("first", "second"):
        outbox.emit(type=event_type)
        outbox.wait_until_idle()
    assert [request.path for request in server.requests] == ["/good"]


@pytest.mark.parametrize(("version", "grace"), [(VERSIONS[0], "0"), (VERSIONS[1], "100ms")])
def test_the_old_certificate_is_a_fallback_for_the_grace(outbox, tmp_path, version, grace):
    server = outbox.enter_context(TlsReceiver(CLIENTS, version=version))
    old = client_fields(CLIENTS, tmp_path / "old")
    outbox.subscribe(server.url, name="s", ca_pem=server.ca_pem, max_attempts=1, **old)
    outbox.admin.subscriptions.update("s", **client_fields(STRANGERS, tmp_path / "new"))
    assert last_attempt(outbox) == (None, None)
    left = "select (old_client ->> 'until')::timestamptz - now() from outbox.subscriptions"
    assert timedelta(hours=23) < outbox.value(left) < timedelta(hours=24)
    outbox.admin.subscriptions.update("s", grace=grace)
    wait_until(lambda: (outbox.value(left) or timedelta()) <= timedelta())
    assert last_attempt(outbox) == ("WEBHOOK_MTLS_FAILURE", "handshake_failure")


def test_a_missing_key_stops_only_its_subscription_visibly(outbox, receiver, tmp_path):
    server = outbox.enter_context(TlsReceiver(CLIENTS))
    key = tmp_path / "key"
    broken = outbox.subscribe(server.url, ca_pem=server.ca_pem, **client_fields(CLIENTS, key))
    outbox.subscribe()
    key.rename(tmp_path / "away")
    outbox.emit()
    outbox.start()
    wait_until(lambda: outbox.health(broken) == "stopped")
    wait_until(lambda: outbox.count("outbox.attempts") == 1)
    (tmp_path / "away").rename(key)
    outbox.admin.subscriptions.resume(broken["id"])
    assert server.wait_for(1)[0].headers["webhook-attempt"] == "1"
    assert outbox.health(broken) == "healthy"


@pytest.fixture
def kms_arn(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name, value in {
        "ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": "dummy",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": "/dev/null",
        "SHARED_CREDENTIALS_FILE": "/dev/null",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    yield boto3.session.Session().client("kms", "eu-west-1").create_key()["KeyMetadata"]["Arn"]
    server.stop()


def test_a_kms_alias_may_move_on_to_a_newer_key(outbox, tmp_path, kms_arn):
    kms = boto3.session.Session().client("kms", "eu-west-1")
    kms.create_alias(AliasName="alias/webhooks", TargetKeyId=kms_arn)
    server = outbox.enter_context(TlsReceiver(CLIENTS))
    fields = client_fields(CLIENTS, tmp_path / "key") | {
        "client_key_pem": (tmp_path / "key").read_text(),
        "client_key_ref": f"kms://{kms_arn.rpartition(':')[0]}:alias/webhooks",
    }
    added = outbox.subscribe(server.url, ca_pem=server.ca_pem, **fields)
    key = ["--client-key", tmp_path / "key", "--client-key-ref", fields["client_key_ref"]]
    outbox.ok("subscription", "update", added["id"], *key)
    kms.delete_alias(AliasName="alias/webhooks")
    newer = kms.create_key()["KeyMetadata"]["Arn"]
    kms.create_alias(AliasName="alias/webhooks", TargetKeyId=newer)
    assert last_attempt(outbox) == (None, None)


def test_a_kms_key_works_and_no_secret_reaches_a_dump_or_a_log(outbox, postgres, tmp_path, kms_arn):
    server = outbox.enter_context(TlsReceiver(CLIENTS))
    server.respond = lambda request: 500 if request.headers["webhook-attempt"] == "1" else 200
    key, cert, ca = (tmp_path / name for name in ("key", "cert", "ca"))
    cert.write_text(client_fields(CLIENTS, key)["client_cert_pem"], "utf-8-sig", newline="\r\n")
    ca.write_text(server.ca_pem)
    outbox.ok(
        "subscription", "add", server.url.replace("//", "//me:hush-url@"), "--name", "s",
        "--ca", ca, "--client-cert", cert, "--client-key", key, "--client-key-ref", f"kms://{kms_arn}",
        "--secret", "-", "--header", "X-Token: hush-header", input=b"hush-secret\r\n",
    )  # fmt: skip
    private = ["hush", "aHVzaC", "whsec_aHV", key.read_text().splitlines()[1], "PRIVATE KEY-----"]
    key.unlink()
    private.append(outbox.admin.subscriptions.rotate_secret("s")["secret"])
    outbox.db.execute(
        "insert into outbox.subscriptions (url, secret, headers, active) "
        """values ('https://me:hush-sql@hooks.test/', 'hush-sql', '{"A": "hush-sql"}', false)"""
    )
    outbox.emit("private-payload")
    relay = outbox.spawn("--log-level", "debug")
    server.wait_for(2)
    relay.terminate()
    relay.wait()

    dump = subprocess.check_output([postgres.bin / "pg_dump", outbox.url], text=True)
    logs, shown = outbox.log.read_text(), outbox.ok("subscription", "list", "--json")
    assert kms_arn in dump
    assert "attempt failed" in logs
    assert [text for text in private if text in dump + logs + shown] == []
    assert "private-payload" not in logs
    assert server.requests[0].headers["X-Token"] == "hush-header"
