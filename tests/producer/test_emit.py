import dataclasses
import enum
import gc
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import psycopg
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outbox_relay import InvalidEvent, NewEvent, emit_in_tx, emit_many_in_tx
from outbox_relay.producer.payload import encode_payload
from outbox_relay.testing import assert_emitted, committed, emitted, reset_schema
from tests.support.outbox import ROOT, data_of, wait_until


class Kind(str, enum.Enum):  # noqa: UP042 - this older form formats as its name
    PAID = "order.paid"


class Model(pydantic.BaseModel):
    amount: Decimal
    ratio: float = 0.5


@dataclasses.dataclass
class Line:
    day: date


def nested(depth):
    return b"[" * depth + b"]" * depth


def containing_itself():
    loop = []
    loop.append(loop)
    return loop


def test_rich_values_are_encoded(outbox):
    moment, uuid = datetime(2027, 1, 2, 3, 4, tzinfo=UTC), UUID(int=5)
    values = [moment, Decimal("1.10"), uuid, Kind.PAID, Line(moment.date()), Model(amount="2.50")]
    outbox.emit(values, Kind.PAID, key=7, tenant=uuid)
    event = assert_emitted(committed(outbox.url), "order.paid", key="7", tenant=str(uuid))
    assert event.id.version == 7
    assert event.payload == [
        "2027-01-02T03:04:00+00:00", "1.10", str(uuid), "order.paid", {"day": "2027-01-02"},
        {"amount": "2.50", "ratio": 0.5},
    ]  # fmt: skip


BAD_EVENTS = [
    *(({"type": bad}, "type") for bad in ("", "a b", "a\n", "é", "x" * 256, None)),
    ({"type": "outbox.mine"}, "reserved"),
    ({"tenant": "*"}, "reserved"),
    *(({"key": bad}, "key") for bad in ("", "é" * 128, "a\0", "\ud800", 1.5, True, 10**5000)),
    ({"idempotency_key": ""}, "idempotency_key"),
    ({"deliver_at": datetime(2027, 1, 1)}, "time zone"),
    ({"deliver_at": datetime.max.replace(tzinfo=UTC)}, "years"),
    *(({"payload": bad}, "NaN") for bad in ([float("nan")], Decimal("Inf"), b"[NaN]")),
    ({"payload": Model(amount=1, ratio=float("inf"))}, "NaN"),
    ({"payload": {"a": object()}}, "object has no JSON form"),
    *(({"payload": bad}, "UTF-8") for bad in ("\ud800", b'"\xff"')),
    *(({"payload": bad}, "JSON") for bad in (b"", b"{", b"1 2", b'"\0"')),
    ({"payload": "é" * (4 * 1024 * 1024)}, "8 MiB"),
    *(({"payload": bad}, "200 deep") for bad in (nested(201), nested(10**5), containing_itself())),
]


def test_bad_input_is_named_and_leaves_the_transaction_good(outbox):
    conn = outbox.connect()
    conn.execute("create table mine as select 1")
    for fields, cause in BAD_EVENTS:
        event = {"type": "ok", "payload": 1} | fields
        with pytest.raises(InvalidEvent, match=cause):
            emit_in_tx(conn, **event)
        with pytest.raises(InvalidEvent, match=rf"events\[1\].*{cause}"):
            emit_many_in_tx(conn, [NewEvent("ok", 1), NewEvent(**event)])
    conn.commit()
    assert (outbox.count("mine"), outbox.count("outbox.events")) == (1, 0)


def test_input_at_the_limits_is_delivered(outbox, receiver):
    outbox.subscribe(envelope="raw")
    payloads = [nested(200), b'"%b"' % (b"[" * (8 * 1024 * 1024 - 2)), b"9" * 5000]
    for payload in payloads:
        outbox.emit(payload, "x" * 255, key="é" * 127)
    outbox.deliver()
    assert [request.body for request in receiver.requests] == payloads


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    )
)
def test_any_json_value_survives_encoding(value):
    assert json.loads(encode_payload(value)) == value


def test_many_keeps_order_and_honours_idempotency_keys(outbox):
    first = outbox.emit(0, "a", idempotency_key="once")
    events = [
        NewEvent("a", n, idempotency_key=key) for n, key in enumerate(["once", "b", None, "b"])
    ]
    with outbox.db.transaction():
        assert emit_many_in_tx(outbox.db, []) == []
        ids = emit_many_in_tx(outbox.db, iter(events))
    assert [event.id for event in committed(outbox.url)] == [first, *ids[1:3]]
    assert (ids[0], ids[3]) == (first, ids[1])


