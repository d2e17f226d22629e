"""What sloppy answers and old age do to a connection, seen through the transport alone."""

import asyncio
import socket
import threading
from contextlib import aclosing

import pytest
from aiohttp import web
from yarl import URL

from outbox_relay.destinations.webhook import connection, transport
from outbox_relay.destinations.webhook.tls import TlsIdentity
from outbox_relay.runtime.serving import serve
from outbox_relay.settings import Address, Settings
from tests.support.sockets import raw_server, read_request

EMPTY_OK = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"
EMPTY_FAILURE = b"HTTP/1.1 500 Oops\r\nContent-Length: 0\r\n\r\n"
SLOPPY_ENDINGS = {
    "short length": 'Content-Length: 14\r\n\r\n{"msg":"reçu"}'.encode(),
    "broken chunk": b"Transfer-Encoding: chunked\r\n\r\nnot a size\r\n",
    "two lengths": b"Content-Length: 2\r\nContent-Length: 2\r\n\r\nok",
    "length and chunks": b"Content-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\nok",
    "length in words": b"Content-Length: undefined\r\n\r\nok",
    "nul in a header": b"X-Note: a\0b\r\nContent-Length: 0\r\n\r\n",
    "bare line feeds": b"Content-Length: 1\n\nok",
}


@pytest.fixture
async def post():
    settings = Settings(database_url="dbname=x", allow_networks="127.0.0.0/8")
    async with aclosing(transport.Transport(settings)) as opened:

        def send(port, host="127.0.0.1"):
            target = transport.Target(URL(f"http://{host}:{port}"), 30, TlsIdentity(), None)
            return opened.post(target, {}, b"{}")

        yield send


def always(answer, seen):
    """Keeps the connection alive, and notes the client's port for each request."""

    def handle(conn):
        while read_request(conn):
            seen.append(conn.getpeername()[1])
            conn.sendall(answer)

    return handle


@pytest.mark.parametrize(
    "answer",
    [
        *(b"HTTP/1.1 200 OK\r\n" + ending for ending in SLOPPY_ENDINGS.values()),
        b"HTTP/1.1 204 No Content\r\n\r\nok",
        b"HTTP/1.1 204 No Content\r\nContent-Length: 2\r\n\r\nok",
        b"HTTP/1.1 204 No Content\r\nContent-Length: 2\r\n\r\n",
        b"HTTP/1.1 100 Continue\r\n\r\n" + EMPTY_OK + b"more",
        EMPTY_OK + EMPTY_FAILURE,
    ],
    ids=[*SLOPPY_ENDINGS, "204", "204 and length", "204 and body to come", "100 first", "two"],
)
async def test_a_sloppy_2xx_is_a_delivery_and_ends_its_connection(post, answer):
    seen = []
    with raw_server(always(answer, seen)) as port:
        assert [(await post(port)).error for _ in range(2)] == [None, None]
    assert len(seen) == len(set(seen)) == 2


@pytest.mark.parametrize("ending", SLOPPY_ENDINGS.values(), ids=SLOPPY_ENDINGS)
async def test_a_sloppy_refusal_keeps_its_status_and_its_retry_after(post, ending):
    with raw_server(always(b"HTTP/1.1 429 Slow\r\nretry-after: 7\r\n" + ending, [])) as port:
        answer = await post(port)
    assert (answer.status, answer.error, answer.retry_after) == (429, "HTTP 429 Slow", 7)


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.1 200 OK\r\nContent-Le",
        b"HTTP/1.1 200 OK\r\nContent-Length: many\r\n",
        b"HTTP/1.1 100 Continue\r\n\r\nnonsense\r\n\r\n",
        b"nonsense" + EMPTY_OK,
    ],
)
async def test_less_than_a_whole_head_is_no_answer(post, answer):
    with raw_server(lambda conn: (read_request(conn), conn.sendall(answer))) as port:
        failed = await post(port)
    assert (failed.status, failed.error_code) == (None, "WEBHOOK_CONNECTION_ERROR")


async def test_an_answer_that_nobody_asked_for_is_not_given_to_the_next_request(post):
    answers, idle, dropped = [EMPTY_OK, EMPTY_FAILURE], threading.Event(), threading.Event()

    def handle(conn):
        read_request(conn)
        conn.sendall(answers.pop(0))
        if answers and idle.wait(30):
            conn.sendall(EMPTY_OK)
            conn.recv(1)
            dropped.set()

    with raw_server(handle) as port:
        assert (await post(port)).status == 200
        idle.set()
        assert await asyncio.to_thread(dropped.wait, 10)
        assert (await post(port)).status == 500


async def test_the_late_end_of_one_answer_does_not_fail_the_next_request(post):
    reused = threading.Event()

    def handle(conn):
        read_request(conn)
        conn.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")
        read_request(conn)
        reused.set()
        conn.sendall(b"the body of the first" + EMPTY_OK)

    with raw_server(handle) as port:
        assert [(await post(port)).error for _ in range(2)] == [None, None]
    assert reused.is_set()


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok",
        b"HTTP/1.1 204 No Content\r\nContent-Length: 0\r\n\r\n",
        b"HTTP/1.1 500 Oops\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nno\r\n0\r\n\r\n",
        b"HTTP/1.1 103 Early Hints\r\n\r\n" + EMPTY_OK,
    ],
)
async def test_a_tidy_answer_keeps_its_connection(post, answer):
    seen = []
    with raw_server(always(answer, seen)) as port:
        for _ in range(3):
            await post(port)
    assert seen == seen[:1] * 3


async def test_a_busy_connection_is_replaced_within_a_minute(post, monkeypatch):
    seen = []
    monkeypatch.setattr(connection, "monotonic", lambda: len(seen))  # a request takes a second
    with raw_server(always(EMPTY_OK, seen)) as port:
        for _ in range(61):
            await post(port)
    assert seen[0] == seen[30] != seen[60]


async def test_steady_traffic_follows_a_name_to_its_new_address(post, monkeypatch):
    monkeypatch.setattr(connection, "_REUSE_SECONDS", 0.05)
    monkeypatch.setattr(connection, "_DNS_SECONDS", 0.05)
    resolve, address = socket.getaddrinfo, "127.0.0.1"
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest: resolve(address, *rest))
    arrived, moved = asyncio.Event(), asyncio.Event()

    async def old(_):
        if not arrived.is_set():
            arrived.set()
            await moved.wait()
        return web.Response(status=200)

    async def new(_):
        return web.Response(status=201)

    def app(handle):
        made = web.Application()
        made.router.add_post("/", handle)
        return made

    async with serve(app(old), Address("127.0.0.1", 0)) as url:
        port = URL(url).port
        async with serve(app(new), Address("127.0.0.2", port)), asyncio.timeout(8):
            in_flight = asyncio.create_task(post(port, "hooks.test"))
            await arrived.wait()
            assert (await post(port, "hooks.test")).status == 200
            address = "127.0.0.2"
            while (status := (await post(port, "hooks.test")).status) != 201:
                assert status == 200
            moved.set()
            assert (await in_flight).status == 200
