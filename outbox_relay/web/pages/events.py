"""The pages for events."""

from functools import partial

from fastapi import Request, Response

from outbox_relay.admin.event_search import STATUSES
from outbox_relay.web.pages.searching import TIMES, list_page
from outbox_relay.web.paging import fetch_page
from outbox_relay.web.rendering import render
from outbox_relay.web.site import TheAdmin
from outbox_relay.web.submissions import page_router

_FILTERS = {"text": "Search", "status": "Status", "subscription": "Subscription", **TIMES}
router = page_router("/events")


@router.get("")
def events(request: Request, admin: TheAdmin, cursor: str = "") -> Response:
    fetch = partial(fetch_page, request, admin.events.search, "seq", cursor=cursor)
    return list_page(request, "events", _FILTERS, fetch, choices={"status": STATUSES})


@router.get("/{id}")
def event(request: Request, admin: TheAdmin, id: str) -> Response:
    return render(request, "event", event=admin.events.story(id))
