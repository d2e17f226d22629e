"""The delivery log."""

from functools import partial

from fastapi import Request, Response

from outbox_relay.admin.arguments import as_uuid
from outbox_relay.admin.statuses import DELIVERY_STATUSES
from outbox_relay.web.confirming import ASKS, Plan, ask_then_act
from outbox_relay.web.pages.searching import TIMES, list_page
from outbox_relay.web.paging import fetch_page
from outbox_relay.web.rendering import render
from outbox_relay.web.site import TheAdmin, site_of
from outbox_relay.web.submissions import Done, page_router

_FILTERS = {"subscription": "Subscription", "status": "Status", "type": "Event type", **TIMES}
router = page_router("/deliveries")


@router.get("")
def deliveries(request: Request, admin: TheAdmin, cursor: str = "") -> Response:
    choices: dict[str, object] = {"status": DELIVERY_STATUSES}
    if site_of(request).is_portal:  # few enough to choose from
        choices["subscription"] = {
            str(s["id"]): s["name"] or s["url"] for s in admin.subscriptions.list()
        }
    fetch = partial(fetch_page, request, admin.deliveries.list, "cursor", cursor=cursor)
    return list_page(request, "deliveries", _FILTERS, fetch, choices=choices)


@router.get("/{event}/{subscription}")
def delivery(request: Request, admin: TheAdmin, event: str, subscription: str) -> Response:
    return render(request, "delivery", d=admin.deliveries.show(event, subscription))


@router.api_route("/{event}/{subscription}/resend", methods=ASKS)
def resend(request: Request, admin: TheAdmin, event: str, subscription: str) -> Response:
    """Asks first only where a handler would have its effects again."""
    found = admin.deliveries.show(event, subscription)
    back = f"deliveries/{as_uuid(event)}/{found['subscription_id']}"
    if "from_event" in request.query_params and not site_of(request).is_portal:
        back = f"events/{as_uuid(event)}"
    runs_again = found["kind"] == "handler" and found["status"] == "delivered"

    def act() -> Done:
        waiting = admin.deliveries.resend(event, subscription, new_id=runs_again)["waiting"]
        if waiting in (None, "in line", "it is being sent now"):
            return Done(back, "It is being sent again.")
        return Done(back, f"It is queued, and waits: {waiting}.", "warn")

    if request.method == "POST" and not runs_again:
        return act()
    details = (
        ["The handler has run already, so its effects will happen twice."] if runs_again else []
    )
    question = f"Send this {found['event']['type']} event again?"
    return ask_then_act(request, Plan(question, details, "Send it again", back, act))
