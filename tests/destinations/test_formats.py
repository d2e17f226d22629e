"""Ed25519 signatures, CloudEvents and transforms."""

import base64
import json
import shutil
import subprocess

import pytest
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent

from outbox_relay import InvalidInput, InvalidSignature, verify
from outbox_relay.subscriptions.signing import new_secret
from tests.support.outbox import wait_until

VERIFY_IN_NODE = """
const crypto = require("crypto");
const [publicKey, id, time, body, signature] = process.argv.slice(1);
const x = Buffer.from(publicKey.slice("whpk_".length), "base64").toString("base64url");
const key = crypto.createPublicKey({key: {kty: "OKP", crv: "Ed25519", x}, format: "jwk"});
const signed = Buffer.from(signature.slice("v1a,".length), "base64");
console.log(crypto.verify(null, Buffer.from(`${id}.${time}.${body}`), key, signed));
"""


def is_signed_by(request, key):
    try:
        return verify(request.body, request.headers, key) is None
    except InvalidSignature:
        return False


@pytest.mark.skipif(not shutil.which("node"), reason="Node is not installed")
def test_node_verifies_an_ed25519_signature(outbox, receiver):
    key = outbox.subscribe(signing="Ed25519")["public_key"]
    outbox.emit({"city": "Zürich"})
    outbox.deliver()
    (request,) = receiver.requests
    id, time, signature = (
        request.headers[f"webhook-{n}"] for n in ("id", "timestamp", "signature")
    )
    for body, verdict in ((request.body.decode(), "true"), ("{}", "false")):
        command = ["node", "-e", VERIFY_IN_NODE, key, id, time, body, signature]
        assert subprocess.check_output(command, text=True).strip() == verdict


def test_keys_are_given_rotated_and_switched_to_with_a_grace(outbox, receiver):
    theirs, shared = outbox.admin.subscriptions, outbox.subscribe(name="s")["secret"]
    first = theirs.update("s", signing="ed25519")["public_key"]
    seed = new_secret("ed25519")
    second = theirs.rotate_secret("s", secret=seed)["public_key"]
    theirs.test("s")
    third = theirs.rotate_secret("s", grace="0")["public_key"]
    theirs.test("s")
    keys = shared, first, second, third
    signers = [[is_signed_by(request, key) for key in keys] for request in receiver.requests]
    assert signers == [[True, True, True, False], [False, False, False, True]]

    def joined(public):
        return (
            "whsk_"
            + base64.b64encode(base64.b64decode(seed[5:]) + base64.b64decode(public[5:])).decode()
        )

    assert outbox.subscribe(signing="ed25519", secret=joined(second))["public_key"] == second
    for fields, cause in (
        ({"signing": "ed25519", "secret": joined(third)}, "not of one key"),
        ({"signing": "ed25519", "secret": shared}, "whsk_"),
        ({"secret": seed}, "signing must be ed25519"),
        ({"signing": "ed25519", "body_signature": "hex"}, "needs a shared secret"),
    ):
        with pytest.raises(InvalidInput, match=cause):
            outbox.subscribe(**fields)


def test_plain_sql_gets_a_key_pair_too(outbox, receiver):
    outbox.subscribe(name="s")
    outbox.db.execute("update outbox.subscriptions set signing = 'ed25519'")
    outbox.start()
    key = wait_until(lambda: outbox.admin.subscriptions.show("s")["public_key"])
    outbox.emit()
    assert is_signed_by(receiver.wait_for(1)[0], key)


def test_the_cloudevents_sdk_reads_single_events_and_batches(outbox, receiver):
    outbox.subscribe("/one", envelope="cloudevents", tenant="t")
    outbox.subscribe("/many", envelope="CloudEvents", tenant="t", batch_size=10)
    ids = outbox.emit_many([{"n": 1}, {"n": 2}], key=lambda _: 'a "key"', tenant="t")
    outbox.deliver(source="https://shop.test/orders")
    (batch,), singles = ([r for r in receiver.requests if r.path == p] for p in ("/many", "/one"))
    assert batch.headers["Content-Type"] == "application/cloudevents-batch+json"
    assert singles[0].headers["Content-Type"] == "application/cloudevents+json"
    for bodies in ([request.body for request in singles], [*map(json.dumps, batch.json)]):
        events = [JSONFormat().read(CloudEvent, body) for body in bodies]
        assert [(e.get_id(), e.get_data()) for e in events] == [
            (str(ids[0]), {"n": 1}),
            (str(ids[1]), {"n": 2}),
        ]
        first = events[0]
        assert (first.get_source(), first.get_type()) == ("https://shop.test/orders", "order.paid")
        assert (first.get_subject(), first.get_extension("tenant")) == ('a "key"', "t")
        assert first.get_time() == outbox.value("select min(created_at) from outbox.events")


def test_a_transform_makes_the_body_or_a_dead_letter(outbox, receiver):
    expression = (
        "data && {text: join(' ', [type, data.who, to_string(data.total)]), total: data.total}"
    )
    secret = outbox.subscribe(transform=expression)["secret"]
    outbox.emit_many([b'{"who": "Ann", "total": 1.0000000000000000005}', {"who": ["hush"]}, None])
    outbox.deliver()
    (request,) = receiver.requests
    assert (
        request.body
        == b'{"text": "order.paid Ann 1.0000000000000000005", "total": 1.0000000000000000005}'
    )
    assert is_signed_by(request, secret)
    letters = outbox.admin.dead_letters.list()
    assert [(d["error_code"], d["attempts"]) for d in letters] == [("TRANSFORM_FAILED", 1)] * 2
    assert "hush" not in str(letters)

    outbox.admin.event_types.publish("*")
    for add, fields, cause in (
        (outbox.subscribe, {"transform": "data.["}, "transform: is not a JMESPath"),
        (outbox.subscribe, {"transform": "data[0:2].shout(@)"}, "no function shout"),
        (outbox.subscribe, {"transform": "join(data)"}, "wrong number of arguments"),
        (outbox.subscribe, {"transform": "data", "batch_size": 2}, "batch_size of 1"),
        (outbox.tenant("t").subscriptions.add, {"transform": "data"}, "a tenant cannot set"),
    ):
        with pytest.raises(InvalidInput, match=cause):
            add(receiver.url, **fields)
