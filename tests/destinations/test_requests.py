import asyncio
import base64
import hashlib
import hmac
import json
import re
from datetime import UTC, datetime

import pytest
import standardwebhooks
import svix.webhooks
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from outbox_relay import InvalidSignature, __version__, verify
from outbox_relay.destinations.contract import Delivery
from outbox_relay.destinations.webhook.chunks import split_into_chunks
from tests.support.outbox import data_of, wait_until


def hex_signature(secret, request):
    return hmac.new(secret.encode(), request.body, hashlib.sha256).hexdigest()


@pytest.mark.parametrize("secret", [None, "plain téxt", "whsec_c2hvcnQ="])
@pytest.mark.parametrize("through", ["admin", "sql"])
def test_the_standard_libraries_verify_every_request(outbox, receiver, secret, through):
    if through == "admin":
        shown = outbox.subscribe(secret=secret, body_signature="hex")["secret"]
    else:
        insert = (
            "insert into outbox.subscriptions (url, secret, body_signature) values (%s, %s, 'HEX')"
        )
        shown = outbox.value(f"{insert} returning secret", receiver.url, secret)
    outbox.emit_many(["😀", {"a": [1]}, None])
    outbox.deliver()
    assert len(receiver.requests) == 3
    for request in receiver.requests:
        for library in (standardwebhooks, svix.webhooks):
            library.Webhook(shown).verify(request.body, dict(request.headers))
        verify(request.body, request.headers, secret or shown)
        assert request.headers["X-Webhook-Signature"] == hex_signature(secret or shown, request)
    assert outbox.value("select secret from outbox.subscriptions").startswith("sealed.")


def test_the_three_envelopes_in_a_far_time_zone(outbox, receiver):
    for envelope in ("standard", "event", "raw"):
        secret = outbox.subscribe(f"/{envelope}", envelope=envelope, tenant="*")["secret"]
    awkward = 'line\r\nbreak "<b>'
    event_id = outbox.emit({"id": 1}, key=awkward, tenant=awkward)
    outbox.db.execute("update outbox.events set created_at = '2027-01-02 03:04:05.678901Z'")
    outbox.ok("run", "--drain", TZ="Asia/Kathmandu", PGTZ="America/St_Johns")
    sent = {request.path: request for request in receiver.requests}
    assert sent["/standard"].json == {
        "id": str(event_id), "type": "order.paid", "timestamp": "2027-01-02T03:04:05.678901Z",
        "key": awkward, "tenant": awkward, "data": {"id": 1},
    }  # fmt: skip
    event = b'{"event":"order.paid","timestamp":"2027-01-02T03:04:05.678Z","data":{"id":1}}'
    assert (sent["/event"].body, sent["/raw"].body) == (event, b'{"id":1}')
    headers = sent["/raw"].headers
    verify(sent["/raw"].body, headers, secret, tolerance=60)
    assert headers["Content-Type"] == "application/json"
    assert headers["User-Agent"] == f"outbox-relay/{__version__}"
    assert not [name for name in headers if re.match("x-|trace", name.lower())]


def test_prefixed_and_custom_headers_and_url_credentials(outbox, receiver):
    outbox.subscribe(
        receiver.url.replace("//", "//us%40er:pa%2Fss@") + "/a%2Fb/%7e?q=%2f+x#part",
        secret="s",
        body_signature="sha256",
        header_prefix="X-Acme",
        headers={"user-agent": "mine", "X-Token": "t"},
    )
    event_id = outbox.emit()
    outbox.deliver()
    (request,) = receiver.requests
    assert request.path == "/a%2Fb/%7e?q=%2f+x"
    assert request.headers.getall("User-Agent") == ["mine"]
    expected = {
        "X-Token": "t",
        "Authorization": "Basic " + base64.b64encode(b"us@er:pa/ss").decode(),
        "X-Acme-Signature": "sha256=" + hex_signature("s", request),
        "X-Acme-Delivery-Id": str(event_id),
        "X-Acme-Attempt": "1",
        "X-Acme-Event": "order.paid",
    }
    assert {name: request.headers[name] for name in expected} == expected
    moment = datetime.fromtimestamp(int(request.headers["webhook-timestamp"]), UTC)
    assert datetime.fromisoformat(request.headers["X-Acme-Timestamp"]) == moment


def test_each_old_secret_has_its_own_grace(outbox, receiver):
    outbox.subscribe(name="s", secret="one", body_signature="hex")
    rotate = outbox.admin.subscriptions.rotate_secret

    def signers():
        outbox.emit()
        outbox.deliver()
        request, valid = receiver.requests[-1], []
        for secret in ("one", "two", "three", "four"):
            try:
                verify(request.body, request.headers, secret)
            except InvalidSignature:
                continue
            in_body = request.headers["X-Webhook-Signature"] == hex_signature(secret, request)
            valid.append(secret.upper() if in_body else secret)
        return valid

    rotate("s", secret="two")
    rotate("s", secret="three", grace="48h")
    assert signers() == ["ONE", "two", "three"]
    outbox.db.execute(
        "update outbox.subscriptions "
        "set old_secrets = jsonb_set(old_secrets, '{0,until}', to_jsonb(now()))"
    )
    assert signers() == ["TWO", "three"]
    rotate("s", secret="four", grace="0")
    assert signers() == ["FOUR"]


def chunks_of(items, cap):
    moment, payload = "2027-01-02T03:04:05.678901Z", json.dumps(items, ensure_ascii=False).encode()
    flags = False, False, False, 0
    delivery = Delivery(
        1, 1, "id", "a", None, None, moment, 0, None, 0, 0, cap, *flags, payload=payload
    )
    return split_into_chunks(delivery)


