"""The pages for subscriptions."""

import asyncio
from collections.abc import Mapping
from typing import Any

from aiohttp import web

from outbox_relay.console import shapes
from outbox_relay.console.api import fetch_page
from outbox_relay.console.pages import read_query
from outbox_relay.console.rendering import ADMIN, redirect, render
from outbox_relay.errors import InvalidInput
from outbox_relay.jsonable import to_json

routes = web.RouteTableDef()
_SWITCHES = ("self_service", "ordered", "hold_on_dead_letter", "retry_client_errors")
_WRITE_ONLY = ("secret", "headers")  # never shown, so left as they are when blank
_TEXTS = (
    "url", "name", "description", "event_types", "tenant", "filter", "starting_seq", "envelope",
    "body_signature", "header_prefix", "batch_size", "timeout", "max_attempts", "retry_schedule",
    "rate_limit", "max_in_flight", "client_cert_pem", "client_key_ref", "ca_pem",
    "pinned_cert_sha256",
)  # fmt: skip
_BLANK_FORM = {"ordered": "on", "retry_client_errors": "on", "batch_size": "1"}


@routes.get("/subscriptions")
async def subscriptions(request: web.Request) -> web.Response:
    query = read_query(request, shapes.SubscriptionQuery)
    page = await fetch_page(request.app[ADMIN].subscriptions.list, "cursor", **query)
    return render(request, "subscriptions", page=page)


@routes.get("/subscriptions/new")
async def blank_form(request: web.Request) -> web.Response:
    return render(request, "subscription_form", form=_BLANK_FORM)


@routes.post("/subscriptions/new")
async def create(request: web.Request) -> web.Response:
    form = await request.post()
    fields = {"url": ""} | {name: v for name, v in _from_form(form).items() if v is not None}
    try:
        row = await asyncio.to_thread(request.app[ADMIN].subscriptions.add, **fields)
    except InvalidInput as error:
        return render(request, "subscription_form", status=400, form=form, problem=error)
    return render(request, "subscription", status=201, s=row)


@routes.get("/subscriptions/{id}")
async def show(request: web.Request) -> web.Response:
    return render(request, "subscription", s=await _call(request, "show"))


@routes.get("/subscriptions/{id}/edit")
async def filled_form(request: web.Request) -> web.Response:
    row = await _call(request, "show")
    return render(request, "subscription_form", s=row, form=_to_form(row))


@routes.post("/subscriptions/{id}/edit")
async def edit(request: web.Request) -> web.Response:
    row, form = await _call(request, "show"), await request.post()
    before = _from_form(_to_form(row))
    changes = {name: v for name, v in _from_form(form).items() if v != before.get(name)}
    try:
        row = await _call(request, "update", **changes)
    except InvalidInput as error:
        return render(request, "subscription_form", status=400, s=row, form=form, problem=error)
    return redirect(f"/subscriptions/{row['id']}", done="update")


@routes.post("/subscriptions/{id}/{action:pause|resume|retry}")
async def act(request: web.Request) -> web.Response:
    row = await _call(request, request.match_info["action"])
    return redirect(f"/subscriptions/{row['id']}", done=request.match_info["action"])


@routes.post("/subscriptions/{id}/rotate-secret")
async def rotate_secret(request: web.Request) -> web.Response:
    grace = str((await request.post()).get("grace", "24h"))
    return render(request, "subscription", s=await _call(request, "rotate_secret", grace=grace))


@routes.post("/subscriptions/{id}/test")
async def test(request: web.Request) -> web.Response:
    result = await _call(request, "test")
    return render(request, "subscription", s=await _call(request, "show"), tested=result)


@routes.post("/subscriptions/{id}/remove")
async def remove(request: web.Request) -> web.Response:
    await _call(request, "remove", force="force" in await request.post())
    return redirect("/subscriptions", done="remove")


async def _call(request: web.Request, operation: str, **arguments: Any) -> Any:
    work = getattr(request.app[ADMIN].subscriptions, operation)
    return await asyncio.to_thread(work, request.match_info["id"], **arguments)


def _from_form(form: Mapping[str, Any]) -> dict[str, Any]:
    texts = {
        name: str(form.get(name, "")).replace("\r\n", "\n").strip() or None
        for name in (*_TEXTS, *_WRITE_ONLY)
    }
    return texts | {name: name in form for name in _SWITCHES}


def _to_form(row: Mapping[str, Any]) -> dict[str, str]:
    form = {name: _to_text(row[name]) for name in _TEXTS if row[name] is not None}
    if "filter" in form:
        form["filter"] = to_json(row["filter"], ascii_only=False)
    return form | {name: "on" for name in _SWITCHES if row[name]}


def _to_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_to_text, value))
    if hasattr(value, "total_seconds"):
        return f"{value.total_seconds():.12g}s"
    return f"{value:.12g}" if isinstance(value, float) else str(value)
