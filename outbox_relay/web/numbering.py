"""Events, subscriptions and dead letters are numbered over all tenants, so their numbers would tell
a customer how many the others have. The portal neither shows them, nor lets one be guessed.
"""

from typing import Any

from fastapi import Request

from outbox_relay.admin.arguments import as_uuid
from outbox_relay.errors import InvalidInput
from outbox_relay.web.site import site_of

_NUMBERS = ("seq", "starting_seq", "cursor", "dead_letter_id")


def without_numbers(record: dict[str, Any]) -> dict[str, Any]:
    shown = {
        name: value
        for name, value in record.items()
        if name not in _NUMBERS and not (name == "id" and isinstance(value, int))
    }
    for name in shown.keys() & {"items", "deliveries"}:
        shown[name] = [without_numbers(item) for item in shown[name]]
    if "event" in shown:
        shown["event"] = without_numbers(shown["event"])
    return shown


def unless_guessing(request: Request, given: dict[str, Any]) -> Any:
    """Returns the keywords, unless they come from a customer and hold such a number."""
    if site_of(request).is_portal:
        if given.get("starting_seq"):
            raise InvalidInput("starting_seq must be 0, which sends every kept event")
        if given.get("through") is not None or not all(map(as_uuid, given.get("ids") or ())):
            raise InvalidInput(
                "choose dead letters by their events' ids, by subscription or by time"
            )
    return given
