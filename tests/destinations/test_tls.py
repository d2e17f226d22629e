import ssl
import subprocess

import boto3
import pytest
import trustme
from moto.server import ThreadedMotoServer

from tests.support.outbox import wait_until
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


@pytest.mark.parametrize("version", VERSIONS)
def test_the_old_certificate_is_a_fallback_for_the_grace(outbox, tmp_path, version):
    server = outbox.enter_context(TlsReceiver(CLIENTS, version=version))
    old = client_fields(CLIENTS, tmp_path / "old")
    outbox.subscribe(server.url, name="s", ca_pem=server.ca_pem, max_attempts=1, **old)
    outbox.admin.subscriptions.update("s", **client_fields(STRANGERS, tmp_path / "new"))
    assert last_attempt(outbox) == (None, None)
    outbox.admin.subscriptions.update("s", grace="0")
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
