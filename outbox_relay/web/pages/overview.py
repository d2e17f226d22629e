"""The first page."""

import math

from fastapi import Request, Response

from outbox_relay.web.rendering import redirect, render
from outbox_relay.web.site import TheAdmin
from outbox_relay.web.submissions import page_router

_MOST_TROUBLED = 8
router, portal_router = page_router(), page_router()


@portal_router.get("/")
def endpoints_first(request: Request) -> Response:
    return redirect(request, "subscriptions")


@router.get("/")
def overview(request: Request, admin: TheAdmin, span: str = "10m") -> Response:
    history, status = admin.history(span), admin.status(limit=_MOST_TROUBLED)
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
