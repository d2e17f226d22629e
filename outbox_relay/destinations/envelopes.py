"""The bodies of requests and messages. Only a transform parses the stored payload."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec.json import encode

from outbox_relay.destinations.contract import Delivery, Result
from outbox_relay.errors import InvalidInput
from outbox_relay.subscriptions.loading import Subscription
from outbox_relay.subscriptions.transforms import Transform, TransformFailed


def standard(delivery: Delivery) -> bytes:
    return b"%b%b}" % (_standard_head(delivery), delivery.payload)


def _standard_head(delivery: Delivery) -> bytes:
    # The id, type and time hold no character that JSON would escape.
    head = (
        f'{{"id":"{delivery.id}","type":"{delivery.type}","timestamp":"{delivery.created_at}",'
    ).encode()
    if delivery.key is not None:
        head += b'"key":%b,' % encode(delivery.key)
    if delivery.tenant is not None:
        head += b'"tenant":%b,' % encode(delivery.tenant)
    if delivery.metadata is not None:
        head += b'"metadata":%b,' % delivery.metadata.encode()
    return head + b'"data":'


def _cloud_event_head(source: str, delivery: Delivery) -> bytes:
    head = (
        f'{{"specversion":"1.0","id":"{delivery.id}","source":{source},"type":"{delivery.type}",'
        f'"time":"{delivery.created_at}","datacontenttype":"application/json",'
    ).encode()
    if delivery.key is not None:
        head += b'"subject":%b,' % encode(delivery.key)
    if delivery.tenant is not None:
        head += b'"tenant":%b,' % encode(delivery.tenant)
    return head + b'"data":'


def event(delivery: Delivery, data: bytes | None = None, marks: str = "") -> bytes:
    head = f'{{"event":"{delivery.type}","timestamp":"{delivery.created_at[:23]}Z","data":'
    return b"%b%b%b}" % (head.encode(), data or delivery.payload, marks.encode())


def raw(delivery: Delivery) -> bytes:
    return delivery.payload


class Envelope(NamedTuple):
    wrap: Callable[[Delivery], bytes]  # may raise `TransformFailed`
    head: Callable[[Delivery], bytes] = _standard_head  # of one that can go in a batch
    content_type: str = "application/json"
    batch_content_type: str = "application/json"


def envelope_of(subscription: Subscription) -> Envelope:
    settings = subscription.settings
    if settings["transform"]:
        try:
            transform = Transform(settings["transform"])
        except InvalidInput as error:
            raise InvalidInput(f"transform: {error}") from None
        return Envelope(lambda delivery: transform(standard(delivery)))
    if settings["envelope"] == "cloudevents":
        head = partial(_cloud_event_head, encode(subscription.source).decode())
        types = "application/cloudevents+json", "application/cloudevents-batch+json"
        return Envelope(
            lambda delivery: b"%b%b}" % (head(delivery), delivery.payload), head, *types
        )
    plain: dict[str, Callable[[Delivery], bytes]] = {"event": event, "raw": raw}
    return Envelope(plain.get(settings["envelope"], standard))


def untransformable(error: TransformFailed) -> Result:
    return Result("rejected", error_code="TRANSFORM_FAILED", error=str(error), blames_event=True)
