import re
import signal

import pytest
import trustme
from aiohttp import web

from outbox_relay import Admin, InvalidInput, Settings
from outbox_relay.testing import RecordingReceiver
from outbox_relay.testing.postgres import free_port
from tests.support.oauth2 import TokenServer
from tests.support.outbox import data_of, wait_until
from tests.support.tinyproxy import Tinyproxy
from tests.support.tls import TlsReceiver, client_fields


@pytest.fixture
def proxy(tmp_path):
    server = Tinyproxy(tmp_path)
    server.start()
    yield server
    server.stop()


def through(outbox, proxy, **settings):
    return Admin(**outbox.settings | {"proxy_url": proxy.url} | settings)


def test_http_https_mtls_and_pins_all_go_through_it(outbox, receiver, proxy, tmp_path):
    ca = trustme.CA()
    with TlsReceiver(client_ca=ca) as secure:
        tls = client_fields(ca, tmp_path / "key") | {"ca_pem": secure.ca_pem, "max_attempts": 1}
        outbox.subscribe()
        outbox.subscribe(f"{secure.url}/good", pinned_cert_sha256=secure.pin, **tls)
        outbox.subscribe(
            f"{secure.url}/bad", pinned_cert_sha256="0" * 64, event_types="once", **tls
        )
        outbox.subscribe(f"https://127.0.0.1:{free_port()}", event_types="once", max_attempts=1)
        outbox.emit(type="once")
        outbox.emit_many(range(150), key=lambda _: "one key")
        outbox.deliver(proxy_url=proxy.url, max_concurrent_deliveries=8)
    assert {request.path for request in secure.requests} == {"/good"}
    assert len(secure.requests) == len(receiver.requests) == proxy.requests("POST http://") == 151
    assert proxy.requests("CONNECT") < 10  # a tunnel is used again
    assert not any("Proxy-Authorization" in r.headers for r in receiver.requests + secure.requests)
    errors = sorted(letter["error"][:26] for letter in outbox.admin.dead_letters.list())
    assert errors == ["cert_pin_mismatch: the ser", "the proxy could not connec"]


def test_a_token_is_fetched_through_it(outbox, receiver, proxy):
    with TokenServer() as server:
        receiver.respond = server.judge
        outbox.subscribe(name="s", oauth2=server.client)
        assert through(outbox, proxy).subscriptions.test("s")["delivered"]
    assert proxy.requests(f"POST {server.client['token_url']}") == len(server.forms) > 0


@pytest.mark.parametrize("trouble", ["stopped", "frozen", "wrong password"])
def test_its_outage_costs_no_attempt_and_disables_nobody(outbox, receiver, proxy, trouble, caplog):
    settings = {"proxy_url": proxy.url, "connect_timeout": "500ms", "total_timeout": "1s"}
    if trouble == "stopped":
        proxy.stop()
    elif trouble == "frozen":
        proxy.process.send_signal(signal.SIGSTOP)
    else:
        settings["proxy_url"] = proxy.url.replace("hush", "wrong")
    with TlsReceiver() as secure:
        outbox.subscribe(name="plain", max_attempts=1)
        outbox.subscribe(secure.url, ca_pem=secure.ca_pem, max_attempts=1)
        outbox.emit_many(range(3))
        admin = Admin(**outbox.settings | settings)
        with outbox.running(**settings, failure_threshold=1, disable_after="0"):
            wait_until(lambda: "requests are put off: the proxy" in caplog.text)
            assert "the proxy" in admin.subscriptions.test("plain")["error"]
            assert [f["ok"] for f in admin.doctor() if f["check"] == "proxy"] == [False]
        assert outbox.count("outbox.attempt_log") == 0
        assert outbox.count("outbox.subscriptions where active and consecutive_failures = 0") == 2
        assert "hush" not in caplog.text
        proxy.stop()
        proxy.start()
        outbox.deliver(proxy_url=proxy.url)
    assert sorted(data_of(receiver.requests)) == sorted(data_of(secure.requests)) == [0, 1, 2]


