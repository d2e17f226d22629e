import collections
import dataclasses
import enum
import json
import tracemalloc
from datetime import UTC, datetime
from types import MappingProxyType

import pydantic
import pytest
from django.core.serializers.json import DjangoJSONEncoder
from django.utils.datastructures import MultiValueDict
from django.utils.functional import lazystr
from hypothesis import given
from hypothesis import strategies as st

from outbox_relay import InvalidEvent, NewEvent, emit_in_tx, emit_many_in_tx
from outbox_relay.producer import emit
from outbox_relay.producer.payload import encode_payload
from outbox_relay.testing import committed

MIB = 1024 * 1024


@dataclasses.dataclass
class Box:
    inside: object


class Login(pydantic.BaseModel):
    hint: str = "**********"
    passwords: list[pydantic.SecretStr] = []
    left_out: pydantic.SecretStr = pydantic.Field(pydantic.SecretStr("hush"), exclude=True)
    told: pydantic.SecretStr = pydantic.SecretStr("aloud")

    @pydantic.field_serializer("told", when_used="json")
    def tell(self, secret):
        return secret.get_secret_value()


def test_a_secret_in_a_model_is_refused_unless_the_model_says_what_to_store():
    assert encode_payload(Login()) == '{"hint":"**********","passwords":[],"told":"aloud"}'
    with pytest.raises(
        InvalidEvent, match=r"payload\.user: the secret Login\.passwords\[0\] would"
    ):
        encode_payload({"user": Login(passwords=["hush"])})


def test_lazy_text_is_text(outbox):
    outbox.emit({"status": [lazystr("Payé")], "Name": Box(lazystr("x"))})
    assert committed(outbox.url)[0].payload == {"status": ["Payé"], "Name": {"inside": "x"}}


@given(st.timedeltas())
def test_a_duration_is_written_as_django_writes_it(duration):
    assert encode_payload(duration) == json.dumps(duration, cls=DjangoJSONEncoder)


def test_subclasses_and_names_are_written_as_the_standard_encoder_writes_them():
    payload = {
        1: collections.namedtuple("Point", "x y")(1, 2.5),
        "1": MultiValueDict({"a": [1, 2]}),
        None: enum.IntEnum("Size", "SMALL").SMALL,
        2.5: collections.OrderedDict(b=True, a=None),
        False: enum.StrEnum("Colour", "RED").RED,
    }
    assert encode_payload(payload) == json.dumps(payload, separators=(",", ":"))


def test_the_callers_payload_is_left_as_it_was():
    moment = datetime(2027, 1, 2, 3, 4, 5, 678901, tzinfo=UTC)
    payload = {"at": [moment]}
    assert encode_payload(payload) == '{"at":["2027-01-02T03:04:05.678901+00:00"]}'
    assert payload == {"at": [moment]}


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        ({"hush"}, "payload: set has no JSON form"),
        ({"lines": [1, Box(b"hush")]}, "payload.lines[1].inside: bytes has no JSON form"),
        ({"a b\n": {7: float("nan")}}, "payload['a b\\n'][7]: NaN and infinity are not JSON"),
        ({"name": "hush\ud800"}, "payload.name: the text is not valid UTF-8"),
        ({"by": {("hush",): 1}}, "payload.by: a field's name must be a str, not tuple"),
        ({"x" * 500: ...}, f"payload['{'x' * 60}…']: ellipsis has no JSON form"),
    ],
    ids=range(6),
)
def test_a_refusal_names_the_field_and_not_its_value(payload, message):
    with pytest.raises(InvalidEvent) as refusal:
        encode_payload(payload)
    assert str(refusal.value) == message


def test_the_limit_on_depth_is_the_same_for_values_as_for_text():
    deepest = json.loads("[" * 200 + "]" * 200)
    assert len(encode_payload(deepest)) == 400
    with pytest.raises(InvalidEvent, match="200 deep"):
        encode_payload(Box(deepest))


def test_the_limit_on_size_is_exact():
    text = "x" * (8 * MIB - len('{"a":[""]}'))
    assert len(encode_payload({"a": [text]})) == 8 * MIB
    with pytest.raises(InvalidEvent, match="8 MiB"):
        encode_payload({"a": [text + "x"]})


def memory_to_refuse(call, cause):
    tracemalloc.start()
    try:
        with pytest.raises(InvalidEvent, match=cause):
            call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


OVERSIZED = {
    "text": lambda big: big,
    "accented": lambda big: {"a": "é" + big},
    "bytes": lambda big: big.encode(),
    "nested": lambda big: {"a": [1, (MappingProxyType({"b": Box(big)}),)]},
    "lazy": lambda big: [lazystr(big)],
    "name": lambda big: {big: 1},
    "many parts": lambda big: [Box(big[:MIB])] * 400,
    "many numbers": lambda big: [0.5] * (10 * MIB),
}


@pytest.mark.parametrize("build", OVERSIZED.values(), ids=OVERSIZED)
def test_an_oversized_payload_is_refused_without_a_copy(build):
    payload = build("x" * 40 * MIB)
    assert memory_to_refuse(lambda: emit_in_tx(None, "a", payload), "8 MiB") < MIB
    assert memory_to_refuse(lambda: emit_many_in_tx(None, [NewEvent("a", payload)]), "8 MiB") < MIB


def test_an_oversized_label_is_refused_without_a_copy():
    key = "x" * 40 * MIB
    assert memory_to_refuse(lambda: emit_in_tx(None, "a", 1, key=key), "255 bytes") < MIB


def test_too_many_events_are_refused_before_the_rest_are_encoded(monkeypatch):
    monkeypatch.setattr(emit, "_MOST_BATCH_BYTES", 4 * MIB)
    events = [NewEvent("a", "x" * MIB)] * 40
    assert memory_to_refuse(lambda: emit_many_in_tx(None, events), "several calls") < 8 * MIB
