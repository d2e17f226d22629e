"""The JSON API. Each route calls one method of `Admin`."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query
from fastapi.security import HTTPBearer

from outbox_relay.admin import records
from outbox_relay.web import requests as given
from outbox_relay.web.requests import TheAdmin, keywords
from outbox_relay.web.responses import Count, Error, Json, JsonRoute, Page, Subscription

_FAILURES: dict[int | str, dict[str, Any]] = {
    400: {"model": Error, "description": "The request was refused."},
    401: {"model": Error, "description": "The token is missing or wrong."},
    404: {"model": Error, "description": "Nothing has that name or id."},
    "default": {"model": Error, "description": "The database or a key is not right."},
}
router = APIRouter(
    prefix="/api",
    route_class=JsonRoute,
    responses=_FAILURES,
    dependencies=[Depends(HTTPBearer(scheme_name="token"))],  # only to describe it; see auth.py
    generate_unique_id_function=lambda route: route.name,
)
_ONE = "/subscriptions/{id:path}"  # a name may have slashes


@router.get("/status", name="status", response_model=records.Status)
def status(admin: TheAdmin) -> Json:
    """Backlog, rates, relays, and each subscription's health, worst first."""
    return Json(admin.status())


@router.get("/subscriptions", name="subscriptions.list", response_model=Page[Subscription])
def list_subscriptions(admin: TheAdmin, query: Annotated[given.SubscriptionQuery, Query()]) -> Json:
    """Oldest first."""
    return Json(query.fetch(admin.subscriptions.list, "cursor"))


@router.post(
    "/subscriptions", name="subscriptions.add", response_model=Subscription, status_code=201
)
def add(admin: TheAdmin, body: given.NewSubscription) -> Json:
    """The result has `secret`, which is never shown again."""
    return Json(admin.subscriptions.add(**keywords(body)), 201)


@router.get(_ONE, name="subscriptions.show", response_model=Subscription)
def show(admin: TheAdmin, id: str) -> Json:
    return Json(admin.subscriptions.show(id))


@router.patch(_ONE, name="subscriptions.update", response_model=Subscription)
def update(admin: TheAdmin, id: str, body: given.SubscriptionChange) -> Json:
    return Json(admin.subscriptions.update(id, **keywords(body)))


@router.delete(_ONE, name="subscriptions.remove", response_model=Subscription)
def remove(admin: TheAdmin, id: str, query: Annotated[given.Removal, Query()]) -> Json:
    """Discards its queue and dead letters, so it wants `force` when there are any."""
    return Json(admin.subscriptions.remove(id, force=query.force))


@router.post(f"{_ONE}/pause", name="subscriptions.pause", response_model=Subscription)
def pause(admin: TheAdmin, id: str) -> Json:
    return Json(admin.subscriptions.pause(id))


@router.post(f"{_ONE}/resume", name="subscriptions.resume", response_model=Subscription)
def resume(admin: TheAdmin, id: str) -> Json:
    """Also closes the circuit, and makes waiting retries due."""
    return Json(admin.subscriptions.resume(id))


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
def test(admin: TheAdmin, id: str) -> Json:
    """Sends one signed `outbox.test` event, and returns the answer."""
    return Json(admin.subscriptions.test(id))


@router.get("/events", name="events.search", response_model=Page[records.Event])
def search_events(admin: TheAdmin, query: Annotated[given.EventQuery, Query()]) -> Json:
    """Newest first."""
    return Json(query.fetch(admin.events.search, "seq"))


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
def list_dead_letters(admin: TheAdmin, query: Annotated[given.DeadLetterQuery, Query()]) -> Json:
    """Newest first."""
    return Json(query.fetch(admin.dead_letters.list, "id"))


@router.post("/dead-letters/replay", name="dead_letters.replay", response_model=Count)
def replay_dead_letters(admin: TheAdmin, body: given.DeadLetterChoice) -> Json:
    """Queues them again with fresh attempts."""
    return Json({"count": admin.dead_letters.replay(**keywords(body))})


@router.post("/dead-letters/discard", name="dead_letters.discard", response_model=Count)
def discard_dead_letters(admin: TheAdmin, body: given.DeadLetterChoice) -> Json:
    """Gives up on them, which frees the keys that they hold."""
    return Json({"count": admin.dead_letters.discard(**keywords(body))})


@router.get("/dead-letters/{id}", name="dead_letters.show", response_model=records.DeadLetterStory)
def show_dead_letter(admin: TheAdmin, id: str) -> Json:
    return Json(admin.dead_letters.show(id))