@pytest.mark.parametrize("has_proxy", [False, True])
def test_a_tenant_cannot_reach_a_private_address(outbox, receiver, proxy, has_proxy):
    """The only allowed address is 127.0.0.2, so the receiver and the proxy are both forbidden."""
    settings = {"allow_networks": "127.0.0.2/32", "proxy_url": proxy.url if has_proxy else None}
    outbox.admin.event_types.publish("*")
    theirs = Admin(**outbox.settings | settings, tenant="acme").subscriptions
    port = receiver.url.rpartition(":")[2]
    hosts = ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433", "0x7f.1", "127.1"]
    for url in [f"{scheme}://{host}:{port}" for host in hosts for scheme in ("http", "https")]:
        client = {"token_url": url, "client_id": "a", "client_secret": "b"}
        for added in (theirs.add(url), theirs.add(f"http://127.0.0.2:{port}", oauth2=client)):
            outbox.db.execute("delete from outbox.allowances")
            error = theirs.test(added["id"])["error"]
            assert re.search("public address|https://|usual form|cannot be sent", error), url
            assert "OUTBOX_" not in error
    outbox.emit(tenant="acme")
    with outbox.running(**settings):
        wait_until(
            lambda: outbox.count("outbox.subscriptions where consecutive_failures > 0") == 24
        )
    assert (receiver.requests, proxy.requests("POST"), proxy.requests("CONNECT")) == ([], 0, 0)


@pytest.mark.parametrize("has_proxy", [False, True])
def test_the_operators_networks_are_closed_to_tenants_even_on_an_open_connection(
    outbox, receiver, proxy, has_proxy
):
    settings = {"allow_networks": "", "operator_networks": "127.0.0.0/8"}
    settings["proxy_url"] = proxy.url if has_proxy else None
    admin = Admin(**outbox.settings | settings)
    admin.event_types.publish("*")
    outbox.subscribe("/ours", name="ours")
    theirs = admin.for_tenant("acme").subscriptions
    theirs.add(f"{receiver.url}/theirs", name="theirs", max_attempts=1)
    with outbox.running(**settings):
        for tenant in (None, "acme"):
            outbox.emit(tenant=tenant)
            outbox.wait_until_idle()
    assert [d["error_code"] for d in admin.dead_letters.list()] == ["WEBHOOK_ADDRESS_BLOCKED"]
    assert theirs.test("theirs")["error_code"] == "WEBHOOK_ADDRESS_BLOCKED"
    assert [request.path for request in receiver.requests] == ["/ours"]
    blocked = [f["detail"] for f in admin.doctor() if f["check"] == "addresses"]
    assert blocked == ["theirs: 127.0.0.1 is not a public address"]


def test_a_proxy_that_guards_is_left_to_judge(outbox, proxy):
    with RecordingReceiver() as inside:
        outbox.subscribe(inside.url, name="s")
        for guards in (False, True):
            admin = through(outbox, proxy, allow_networks="", proxy_guards=guards)
            assert admin.subscriptions.test("s")["delivered"] == guards


def test_its_url_is_checked_and_never_quoted():
    assert Settings(database_url="", proxy_url=" proxy:3128 ").proxy_url == "http://proxy:3128"
    for url in ("socks5://me:hush@proxy:1080", "http://me:hush@proxy:port"):
        with pytest.raises(InvalidInput, match="OUTBOX_PROXY_URL: write it as") as refusal:
            Settings(database_url="", proxy_url=url)
        assert "hush" not in str(refusal.value)


@pytest.mark.parametrize("status", [401, 407])
def test_an_endpoint_cannot_pass_its_failure_off_as_the_proxys(outbox, receiver, proxy, status):
    with TlsReceiver() as secure:
        challenge = {"Proxy-Authenticate": "Basic"}
        receiver.respond = secure.respond = lambda _: web.Response(status=status, headers=challenge)
        outbox.subscribe(max_attempts=1)
        outbox.subscribe(secure.url, ca_pem=secure.ca_pem, max_attempts=1)
        outbox.emit()
        outbox.deliver(proxy_url=proxy.url)
    assert outbox.count("outbox.dead") == 2
