"""The JSON API. Each route calls one method of `Admin`."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request
from fastapi.security import HTTPBearer

from outbox_relay.admin import records
from outbox_relay.web import requests as given
from outbox_relay.web.numbering import unless_guessing
from outbox_relay.web.paging import fetch_page, fetch_subscriptions
from outbox_relay.web.requests import keywords
from outbox_relay.web.responses import (
    Count,
    Error,
    Json,
    JsonRoute,
    Page,
    Subscription,
    SubscriptionPage,
    Token,
)
from outbox_relay.web.site import TheAdmin, site_of

_FAILURES: dict[int | str, dict[str, Any]] = {
    400: {"model": Error, "description": "The request was refused."},
    401: {"model": Error, "description": "The token is missing or wrong."},
    404: {"model": Error, "description": "Nothing has that name or id."},
    429: {"model": Error, "description": "A tenant has made too many calls."},
    "default": {"model": Error, "description": "The database or a key is not right."},
}
_ONE = "/subscriptions/{id:path}"  # a name may have slashes
_DELIVERY = "/deliveries/{event}/{subscription:path}"
_TYPE = "/event-types/{name:path}"


def _new_router() -> APIRouter:
    return APIRouter(
        prefix="/api",
        route_class=JsonRoute,
        responses=_FAILURES,
        dependencies=[Depends(HTTPBearer(scheme_name="token"))],  # only to describe it; see auth.py
        generate_unique_id_function=lambda route: route.name,
    )


router, operators_router = _new_router(), _new_router()


def for_operators() -> list[APIRouter]:
    return [operators_router, _settings_router(for_tenants=False), router]


def for_tenants() -> list[APIRouter]:
    return [_settings_router(for_tenants=True), router]


def _settings_router(for_tenants: bool) -> APIRouter:
    """The two calls whose bodies depend on who makes them."""
    own, (new, change) = _new_router(), given.subscription_shapes(for_tenants)

    @own.post(
        "/subscriptions", name="subscriptions.add", response_model=Subscription, status_code=201
    )
    def add(request: Request, admin: TheAdmin, body: new) -> Json:  # type: ignore[valid-type]
        """The result has `secret`, which is never shown again."""
        return Json(admin.subscriptions.add(**unless_guessing(request, keywords(body))), 201)

    @own.patch(_ONE, name="subscriptions.update", response_model=Subscription)
    def update(request: Request, admin: TheAdmin, id: str, body: change) -> Json:  # type: ignore[valid-type]
        return Json(admin.subscriptions.update(id, **unless_guessing(request, keywords(body))))

    return own


@router.get("/status", name="status", response_model=records.Status)
def status(admin: TheAdmin, query: Annotated[given.StatusQuery, Query()]) -> Json:
    """The backlog, and each subscription's health, worst first."""
    return Json(admin.status(**keywords(query)))


@router.get("/subscriptions", name="subscriptions.list", response_model=SubscriptionPage)
def list_subscriptions(
    request: Request, admin: TheAdmin, query: Annotated[given.SubscriptionQuery, Query()]
) -> Json:
    """Oldest first."""
    return Json(fetch_subscriptions(request, admin.subscriptions, **keywords(query)))


@router.get(_ONE, name="subscriptions.show", response_model=Subscription)
def show(admin: TheAdmin, id: str) -> Json:
    return Json(admin.subscriptions.show(id))


@router.delete(_ONE, name="subscriptions.remove", response_model=Subscription)
def remove(admin: TheAdmin, id: str, query: Annotated[given.Removal, Query()]) -> Json:
    """Discards its queue and dead letters, so it wants `force` when there are any."""
    return Json(admin.subscriptions.remove(id, force=query.force))


@router.post(f"{_ONE}/pause", name="subscriptions.pause", response_model=Subscription)
def pause(admin: TheAdmin, id: str) -> Json:
    return Json(admin.subscriptions.pause(id))


@router.post(f"{_ONE}/resume", name="subscriptions.resume", response_model=Subscription)
def resume(admin: TheAdmin, id: str, body: given.Resumption) -> Json:
    """Also closes the circuit, and makes waiting retries due."""
    return Json(admin.subscriptions.resume(id, **keywords(body)))


@router.post(f"{_ONE}/recover", name="subscriptions.recover", response_model=Count)
def recover(admin: TheAdmin, id: str, body: given.Recovery) -> Json:
    """Sends again what has failed or expired, retries the rest, and undoes a disabling."""
    return Json({"count": admin.subscriptions.recover(id, **keywords(body))})


@router.post(f"{_ONE}/retry", name="subscriptions.retry", response_model=Subscription)
def retry(admin: TheAdmin, id: str) -> Json:
    """Makes waiting retries, and the next probe of an open circuit, due now."""
    return Json(admin.subscriptions.retry(id))


@router.post(
    f"{_ONE}/rotate-secret", name="subscriptions.rotate_secret", response_model=Subscription
)
def rotate_secret(admin: TheAdmin, id: str, body: given.Rotation) -> Json:
    """The old secret also signs until `grace` ends."""
    return Json(admin.subscriptions.rotate_secret(id, **keywords(body)))


@router.post(f"{_ONE}/test", name="subscriptions.test", response_model=records.TestResult)
async def test(request: Request, admin: TheAdmin, id: str) -> Json:
    """Sends one signed `outbox.test` event, and returns the answer."""
    return Json(await site_of(request).test(admin, id))


