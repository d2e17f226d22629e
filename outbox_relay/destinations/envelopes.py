"""The bodies of requests and messages. The stored payload is spliced in as it is, never parsed."""

from collections.abc import Callable

from msgspec.json import encode

from outbox_relay.destinations.contract import Delivery


def standard(delivery: Delivery) -> bytes:
    return b"%b%b}" % (standard_head(delivery), delivery.payload)


def standard_head(delivery: Delivery) -> bytes:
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


def event(delivery: Delivery, data: bytes | None = None, marks: str = "") -> bytes:
    head = f'{{"event":"{delivery.type}","timestamp":"{delivery.created_at[:23]}Z","data":'
    return b"%b%b%b}" % (head.encode(), data or delivery.payload, marks.encode())


def raw(delivery: Delivery) -> bytes:
    return delivery.payload


ENVELOPES: dict[str, Callable[[Delivery], bytes]] = {
    "standard": standard,
    "event": event,
    "raw": raw,
}