def test_an_idempotency_key_is_scoped_by_tenant_and_type(outbox):
    scopes = [{}, {"tenant": "t"}, {"type": "other"}]
    ids = [outbox.emit(idempotency_key=1, **scope) for scope in scopes * 2]
    assert ids[:3] == ids[3:]
    assert outbox.count("outbox.events") == 3
    with pytest.raises(psycopg.errors.UniqueViolation):
        outbox.db.execute(
            "insert into outbox.events (type, payload, idempotency_key) values ('other', '1', '1')"
        )


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_a_concurrent_repeat_waits_for_the_first(outbox, ending):
    one, other = outbox.connect(), outbox.connect()
    first = emit_in_tx(one, "a", 1, idempotency_key="k")
    with ThreadPoolExecutor(1) as thread:
        second = thread.submit(emit_in_tx, other, "a", 2, idempotency_key="k")
        wait_until(lambda: outbox.value("select pg_blocking_pids(%s)", other.info.backend_pid))
        getattr(one, ending)()
        assert (second.result() == first) == (ending == "commit")
    other.commit()
    assert outbox.count("outbox.events") == 1


@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_the_relay_causes_no_serialization_failure(outbox, receiver, level):
    name = outbox.value("select current_database()")
    outbox.db.execute(f"alter database {name} set default_transaction_isolation = '{level}'")
    outbox.subscribe()
    outbox.start()
    outbox.start()
    conn = outbox.connect()
    for number in range(100):
        emit_in_tx(conn, "a", number, key="k", idempotency_key=number)
        conn.commit()
    assert data_of(receiver.wait_for(100)) == list(range(100))


async def test_a_forgotten_await_is_loud(outbox, caplog):
    async with await psycopg.AsyncConnection.connect(outbox.url) as conn:
        with pytest.warns(RuntimeWarning, match="never awaited"):
            emit_in_tx(conn, "a", 1)
        gc.collect()
    assert [r.levelname for r in caplog.records if "never awaited" in r.message] == ["ERROR"]


def test_an_unknown_tx_is_told_what_works():
    with pytest.raises(
        TypeError, match=r"builtins.str cannot .*psycopg.*SQLAlchemy.*Django.*asyncpg"
    ):
        emit_in_tx("postgresql://", "a", 1)


def test_the_test_helpers_tell_a_transactions_events_from_others(outbox):
    outbox.emit(type="before")
    conn = outbox.connect()
    assert emitted(conn) == []
    emit_in_tx(conn, "mine", 1)
    with conn.transaction():
        emit_in_tx(conn, "in.savepoint", 2)
    outbox.emit(type="meanwhile")
    assert [event.type for event in emitted(conn)] == ["mine", "in.savepoint"]
    with pytest.raises(AssertionError, match="0 events match"):
        assert_emitted(emitted(conn), "mine", payload=2)
    conn.commit()
    reset_schema(outbox.url)
    assert committed(outbox.url) == []


def test_a_producer_loads_none_of_the_relays_dependencies():
    program = "import sys; from outbox_relay import emit_in_tx, verify; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    heavy = {"aiohttp", "psycopg", "pydantic", "msgspec", "cryptography", "opentelemetry", "click"}
    heavy |= {"django", "sqlalchemy"}
    assert "outbox_relay" in loaded
    assert not loaded & heavy


USER_CODE = """
from typing import Any, assert_type
from uuid import UUID
import psycopg
from sqlalchemy import Connection, orm
from sqlalchemy.ext import asyncio as aio
from outbox_relay import Admin, Relay, emit_in_tx, emit_many_in_tx, receive_in_tx

def plain(tx: psycopg.Connection[Any] | psycopg.Cursor[Any] | psycopg.Transaction | Connection
          | orm.Session | orm.scoped_session[orm.Session]) -> None:
    assert_type(emit_in_tx(tx, "a", 1), UUID)
    assert_type(receive_in_tx(tx, "a", 1), bool)

async def awaited(tx: psycopg.AsyncConnection[Any] | psycopg.AsyncCursor[Any]
                  | psycopg.AsyncTransaction | aio.AsyncConnection | aio.AsyncSession
                  | aio.async_scoped_session[aio.AsyncSession]) -> None:
    assert_type(await emit_many_in_tx(tx, []), list[UUID])
    emit_in_tx(tx, "a", 1)  # type: ignore[unused-coroutine]
    assert_type(Admin(tenant="t").dead_letters.replay(all=True), int)
    await Relay(tick="1s").run()
"""


def test_types_are_right_in_a_users_code(tmp_path):
    (tmp_path / "user.py").write_text(USER_CODE)
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--strict",
        "--follow-imports=silent",
        tmp_path / "user.py",
    ]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