@router.get("/events", name="events.search", response_model=Page[records.Event])
def search_events(
    request: Request, admin: TheAdmin, query: Annotated[given.EventQuery, Query()]
) -> Json:
    """Newest first."""
    return Json(fetch_page(request, admin.events.search, "seq", **keywords(query)))


@router.post("/events/replay", name="events.replay", response_model=Count)
def replay_events(admin: TheAdmin, body: given.Replay) -> Json:
    """Sends kept events again, to `subscription` or to all that match them now."""
    return Json({"count": admin.events.replay(**keywords(body))})


@router.post("/events/erase", name="events.erase", response_model=Count)
def erase_events(admin: TheAdmin, body: given.Erasure) -> Json:
    """Deletes events with their pending deliveries, attempts and dead letters."""
    return Json({"count": admin.events.erase(**keywords(body))})


@router.get("/events/{id}", name="events.story", response_model=records.Story)
def story(admin: TheAdmin, id: str) -> Json:
    """An event's payload, deliveries and attempts, and why it waits."""
    return Json(admin.events.story(id))


@router.get("/dead-letters", name="dead_letters.list", response_model=Page[records.DeadLetter])
def list_dead_letters(
    request: Request, admin: TheAdmin, query: Annotated[given.DeadLetterQuery, Query()]
) -> Json:
    """Newest first."""
    filters = unless_guessing(request, keywords(query))
    return Json(fetch_page(request, admin.dead_letters.list, "id", **filters))


@router.post("/dead-letters/replay", name="dead_letters.replay", response_model=Count)
def replay_dead_letters(request: Request, admin: TheAdmin, body: given.DeadLetterChoice) -> Json:
    """Queues them again with fresh attempts."""
    return Json({"count": admin.dead_letters.replay(**unless_guessing(request, keywords(body)))})


@router.post("/dead-letters/discard", name="dead_letters.discard", response_model=Count)
def discard_dead_letters(request: Request, admin: TheAdmin, body: given.DeadLetterChoice) -> Json:
    """Gives up on them, which frees the keys that they hold."""
    return Json({"count": admin.dead_letters.discard(**unless_guessing(request, keywords(body)))})


@router.get("/dead-letters/{id}", name="dead_letters.show", response_model=records.DeadLetterStory)
def show_dead_letter(request: Request, admin: TheAdmin, id: str) -> Json:
    unless_guessing(request, {"ids": [id]})
    return Json(admin.dead_letters.show(id))


@router.get("/deliveries", name="deliveries.list", response_model=Page[records.LoggedDelivery])
def list_deliveries(
    request: Request, admin: TheAdmin, query: Annotated[given.DeliveryQuery, Query()]
) -> Json:
    """Newest event first."""
    return Json(fetch_page(request, admin.deliveries.list, "cursor", **keywords(query)))


@router.get(_DELIVERY, name="deliveries.show", response_model=records.DeliveryStory)
def show_delivery(admin: TheAdmin, event: str, subscription: str) -> Json:
    """The request, without secrets, and every attempt."""
    return Json(admin.deliveries.show(event, subscription))


@router.post(f"{_DELIVERY}/resend", name="deliveries.resend", response_model=records.Resent)
def resend(admin: TheAdmin, event: str, subscription: str, body: given.Resending) -> Json:
    """Makes it due now. `waiting` names what still holds it up."""
    return Json(admin.deliveries.resend(event, subscription, **keywords(body)))


@router.get("/event-types", name="event_types.list", response_model=Page[records.EventType])
def list_event_types(admin: TheAdmin) -> Json:
    """All on one page, by name."""
    return Json({"items": admin.event_types.list(), "next_cursor": None})


@operators_router.put(_TYPE, name="event_types.publish", response_model=records.EventType)
def publish(admin: TheAdmin, name: str, body: given.Publication) -> Json:
    """Publishes a type, or replaces what is said of it."""
    said = {"description": body.description, "schema": body.json_schema, "example": body.example}
    return Json(admin.event_types.publish(name, **said, replace=True))


@operators_router.delete(
    _TYPE, name="event_types.unpublish", response_model=list[records.SubscriptionName]
)
def unpublish(admin: TheAdmin, name: str, query: Annotated[given.Removal, Query()]) -> Json:
    """Returns the subscriptions that this cuts off, and wants `force` when there are any."""
    return Json(admin.event_types.unpublish(name, force=query.force))


@operators_router.post("/pause-all", name="subscriptions.pause_all", response_model=Count)
def pause_all(admin: TheAdmin) -> Json:
    return Json({"count": admin.subscriptions.pause_all()})


@operators_router.post("/resume-all", name="subscriptions.resume_all", response_model=Count)
def resume_all(admin: TheAdmin) -> Json:
    """Only those that `pause-all` has paused."""
    return Json({"count": admin.subscriptions.resume_all()})


@operators_router.post("/portal-tokens", name="portal_token", response_model=Token, status_code=201)
def issue_portal_token(admin: TheAdmin, body: given.PortalTokenRequest) -> Json:
    """It signs a browser in at the portal's `/#token=…`, and is a bearer token for its API."""
    return Json({"token": admin.for_tenant(body.tenant).portal_token(body.ttl)}, 201)


@operators_router.post("/portal-tokens/revoke", name="revoke_portal_tokens", response_model=Count)
def revoke_portal_tokens(admin: TheAdmin, body: given.OfTenant) -> Json:
    """Ends all of a tenant's tokens, and their sessions."""
    return Json({"count": admin.for_tenant(body.tenant).revoke_portal_tokens()})
