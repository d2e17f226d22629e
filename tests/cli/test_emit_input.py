import io
import json
import subprocess
import sys

import pytest

from outbox_relay import InvalidInput
from outbox_relay.cli import json_values
from outbox_relay.cli.event_input import read_events

NO_LABELS = dict.fromkeys(["key", "tenant", "idempotency_key", "deliver_at"])
ONE, TWO = (
    '{"type": "a", "payload": {"b": 1e2, "a": "é"}, "key": 7}',
    '{"type": "b", "payload": []}',
)
MIB = 1024 * 1024


def read(data, event_type=None):
    return read_events(io.BytesIO(data), event_type, NO_LABELS)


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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("piece", range(4, 12))
def test_input_is_read_the_same_wherever_it_is_cut(monkeypatch, piece, encoding):
    monkeypatch.setattr(json_values, "_PIECE_BYTES", piece)
    monkeypatch.setattr(json_values, "_LONGEST", len(ONE) + 2)
    good = f"{ONE}\r\n" * 5 + " \r\n" * 100 + f"[{ONE},\r\n{TWO}, {ONE}"
    assert [event.type for event in read(f"{good}]".encode(encoding))] == list("aaaaaaba")
    with pytest.raises(
        InvalidInput, match=f"^line 107: .* line 107, column {len(ONE + TWO) + 10};"
    ):
        read(f'{good}, {{"a" 1}}]'.encode(encoding))
    with pytest.raises(InvalidInput, match=r"^line 107 of the input is not UTF-8"):
        read(good.encode() + b"\xff")


@pytest.mark.parametrize(
    ("start", "filler"),
    [(b'"', b"x"), (b'{"type": "a", "payload": {"b": ["', b"x"), (b'{"a": [', b"1234567890, ")],
)
def test_an_oversized_value_is_refused_without_reading_it_all(start, filler):
    file = io.BytesIO(f"{TWO}\n".encode() + start + filler * (40 * MIB // len(filler)))
    with pytest.raises(InvalidInput, match=r"^line 2: payload is over 8 MiB"):
        read_events(file, None, NO_LABELS)
    assert file.tell() < 12 * MIB


def test_the_largest_payloads_are_taken_one_after_another():
    payload = "x" * (8 * MIB - 2)
    events = read(json.dumps([{"type": "a", "payload": payload, "key": "é" * 127}] * 3).encode())
    assert [len(event.payload) for event in events] == [8 * MIB] * 3


def test_the_command_stops_reading_at_an_oversized_value(outbox):
    command = [sys.executable, "-m", "outbox_relay", "emit", "a"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, env=outbox.environment(), **pipes) as process:
        with pytest.raises(BrokenPipeError):
            process.stdin.writelines([b'"', *[b"x" * MIB] * 400])
        assert (
            process.stderr.read() == b"error: line 1: payload is over 8 MiB; nothing was emitted\n"
        )
    assert process.returncode == 1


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
