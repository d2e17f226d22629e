import json
import subprocess
import threading

import httpx
import pytest
from aiohttp import web

from outbox_relay import InvalidInput
from outbox_relay.testing import RecordingReceiver
from outbox_relay.web import console_app, portal_app
from tests.support.oauth2 import TokenServer
from tests.support.outbox import wait_until
from tests.support.web import TOKEN, serving


@pytest.fixture
def server(receiver):
    with TokenServer() as started:
        receiver.respond = started.judge
        yield started


@pytest.mark.parametrize("method", ["client_secret_basic", "client_secret_post"])
def test_one_token_serves_many_requests_and_is_renewed_once_on_a_401(
    outbox, receiver, server, method
):
    server.method = method
    outbox.subscribe(oauth2=server.client | {"scope": "a b", "audience": "api"})
    outbox.start()
    outbox.emit_many(range(100))
    outbox.wait_until_idle()
    assert (len(server.valid_until), len(receiver.requests)) == (1, 100)
    assert server.forms[-1].items() >= {"scope": "a b", "audience": "api"}.items()

    for _ in range(2):
        server.valid_until.clear()
        asked = len(server.forms)
        outbox.emit_many(range(50))
        outbox.wait_until_idle()
        assert len(server.forms) == asked + 1
    assert outbox.count("outbox.attempt_log where error_code is not null") == 0


def test_it_is_renewed_before_it_expires(outbox, receiver, server):
    server.lifetime, answers = 2, []
    receiver.respond = lambda request: answers.append(server.judge(request)) or answers[-1]
    outbox.subscribe(oauth2=server.client, rate_limit=20)
    outbox.emit_many(range(400))
    outbox.start()
    wait_until(lambda: len(server.valid_until) == 3)
    assert set(answers) == {200}


def test_an_endpoint_that_refuses_every_token_does_not_flood_the_server(outbox, receiver, server):
    receiver.respond = 401
    outbox.subscribe(oauth2=server.client, max_attempts=3, max_in_flight=1)
    outbox.emit_many(range(3))
    outbox.deliver()
    assert (outbox.count("outbox.dead"), len(server.forms)) == (3, 2)


@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        (lambda: ("hush-client+secret is wrong", 500), "HTTP 500"),
        (lambda: ({"error": "invalid_scope"}, 400), "HTTP 400 (invalid_scope)"),
        (lambda: "<html>", "not JSON with an access_token"),
        (lambda: {"access_token": "a\r\nb"}, "cannot go in a header"),
        (lambda: threading.Event().wait(3), "no answer within the time-out"),
    ],
)
def test_a_server_that_fails_or_hangs_makes_no_dead_letter(outbox, receiver, server, trouble, said):
    server.trouble = trouble
    hangs = "time-out" in said
    outbox.subscribe(name="s", oauth2=server.client, max_attempts=1, timeout=1 if hangs else 30)
    outbox.emit_many(range(20))
    outbox.start()
    error = wait_until(lambda: outbox.admin.subscriptions.show("s")["last_error"])
    assert said in error
    if hangs:  # or a busy machine could make a request to the endpoint time out
        outbox.admin.subscriptions.update("s", timeout=30)
    server.trouble = None
    outbox.wait_until_idle()
    assert (len(receiver.requests), outbox.count("outbox.dead")) == (20, 0)
    assert len(server.forms) < 15
    assert "hush" not in str(outbox.rows("select * from outbox.attempt_log"))


def test_the_secret_stays_with_its_server(outbox, receiver, server):
    outbox.admin.event_types.publish("*")
    ours = outbox.admin.subscriptions
    added = outbox.subscribe(name="s", tenant="t", self_service=True, oauth2=server.client)
    theirs, shown = outbox.tenant("t").subscriptions, added["oauth2"]
    assert "client_secret" not in shown
    ours.update(added["id"], oauth2=shown | {"scope": "wider"})
    assert theirs.test("s")["delivered"]
    with RecordingReceiver() as thief:
        for change in (
            {"oauth2": shown | {"token_url": thief.url, "scope": "wider"}},
            {"oauth2": shown | {"audience": "another", "scope": "wider"}},
            {"oauth2": shown | {"scope": "wider"}, "url": thief.url},
        ):
            with pytest.raises(InvalidInput, match="needs its client_secret"):
                theirs.update("s", **change)
        assert theirs.update("s", url=thief.url)["oauth2"] is None
        theirs.test("s")
    assert "Authorization" not in thief.requests[0].headers
    for bad, cause in (
        ({"oauth2": {"token_url": "ftp://a", "client_id": "a", "client_secret": "b"}}, "token_url"),
        ({"oauth2": server.client | {"token_url": "http://a.test:99999/"}}, "token_url"),
        ({"oauth2": server.client | {"scopes": "a"}}, "scopes: no such field"),
        ({"oauth2": server.client, "headers": "authorization: x"}, "cannot also give"),
    ):
        with pytest.raises(InvalidInput, match=cause):
            outbox.subscribe(**bad)


def test_no_secret_or_token_is_in_a_dump_a_log_a_span_or_a_page(outbox, receiver, server, postgres):
    receiver.respond = lambda request: web.Response(status=403, text=str(dict(request.headers)))
    outbox.admin.event_types.publish("*")
    fields = {"oauth2": server.client, "headers": {"X-Key": "hush-header"}, "max_attempts": 1}
    added = outbox.tenant("t").subscriptions.add(receiver.url, signing="ed25519", **fields)
    outbox.db.execute(
        "insert into outbox.subscriptions (url, tenant, oauth2, max_attempts) "
        "values (%s, 't', %s, 1)",
        [receiver.url, json.dumps(server.client)],
    )
    event_id, token = outbox.emit(tenant="t"), outbox.tenant("t").portal_token()
    relay = outbox.cli("run", "--drain", "--log-level", "debug", OTEL_TRACES_EXPORTER="console")
    assert "deliver order.paid" in relay.stdout
    assert outbox.count("outbox.dead") == 2
    seen, mine = [relay.stdout, relay.stderr], f"subscriptions/{added['id']}"
    paths = [mine, f"{mine}/edit", f"deliveries/{event_id}/{added['id']}", f"api/events/{event_id}"]
    for app, headers in (
        (console_app(outbox.admin, "the-token"), TOKEN),
        (portal_app(outbox.admin), {"Authorization": f"Bearer {token}"}),
    ):
        with serving(app) as url, httpx.Client(base_url=url, headers=headers) as client:
            seen += [client.get(path).raise_for_status().text for path in (*paths, f"api/{mine}")]
            seen.append(client.post(f"{mine}/test", follow_redirects=True).text)
    seen.append(subprocess.check_output([postgres.bin / "pg_dump", outbox.url], text=True))
    assert "X-Key" in seen[-1]
    for secret in ("hush", added["secret"][5:], token[4:]):
        assert [text[:80] for text in seen if secret in text] == []