@given(
    st.lists(
        st.text(max_size=20) | st.lists(st.integers(0, 99), max_size=5), min_size=1, max_size=150
    ),
    st.lists(st.integers(250, 900), min_size=2, max_size=2),
)
def test_chunks_reassemble_within_the_cap_and_an_id_means_the_same_items(items, caps):
    meanings = {}
    for cap in caps:
        chunks = chunks_of(items, cap)
        bodies = [json.loads(body) for _, body in chunks]
        assert max(len(body) for _, body in chunks) <= cap
        assert [item for body in bodies for item in body["data"]] == items
        marks = [(body["chunkId"], body["chunkIndex"], body["totalChunks"]) for body in bodies]
        assert marks == [("id", index, len(chunks)) for index in range(len(chunks))]
        assert len(dict(chunks)) == len(chunks)
        for (chunk_id, _), body in zip(chunks, bodies, strict=True):
            assert meanings.setdefault(chunk_id, body["data"]) == body["data"]


def test_a_retry_goes_on_from_the_failed_chunk_under_the_first_cap(outbox, receiver):
    def respond(request):
        refuse = request.json.get("chunkIndex") == 2
        return web.Response(status=503, headers={"Retry-After": "3600"}) if refuse else 200

    receiver.respond = respond
    outbox.subscribe(name="s", envelope="event")
    items = [f"item {number:03}" for number in range(200)]
    outbox.emit_many([items, "next"], key=lambda _: "k")
    with outbox.running(payload_size_cap=500):
        wait_until(lambda: outbox.count("outbox.attempts"))
    receiver.respond = 200
    outbox.admin.subscriptions.retry("s")
    outbox.deliver(payload_size_cap=100_000)
    refused, accepted = receiver.requests.pop(2), receiver.requests
    assert refused.headers["webhook-id"] == accepted[2].headers["webhook-id"]
    assert [item for data in data_of(accepted[:-1]) for item in data] == items
    assert accepted[-1].json["data"] == "next"


@pytest.mark.parametrize("payload", [{"text": "x" * 900}, ["small", "x" * 900]])
def test_what_cannot_be_split_goes_whole_and_marked(outbox, receiver, payload):
    outbox.subscribe(envelope="event")
    outbox.emit(payload)
    outbox.deliver(payload_size_cap=500)
    assert [(r.json["data"], r.json["payloadTruncated"]) for r in receiver.requests] == [
        (payload, True)
    ]


def test_batches_are_full_capped_ordered_and_never_wait(outbox, receiver):
    secret = outbox.subscribe(batch_size=10)["secret"]
    payloads = [*range(25), "x" * 1500, "y" * 1500, "z" * 5000, 25]
    outbox.emit_many(payloads, key=lambda _: "k")
    outbox.deliver(payload_size_cap=2000)
    batches = [[item["data"] for item in request.json] for request in receiver.requests]
    assert [item for batch in batches for item in batch] == payloads
    assert [len(batch) for batch in batches[:2]] == [10, 10]
    assert all(len(r.body) <= 2000 or len(r.json) == 1 for r in receiver.requests)
    assert len({r.headers["webhook-id"] for r in receiver.requests}) == len(batches)
    for request in receiver.requests:
        verify(request.body, request.headers, secret)


@pytest.mark.parametrize("key", [None, "k"])
def test_one_bad_member_takes_no_other_to_the_dead_letters(outbox, receiver, key):
    receiver.respond = lambda request: 400 if b'"bad"' in request.body else 200
    outbox.subscribe(batch_size=10, max_attempts=1, retry_client_errors=False)
    ids = outbox.emit_many([1, 2, "bad", 3], key=lambda _: key)
    outbox.deliver()
    statuses = dict(outbox.rows("select event_id, status from outbox.deliveries"))
    assert [statuses[event_id] for event_id in ids] == [
        "delivered",
        "delivered",
        "failed",
        "delivered",
    ]


def test_a_request_that_has_waited_is_signed_afresh(outbox, receiver):
    """Whether it waited in the relay's queue, or for its retry."""

    def respond(request):
        if request.json["data"] == "slow":
            return asyncio.sleep(2.5, 200)
        first = request.headers["webhook-attempt"] == "1"
        return web.Response(status=503, headers={"Retry-After": "3"}) if first else 200

    secret = outbox.subscribe(max_in_flight=1)["secret"]
    outbox.start()
    outbox.emit("opens the subscription")
    outbox.wait_until_idle()
    receiver.respond = respond
    outbox.emit_many(["slow", "queued"])
    for request in receiver.wait_for(4):
        verify(request.body, request.headers, secret)
    _, slow, queued, retry = (int(r.headers["webhook-timestamp"]) for r in receiver.requests)
    assert slow + 2 <= queued <= retry - 3


def test_a_replay_has_the_same_chunks_after_the_cap_has_changed(outbox, receiver):
    def sent_under(cap):
        receiver.requests.clear()
        outbox.deliver(payload_size_cap=cap)
        return [(request.headers["webhook-id"], request.body) for request in receiver.requests]

    outbox.subscribe(envelope="event")
    outbox.emit(["x" * 500] * 10)
    first = sent_under(2000)
    outbox.admin.events.replay(all=True)
    assert sent_under(4000) == first
    outbox.admin.events.replay(all=True, new_ids=True)
    assert 1 < len(sent_under(4000)) < len(first)
