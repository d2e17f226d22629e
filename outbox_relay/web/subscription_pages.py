"""The pages for subscriptions."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response

from outbox_relay.errors import InvalidInput
from outbox_relay.web.rendering import redirect, render
from outbox_relay.web.requests import FormFields, FromSearchForm, SubscriptionQuery, TheAdmin
from outbox_relay.web.subscription_form import blank_form, from_form, sections, to_form

router = APIRouter(prefix="/subscriptions")


class _Search(FromSearchForm, SubscriptionQuery):
    pass


@router.get("")
def subscriptions(
    request: Request, admin: TheAdmin, query: Annotated[_Search, Query()]
) -> Response:
    return render(request, "subscriptions", page=query.fetch(admin.subscriptions.list, "cursor"))


@router.get("/new")
def new(request: Request) -> Response:
    return _form_page(request, form=blank_form())


@router.post("/new")
def create(request: Request, admin: TheAdmin, form: FormFields) -> Response:
    given: Any = {name: value for name, value in from_form(form).items() if value is not None}
    try:
        added = admin.subscriptions.add(**{"url": ""} | given)
    except InvalidInput as error:
        return _form_page(request, status=400, form=form, problem=error)
    return render(request, "subscription", status=201, s=added)


@router.get("/{id}")
def show(request: Request, admin: TheAdmin, id: str) -> Response:
    return render(request, "subscription", s=admin.subscriptions.show(id))


@router.get("/{id}/edit")
def edit(request: Request, admin: TheAdmin, id: str) -> Response:
    found = admin.subscriptions.show(id)
    return _form_page(request, s=found, form=to_form(found))


@router.post("/{id}/edit")
def save(request: Request, admin: TheAdmin, id: str, form: FormFields) -> Response:
    found = admin.subscriptions.show(id)
    before = from_form(to_form(found))
    changes = {name: value for name, value in from_form(form).items() if value != before[name]}
    try:
        admin.subscriptions.update(found["id"], **changes)
    except InvalidInput as error:
        return _form_page(request, status=400, s=found, form=form, problem=error)
    return redirect(f"/subscriptions/{found['id']}", done="update")


@router.post("/{id}/rotate-secret")
def rotate_secret(request: Request, admin: TheAdmin, id: str, form: FormFields) -> Response:
    rotated = admin.subscriptions.rotate_secret(id, grace=str(form.get("grace", "24h")))
    return render(request, "subscription", s=rotated)


@router.post("/{id}/test")
def test(request: Request, admin: TheAdmin, id: str) -> Response:
    result = admin.subscriptions.test(id)
    return render(request, "subscription", s=admin.subscriptions.show(id), tested=result)


@router.post("/{id}/remove")
def remove(admin: TheAdmin, id: str, form: FormFields) -> Response:
    admin.subscriptions.remove(id, force="force" in form)
    return redirect("/subscriptions", done="remove")


@router.post("/{id}/{action}")
def act(admin: TheAdmin, id: str, action: Literal["pause", "resume", "retry"]) -> Response:
    theirs = admin.subscriptions
    changed = {"pause": theirs.pause, "resume": theirs.resume, "retry": theirs.retry}[action](id)
    return redirect(f"/subscriptions/{changed['id']}", done=action)


def _form_page(request: Request, **values: Any) -> Response:
    return render(request, "subscription_form", sections=sections("s" not in values), **values)
