import socket
import threading

import pytest
from aiohttp import web

from outbox_relay.destinations.webhook.addresses import refusal
from outbox_relay.settings import Settings
from outbox_relay.testing.postgres import free_port
from tests.support.outbox import hang, wait_until
from tests.support.sockets import raw_server, read_request

OK = b"HTTP/1.1 200 OK\r\n"


def attempts(outbox, columns="status, error_code"):
    return outbox.rows(f"select {columns} from outbox.attempts order by started_at")


def deliver_to(outbox, handle, events=1):
    with raw_server(handle) as port:
        outbox.subscribe(f"http://127.0.0.1:{port}/token-in-path", max_attempts=1, timeout="2s")
        outbox.emit_many(range(events), key=lambda _: "k")
        outbox.deliver()


def answering(answer, endless=False):
    def handle(conn):
        read_request(conn)
        conn.sendall(answer)
        while endless:
            conn.sendall(b"x" * 4096)
        conn.recv(1)

    return handle


@pytest.mark.parametrize(
    "handle",
    [
        answering(OK + b"\r\n", endless=True),
        answering(OK + b"Content-Length: 100\r\n\r\nstalls here"),
        answering(b"HTTP/1.1 204 No Content\r\n\r\n"),
        answering(OK + b"Content-Encoding: gzip\r\nContent-Length: 8\r\n\r\nnot gzip"),
        answering(OK + b"Content-Encoding: br\r\nContent-Length: 2\r\n\r\nno"),
        answering(OK + b"X-Long: " + b"x" * 20_000 + b"\r\nContent-Length: 0\r\n\r\n"),
        answering(OK + b"Set-Cookie: a=b\r\n" * 300 + b"Content-Length: 0\r\n\r\n"),
        answering(OK + 'Content-Length: 14\r\n\r\n{"msg":"reçu"}'.encode()),
    ],
    ids=["endless", "stalled", "empty", "gzip", "brotli", "long header", "many headers", "short"],
)
def test_a_2xx_is_delivered_whatever_its_body(outbox, handle):
    deliver_to(outbox, handle)
    assert attempts(outbox, "error_code") == [(None,)]


def test_a_failed_answer_is_recorded_cleaned_and_cut(outbox):
    deliver_to(outbox, answering(b"HTTP/1.1 500 B\xffd\r\n\r\n\0\xff\x1b[2J<b>", endless=True))
    ((error, response),) = attempts(outbox, "error, response")
    assert error.startswith("HTTP 500 B")
    assert response.startswith("\\x00\ufffd\\x1b[2J<b>xxx")
    assert len(response) == 1000


def test_a_nul_in_the_reason_is_recorded_as_a_failure(outbox):
    deliver_to(outbox, answering(b"HTTP/1.1 500 B\0d\r\nContent-Length: 0\r\n\r\n"))
    assert attempts(outbox, "error") == [("HTTP 500 B\\x00d",)]


def test_a_handshake_that_never_ends_meets_the_connect_timeout(outbox):
    with raw_server(lambda conn: conn.makefile("rb").read()) as port:
        outbox.subscribe(f"https://127.0.0.1:{port}", max_attempts=1, timeout="1h")
        outbox.emit()
        outbox.deliver(connect_timeout="100ms")
    expected = ("WEBHOOK_TIMEOUT", "no connection within the time-out")
    assert attempts(outbox, "error_code, error") == [expected]


