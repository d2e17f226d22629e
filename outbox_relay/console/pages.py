"""The overview, and the pages for events and dead letters."""

import asyncio
import math
from typing import Any

from aiohttp import web
from pydantic import BaseModel

from outbox_relay.admin.access import as_uuid
from outbox_relay.console import shapes
from outbox_relay.console.api import fetch_page
from outbox_relay.console.rendering import ADMIN, redirect, render

routes = web.RouteTableDef()


def read_query(request: web.Request, shape: type[BaseModel]) -> dict[str, Any]:
    """A search form sends its empty fields too."""
    given = {k: v.strip() for k, v in request.query.items() if k in shape.model_fields}
    return shapes.read(shape, {name: value for name, value in given.items() if value})


@routes.get("/")
async def overview(request: web.Request) -> web.Response:
    admin, span = request.app[ADMIN], request.query.get("span", "10m")
    status, history = await asyncio.gather(
        asyncio.to_thread(admin.status), asyncio.to_thread(admin.history, span)
    )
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


@routes.get("/events")
async def events(request: web.Request) -> web.Response:
    query = read_query(request, shapes.EventQuery)
    page = await fetch_page(request.app[ADMIN].events.search, "seq", **query)
    return render(request, "events", page=page)


@routes.get("/events/{id}")
async def event(request: web.Request) -> web.Response:
    story = await asyncio.to_thread(request.app[ADMIN].events.story, request.match_info["id"])
    return render(request, "event", event=story)


@routes.get("/dead-letters")
async def dead_letters(request: web.Request) -> web.Response:
    query = read_query(request, shapes.DeadLetterQuery)
    page = await fetch_page(request.app[ADMIN].dead_letters.list, "id", **query)
    return render(request, "dead_letters", page=page)


@routes.post("/dead-letters/{action:replay|discard}")
async def act_on_dead_letters(request: web.Request) -> web.Response:
    """On the ticked ones, or on all that match the filters in the address."""
    action, form = request.match_info["action"], await request.post()
    filters = read_query(request, shapes.DeadLetterFilters)
    choice = {"all": True, **filters} if "all" in form else {"ids": form.getall("id", [])}
    count = await asyncio.to_thread(getattr(request.app[ADMIN].dead_letters, action), **choice)
    if event_id := as_uuid(form.get("event")):
        return redirect(f"/events/{event_id}", done=action, count=count)
    return redirect("/dead-letters", **filters, done=action, count=count)
