from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING

import pytest
from pydantic import (
    AliasGenerator,
    BaseModel,
    ConfigDict,
    Field,
    Json,
    RootModel,
    computed_field,
    model_validator,
)
from pydantic.alias_generators import to_camel

from outbox_relay import Event, InvalidInput, Relay
from outbox_relay.handlers.payloads import payload_reader
from outbox_relay.producer.payload import encode_payload

if TYPE_CHECKING:
    from psycopg import Connection

    Hidden = int


class Line(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, strict=True)
    unit_price: Decimal
    paid_at: datetime | None = None


class Order(BaseModel):
    order_id: int = Field(alias="orderId")
    lines: list[Line] = []


class Swapped(BaseModel):
    a: int = Field(alias="b")
    b: int = Field(alias="a")


class Outbound(BaseModel):
    model_config = ConfigDict(
        alias_generator=AliasGenerator(serialization_alias=to_camel),
        serialize_by_alias=True,
        extra="forbid",
    )
    first_name: str = ""
    best_friend: Outbound | None = None

    @computed_field
    def shouted(self) -> str:
        return self.first_name.upper()


class Either(BaseModel):
    one: Line | Outbound | None
    text: Json[dict]


class Picky(BaseModel):
    order_id: int = Field(alias="orderId")

    @model_validator(mode="before")
    @classmethod
    def expect_the_alias(cls, given):
        return {"orderId": given["orderId"]}


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    known: int


@dataclasses.dataclass
class Plain:
    at: datetime


@dataclasses.dataclass
class Holder:
    held: Outbound


class Containers(BaseModel):
    row: Sequence[Outbound]
    table: Mapping[str, Outbound]
    pair: tuple[Line, Outbound]
    holder: Holder


ADA = Outbound(first_name="Ada")
NOW = datetime(2027, 1, 1, tzinfo=UTC)
ORDER = Order(orderId=1, lines=[Line(unitPrice=Decimal("1.10"), paidAt=NOW)])


@pytest.mark.parametrize(
    "value",
    [
        ORDER,
        Swapped(a=1, b=2),
        Outbound(first_name="Ada", best_friend=Outbound(first_name="Bo")),
        Open(known=1, other=2),
        RootModel[dict[str, Outbound]]({"k": Outbound(first_name="Cy")}),
        Either(one=Outbound(first_name="Di"), text='{"a": 1}'),
        Plain(NOW),
        Containers(row=[ADA], table={"k": ADA}, pair=(ORDER.lines[0], ADA), holder=Holder(ADA)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_was_emitted_from_a_model_validates_as_that_model(value):
    read = payload_reader(lambda: 0, Event[type(value)])
    assert read(encode_payload(value).encode()) == value


def test_a_validator_that_expects_aliases_gets_them():
    assert payload_reader(lambda: 0, Event[Picky])(b'{"orderId": 1}').order_id == 1


@pytest.mark.parametrize("batch", [{}, {"batch_size": 10}])
def test_a_payload_that_does_not_validate_is_a_dead_letter_at_once_and_alone(outbox, batch):
    relay, seen = Relay(), []

    def one(conn: Connection, event: Event[Order]):
        seen.append(event.payload)

    def many(conn: Connection, events: list[Event[Order]]):
        seen.extend(event.payload for event in events)

    relay.handler("work", types="*", **batch)(many if batch else one)
    outbox.emit_many([ORDER, {"orderId": "card-1"}, {"orderId": 2}], key=lambda _: "k")
    outbox.deliver(relay)
    assert seen == [ORDER, Order(orderId=2)]
    ((attempts, code, error),) = outbox.rows(
        "select attempts, error_code, error from outbox.dead_letters"
    )
    assert (attempts, code) == (1, "INVALID_PAYLOAD")
    assert "not a valid Order: orderId: Input should be a valid integer" in error
    assert "card-1" not in error


def test_a_payload_type_that_cannot_be_found_stops_the_start(outbox):
    def untyped(conn, event: Hidden): ...
    def typed(conn, event: Event[Hidden]): ...

    relay = Relay()
    relay.handler("untyped")(untyped)
    outbox.deliver(relay)
    relay.handler("typed")(typed)
    with pytest.raises(InvalidInput, match=r"handler typed: .*'Hidden' is not defined"):
        outbox.deliver(relay)
