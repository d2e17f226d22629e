import json

import psycopg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from psycopg.types.json import Jsonb

from outbox_relay import InvalidEvent, NewEvent, Relay, emit_in_tx, emit_many_in_tx
from outbox_relay.producer.new_event import metadata_text

NOTES = {"correlation_id": 'c-1 "é" \\ \n <b>'}


def test_it_arrives_however_it_was_emitted(outbox, receiver):
    relay, handled = Relay(), []
    relay.handler("h", types="*", transactional=False)(lambda e: handled.append(e.metadata))
    outbox.subscribe("/one")
    outbox.subscribe("/batch", batch_size=20)
    outbox.subscribe("/raw", envelope="raw")
    with outbox.db.transaction():
        emit_in_tx(outbox.db, "a", 0, key="k", metadata=NOTES)
        emit_in_tx(outbox.db, "a", 1, key="k", metadata=NOTES, idempotency_key="i")
        for labels in ({}, {"idempotency_key": "j"}):
            events = [
                NewEvent("a", 2, key="k"),
                NewEvent("a", 3, key="k", metadata=NOTES, **labels),
            ]
            emit_many_in_tx(outbox.db, events)
        emit_in_tx(outbox.db, "a", 4, key="k", metadata={})
    outbox.db.execute("select outbox.emit('a', '5', 'k', metadata => %s)", [Jsonb(NOTES)])
    outbox.ok(
        "emit", "a", "6", "--key", "k", "--metadata", f"correlation_id={NOTES['correlation_id']}"
    )
    outbox.ok(
        "emit",
        input=json.dumps({"type": "a", "payload": 7, "key": "k", "metadata": NOTES}).encode(),
    )
    outbox.deliver(relay)
    wanted = [NOTES, NOTES, None, NOTES, None, NOTES, None, NOTES, NOTES, NOTES]

    def bodies(path):
        return [request.json for request in receiver.requests if request.path == path]

    assert [body.get("metadata") for body in bodies("/one")] == wanted
    assert [body.get("metadata") for batch in bodies("/batch") for body in batch] == wanted
    assert handled == [notes or {} for notes in wanted]
    assert bodies("/raw") == [0, 1, 2, 3, 2, 3, 4, 5, 6, 7]
    assert "correlation_id" in outbox.ok("event", "k")


def test_a_tenant_and_its_own_subscriptions_never_get_it(outbox, receiver):
    outbox.admin.event_types.publish("*")
    acme = outbox.tenant("acme")
    acme.subscriptions.add(receiver.url + "/theirs", name="theirs", batch_size=2)
    outbox.subscribe("/ours", tenant="acme")
    event_id = outbox.emit(tenant="acme", metadata=NOTES)
    outbox.deliver()
    acme.events.replay([event_id], subscription="theirs")
    outbox.deliver()
    assert sorted((r.path, b"correlation" in r.body) for r in receiver.requests) == [
        ("/ours", True), ("/theirs", False), ("/theirs", False),
    ]  # fmt: skip
    assert "correlation" not in str([acme.events.story(event_id), acme.events.search()])
    assert outbox.admin.events.story(event_id)["metadata"] == NOTES


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ("c-1", "must map text to text"),
        ({"user": 7}, r"metadata\['user'\] must be text, not int"),
        ({7: "x"}, "names in metadata must be text"),
        ({"a": "\0"}, "no NUL"),
        ({"a": "\ud800"}, "UTF-8"),
        ({"a": "é" * 2048}, "over 4 KiB"),
    ],
)
def test_bad_metadata_is_refused_before_any_sql(metadata, message):
    with pytest.raises(InvalidEvent, match=message):
        emit_in_tx(None, "a", 1, metadata=metadata)


@pytest.mark.parametrize("text", ["[]", '"x"', "null", '{"a": 1}', '{"a": ["x"]}', '{"a": null}'])
def test_the_table_refuses_it_too(outbox, text):
    with pytest.raises(psycopg.errors.CheckViolation, match="object of strings"):
        outbox.db.execute("select outbox.emit('a', '1', metadata => %s)", [text])


def test_python_and_postgres_agree_on_its_size(outbox):
    text = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=8)

    @settings(max_examples=40)
    @given(st.dictionaries(text, text, max_size=4))
    def agree(notes):
        room = 4096 - len(metadata_text(notes | {"the padding": ""}).encode())
        outbox.emit(metadata=notes | {"the padding": "x" * room})
        too_much = notes | {"the padding": "x" * (room + 1)}
        with pytest.raises(InvalidEvent):
            metadata_text(too_much)
        with pytest.raises(psycopg.errors.CheckViolation):
            outbox.db.execute("select outbox.emit('a', '1', metadata => %s)", [Jsonb(too_much)])

    agree()
