import pytest

from outbox_relay import InvalidInput
from outbox_relay.cli.event_input import read_events
from outbox_relay.text import decode_file

NO_LABELS = dict.fromkeys(["key", "tenant", "idempotency_key", "deliver_at"])
ONE, TWO = (
    '{"type": "a", "payload": {"b": 1e2, "a": "é"}, "key": 7}',
    '{"type": "b", "payload": []}',
)


def read(data, event_type=None):
    return read_events(decode_file(data, "the input"), event_type, NO_LABELS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        f"{ONE}\n{TWO}",
        f"\r\n{ONE}  \r\n\r\n{TWO}\r\n",
        f"[{ONE}, {TWO}]",
        f"[\n {ONE},\n {TWO}\n]\n",
    ],
)
def test_json_and_json_lines_as_people_save_them(text, encoding):
    events = [(event.type, event.key, event.payload) for event in read(text.encode(encoding))]
    assert events == [("a", 7, '{"b": 1e2, "a": "é"}'.encode()), ("b", None, b"[]")]


def test_with_a_type_each_value_is_a_payload():
    assert [event.payload for event in read(b'[1,\n 2]\n"x"\n3', "a")] == [
        b"[1,\n 2]",
        b'"x"',
        b"3",
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"type": "a", "payload": ', "not JSON"),
        (b'{"type": "a", "payload": 1} x', "more on the line"),
        (b'{"type": "a"}', "payload"),
        (b'{"type": "a b", "payload": 1}', "type must be"),
        (b'{"type": "a", "payload": NaN}', "NaN"),
        (b'{"type": "a", "payload": 1, "kye": 1}', "kye"),
        (b'{"type": "a", "payload": 1, "deliver_at": "2027-01-01"}', "time zone"),
        (b'{"type": "a", "payload": "\xe9"}', "not UTF-8"),
        (b"[" * 100_000, "too deep"),
    ],
    ids=range(9),
)
def test_the_bad_line_is_named(line, cause):
    with pytest.raises(InvalidInput, match=f"^line 2\\b.*{cause}"):
        read(b"%b\r\n%b\r\n%b" % (TWO.encode(), line, TWO.encode()))


def test_it_is_all_or_nothing(outbox, tmp_path):
    lines = f"{TWO}\n" * 2500
    assert "line 2501" in outbox.cli("emit", input=f"{lines}{{".encode()).stderr
    assert outbox.count("outbox.events") == 0
    (tmp_path / "events.jsonl").write_text(lines)
    ids = outbox.ok("emit", "--file", tmp_path / "events.jsonl", "--tenant", "t").split()
    assert [(i,) for i in ids] == outbox.rows(
        "select id::text from outbox.events where tenant = 't' order by seq"
    )
    assert len(ids) == 2500
