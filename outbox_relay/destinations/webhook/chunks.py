"""Splits an oversize `event` body whose data is an array."""

import msgspec

from outbox_relay.destinations import envelopes
from outbox_relay.destinations.contract import Delivery
from outbox_relay.destinations.webhook.batches import derived_id

_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])


def split_into_chunks(delivery: Delivery) -> list[tuple[str, bytes]]:
    """Ids and bodies within the cap; or the whole event, marked, if it cannot be split."""
    try:
        items = _ITEMS.decode(delivery.payload)
    except (msgspec.DecodeError, RecursionError):
        items = []
    # There are at most as many chunks as items, which bounds the width of the marks.
    room = delivery.size_cap - len(_chunk(delivery, [], len(items), len(items)))
    if not items or max(map(len, items)) > room:
        return [(delivery.id, envelopes.event(delivery, marks=',"payloadTruncated":true'))]

    starts, used = [0], -1
    for place, item in enumerate(items):
        used += 1 + len(item)
        if used > room:
            starts.append(place)
            used = len(item)
    return [
        # The id names the items, so it means the same ones under any cap.
        (
            derived_id(f"{delivery.id}[{start}:{end}]"),
            _chunk(delivery, items[start:end], index, len(starts)),
        )
        for index, (start, end) in enumerate(zip(starts, [*starts[1:], len(items)], strict=True))
    ]


def _chunk(delivery: Delivery, items: list[msgspec.Raw], index: int, total: int) -> bytes:
    marks = f',"chunkId":"{delivery.id}","chunkIndex":{index},"totalChunks":{total}'
    return envelopes.event(delivery, msgspec.json.encode(items), marks)
