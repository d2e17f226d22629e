"""The overview, and the pages for events and dead letters."""

import math
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from outbox_relay.admin.access import as_uuid
from outbox_relay.web.rendering import redirect, render
from outbox_relay.web.requests import (
    DeadLetterFilters,
    DeadLetterQuery,
    EventQuery,
    FormFields,
    FromSearchForm,
    TheAdmin,
    keywords,
)

router = APIRouter()


class _EventSearch(FromSearchForm, EventQuery):
    pass


class _DeadLetterSearch(FromSearchForm, DeadLetterQuery):
    pass


class _DeadLetterFilters(FromSearchForm, DeadLetterFilters):
    pass


@router.get("/")
def overview(request: Request, admin: TheAdmin, span: str = "10m") -> Response:
    history, status = admin.history(span), admin.status()
    # In powers of ten above a millisecond, since one outage would flatten a linear chart.
    latencies = [math.log10(max(1, 1000 * (s["mean_latency_seconds"] or 0))) for s in history]
    return render(
        request,
        "overview",
        now=status,
        history=history,
        span=span,
        count_axis=_axis_top(max(step["delivered"] + step["failed"] for step in history)),
        latencies=latencies,
        decades=2 * max(1, math.ceil(max(latencies) / 2)),
    )


def _axis_top(highest: float) -> int:
    """The next round number that halves evenly."""
    unit = 10 ** int(math.log10(max(highest, 1)))
    return int(next(n * unit for n in (2, 4, 6, 8, 10) if n * unit >= highest))


@router.get("/events")
def events(request: Request, admin: TheAdmin, search: Annotated[_EventSearch, Query()]) -> Response:
    return render(request, "events", page=search.fetch(admin.events.search, "seq"))


@router.get("/events/{id}")
def event(request: Request, admin: TheAdmin, id: str) -> Response:
    return render(request, "event", event=admin.events.story(id))


@router.get("/dead-letters")
def dead_letters(
    request: Request, admin: TheAdmin, search: Annotated[_DeadLetterSearch, Query()]
) -> Response:
    return render(request, "dead_letters", page=search.fetch(admin.dead_letters.list, "id"))


@router.post("/dead-letters/{action}")
def act_on_dead_letters(
    admin: TheAdmin,
    action: Literal["replay", "discard"],
    search: Annotated[_DeadLetterFilters, Query()],
    form: FormFields,
) -> Response:
    """On the ticked ones, or on all that match the filters in the address."""
    act = admin.dead_letters.replay if action == "replay" else admin.dead_letters.discard
    filters = keywords(search)
    count = act(all=True, **filters) if "all" in form else act(list(map(str, form.getlist("id"))))
    if event_id := as_uuid(form.get("event")):
        return redirect(f"/events/{event_id}", done=action, count=count)
    return redirect("/dead-letters", **filters, done=action, count=count)