def test_silent_name_servers_delay_only_their_own_hosts(outbox, receiver, monkeypatch):
    real, answered, silent = socket.getaddrinfo, threading.Event(), set()

    def look_up(host, *arguments, **options):
        if host.endswith(".silent.test"):
            silent.add(host)
            answered.wait()
            raise socket.gaierror
        return real("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    for number in range(40):
        outbox.subscribe(f"http://{number}.silent.test", event_types="stuck", max_attempts=1)
    outbox.subscribe(receiver.url.replace("127.0.0.1", "healthy.test"), event_types="fine")
    with outbox.running(connect_timeout="200ms"):
        try:
            outbox.emit(type="stuck")
            outbox.wait_until_idle()
            wait_until(lambda: len(silent) == 40)
            outbox.emit(type="fine")
            assert receiver.wait_for(1)[0].json["type"] == "fine"
        finally:
            answered.set()


def test_an_answer_that_is_not_http_has_no_status(outbox):
    deliver_to(outbox, answering(b"hello\r\n\r\n"))
    expected = (None, "WEBHOOK_CONNECTION_ERROR", "the answer is not HTTP")
    assert attempts(outbox, "status, error_code, error") == [expected]


def test_a_kept_alive_socket_that_was_closed_costs_no_attempt(outbox):
    seen = []

    def answer_once_then_hang_up(conn):
        seen.append(read_request(conn))
        conn.sendall(OK + b"Content-Length: 0\r\n\r\n")
        seen.append(read_request(conn))

    deliver_to(outbox, answer_once_then_hang_up, events=2)
    assert attempts(outbox, "attempt, status") == [(1, 200), (1, 200)]
    assert len(seen) == 3


def test_a_new_socket_that_is_closed_is_a_failure_and_is_not_repeated(outbox):
    seen = []
    deliver_to(outbox, lambda conn: seen.append(read_request(conn)))
    assert (attempts(outbox), len(seen)) == ([(None, "WEBHOOK_CONNECTION_ERROR")], 1)


def test_redirects_are_not_followed_and_cookies_are_not_kept(outbox, receiver):
    headers = {"Location": "/elsewhere", "Set-Cookie": "session=1"}
    receiver.respond = lambda _: web.Response(status=302, headers=headers)
    outbox.subscribe(receiver.url.replace("127.0.0.1", "localhost") + "/hook", max_attempts=2)
    outbox.emit()
    outbox.deliver()
    assert [(r.path, r.headers.get("Cookie")) for r in receiver.requests] == [("/hook", None)] * 2
    assert attempts(outbox) == [(302, "WEBHOOK_HTTP_ERROR")] * 2


def test_each_subscription_has_its_own_time_out(outbox, receiver):
    receiver.respond = hang
    for timeout in ("1500ms", "200ms"):
        outbox.subscribe(timeout=timeout, max_attempts=1)
    outbox.emit()
    outbox.deliver(total_timeout="1h")
    (quick, code), (slow, _) = sorted(attempts(outbox, "date_part('epoch', duration), error_code"))
    assert code == "WEBHOOK_TIMEOUT"
    assert 0.2 <= quick < 1.5 <= slow


def test_a_refused_connection_is_named_without_its_url(outbox):
    outbox.subscribe(f"http://127.0.0.1:{free_port()}/token", max_attempts=1)
    outbox.emit()
    outbox.deliver()
    assert attempts(outbox, "error") == [("connection refused",)]


def test_a_name_that_fails_to_resolve_once_is_retried(outbox, receiver, monkeypatch):
    resolve, failures = socket.getaddrinfo, [socket.gaierror(socket.EAI_AGAIN, "try again")]

    def flaky(host, *arguments, **options):
        if host == "hooks.test" and failures:
            raise failures.pop()
        return resolve("127.0.0.1" if host == "hooks.test" else host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", flaky)
    outbox.subscribe(receiver.url.replace("127.0.0.1", "hooks.test"))
    outbox.emit()
    outbox.deliver()
    assert attempts(outbox) == [(None, "WEBHOOK_DNS_ERROR"), (200, None)]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433"])
def test_loopback_is_not_dialled_by_default(outbox, receiver, host):
    outbox.subscribe(receiver.url.replace("127.0.0.1", host), max_attempts=1)
    outbox.emit()
    outbox.deliver(allow_networks=())
    ((code, error),) = attempts(outbox, "error_code, error")
    assert not receiver.requests
    if host.isdigit():
        assert code
    else:
        assert (code, "OUTBOX_ALLOW_NETWORKS" in error) == ("WEBHOOK_ADDRESS_BLOCKED", True)


def test_the_address_rule():
    """As a pure function: nothing is dialled."""
    private = """
        0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.2 169.254.1.1 172.16.0.1 192.0.0.8 192.168.1.1
        198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::10.1.2.3 ::ffff:10.1.2.3
        64:ff9b::a01:203 2002:a01:203:: 2001::1 2001:db8::1 fc00::1 fe80::1%eth0 fec0::1 ff02::1
    """
    assert [address for address in private.split() if not refusal(address, [])] == []
    assert not any(
        refusal(a, []) for a in ("11.0.0.1", "::ffff:11.0.0.1", "64:ff9b::b00:1", "2600::1")
    )
    allowed = Settings(
        database_url="dbname=x", allow_networks=" 10.1.2.9/24, FC00::/7"
    ).allow_networks
    assert not any(refusal(a, allowed) for a in ("10.1.2.3", "::ffff:10.1.2.3", "fc00::1"))
    assert refusal("10.1.3.3", allowed)
