"""The pages for events."""

from typing import Any

from fastapi import Request, Response

from outbox_relay.admin.event_search import STATUSES
from outbox_relay.web.pages.searching import TIMES, list_page, read_number
from outbox_relay.web.rendering import render
from outbox_relay.web.requests import fetch_page
from outbox_relay.web.site import TheAdmin
from outbox_relay.web.submissions import page_router

_FILTERS = {"text": "Search", "status": "Status", "subscription": "Subscription", **TIMES}
router = page_router("/events")


@router.get("")
def events(request: Request, admin: TheAdmin) -> Response:
    def fetch(**given: Any) -> Any:
        return fetch_page(
            admin.events.search, "seq", cursor=read_number(request, "cursor"), **given
        )

    return list_page(request, "events", _FILTERS, fetch, choices={"status": STATUSES})


@router.get("/{id}")
def event(request: Request, admin: TheAdmin, id: str) -> Response:
    return render(request, "event", event=admin.events.story(id))
