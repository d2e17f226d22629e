"""The pages that list, show, add and edit subscriptions."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any, get_args

from fastapi import Request, Response

from outbox_relay.admin import Admin
from outbox_relay.admin.arguments import time_range
from outbox_relay.admin.records import Health, Subscription
from outbox_relay.errors import InvalidInput
from outbox_relay.web.pages.searching import TIMES, list_page, read_filters
from outbox_relay.web.pages.subscription_form import KINDS, FormFields, SubscriptionForm, text_of
from outbox_relay.web.paging import fetch_subscriptions
from outbox_relay.web.rendering import render
from outbox_relay.web.site import TheAdmin, site_of
from outbox_relay.web.submissions import Done, page_router
from outbox_relay.web.wording import Problem, attempt

_FILTERS = {"search": "Search", "tenant": "Tenant", "health": "Health"}
router = page_router("/subscriptions")


@router.get("")
def subscriptions(
    request: Request, admin: TheAdmin, cursor: str = "", before: str = ""
) -> Response:
    fetch = partial(fetch_subscriptions, request, admin.subscriptions, cursor=cursor, before=before)
    labels = {"search": "Search"} if site_of(request).is_portal else _FILTERS
    return list_page(request, "subscriptions", labels, fetch, choices={"health": get_args(Health)})


@router.get("/new")
def new(request: Request, admin: TheAdmin, kind: str = "") -> Response:
    layout = _layout(request, admin, kind, None)
    return _form_page(request, layout, layout.filled())


@router.post("/new")
def create(request: Request, admin: TheAdmin, form: FormFields, kind: str = "") -> Response:
    layout = _layout(request, admin, kind, None)

    def add() -> Subscription:
        given = layout.to_save(form, [*layout.labels])
        filled: Any = {name: value for name, value in given.items() if value is not None}
        return admin.subscriptions.add(filled.pop("url", ""), **filled)

    if isinstance(added := attempt(layout.labels, add), Problem):
        return _form_page(request, layout, form, problem=added)
    return Done(
        f"subscriptions/{added['id']}", "Created.", to_copy=to_copy(added, text_of(form, "secret"))
    )


@router.get("/{id}")
def show(request: Request, admin: TheAdmin, id: str) -> Response:
    found = admin.subscriptions.show(id)
    since = read_filters(request, TIMES).get("since")
    checked = attempt(TIMES, lambda: time_range(since, None))  # `recover` sends a bad one back here
    return render(
        request,
        "subscription",
        s=found,
        facts=_layout(request, admin, found["kind"], found).facts(),
        recent=admin.deliveries.recent(found["id"]),
        problem=checked if isinstance(checked, Problem) else None,
    )


@router.get("/{id}/edit")
def edit(request: Request, admin: TheAdmin, id: str) -> Response:
    found = admin.subscriptions.show(id)
    layout = _layout(request, admin, found["kind"], found)
    return _form_page(request, layout, layout.filled(), s=found, opened=layout.filled())


@router.post("/{id}/edit")
def save(request: Request, admin: TheAdmin, id: str, form: FormFields) -> Response:
    """Only what was touched, so that another person's change to the rest stands."""
    found = admin.subscriptions.show(id)
    layout, opened = _layout(request, admin, found["kind"], found), _opened(form)
    touched = layout.touched(form, opened)
    if conflicts := layout.conflicts(form, opened):
        theirs = layout.read(layout.filled())
        now = "; ".join(
            f"{layout.labels[name]} is now {theirs[name] or 'empty'!r}" for name in conflicts
        )
        text = f"somebody changed this while you were editing: {now}. Save again to replace that"
        merged, problem = layout.carried_over(form, touched), Problem(conflicts[0], text)
        return _form_page(request, layout, merged, s=found, opened=layout.filled(), problem=problem)

    def update() -> Subscription:
        return admin.subscriptions.update(found["id"], **layout.to_save(form, touched))

    if isinstance(saved := attempt(layout.labels, update), Problem):
        return _form_page(request, layout, form, s=found, opened=opened, problem=saved)
    said = ["Saved." if touched else "Nothing was changed."]
    if "starting_seq" in touched:
        said.append("The kept events that it has not had are being queued.")
    stayed: Mapping[str, Any] = {"headers": "header_names", "oauth2": "oauth2"}
    before: Mapping[str, Any] = found
    if any(
        before[column] and not saved.get(column) and name not in touched
        for name, column in stayed.items()
    ):
        said.append("Its headers and OAuth2 were for the old server, so they were dropped.")
    return Done(f"subscriptions/{found['id']}", " ".join(said), to_copy=to_copy(saved))


def to_copy(result: Subscription, typed: str | None = None) -> dict[str, str]:
    """What a receiver needs to verify with, where the call has made or set it."""
    if "secret" not in result or result["kind"] != "webhook":
        return {}
    if result["public_key"]:
        return {"Public key": result["public_key"]}
    if typed and typed != result["secret"]:  # a body signature is keyed with the text itself
        return {"Signing secret": typed, "As Standard Webhooks libraries take it": result["secret"]}
    return {"Signing secret": result["secret"]}


def _layout(
    request: Request, admin: Admin, kind: str, stored: Subscription | None
) -> SubscriptionForm:
    if site_of(request).is_portal:
        return SubscriptionForm("webhook", stored, admin.event_types.list())
    return SubscriptionForm(kind if stored or kind in KINDS else "webhook", stored, None)


def _opened(form: Mapping[str, Any]) -> dict[str, str]:
    """The form as it was when it was opened, which it carries with it."""
    try:
        return dict(json.loads(form["opened"]))
    except (KeyError, TypeError, ValueError, RecursionError):
        raise InvalidInput("this form is incomplete; open it again") from None


def _form_page(request: Request, layout: SubscriptionForm, form: Any, **values: Any) -> Response:
    return render(request, "subscription_form", layout=layout, form=form, kinds=KINDS, **values)
