"""The buttons on a subscription's page."""

from typing import Literal
from urllib.parse import quote

from fastapi import Request, Response

from outbox_relay.admin.arguments import time_range
from outbox_relay.admin.records import Subscription
from outbox_relay.values.text import counted
from outbox_relay.values.times import format_duration, parse_duration
from outbox_relay.web.confirming import ASKS, Plan, ask_then_act
from outbox_relay.web.pages.searching import TIMES, read_filters
from outbox_relay.web.pages.subscriptions import to_copy
from outbox_relay.web.rendering import redirect, utc
from outbox_relay.web.site import TheAdmin, site_of
from outbox_relay.web.submissions import Done, page_router
from outbox_relay.web.wording import Problem, attempt

router, operators_router = page_router("/subscriptions/{id}"), page_router()


@router.post("/pause")
def pause(admin: TheAdmin, id: str) -> Response:
    return Done(_page(admin.subscriptions.pause(id)), "Paused. Events queue until you resume it.")


@router.post("/resume")
def resume(admin: TheAdmin, id: str) -> Response:
    return Done(_page(admin.subscriptions.resume(id)), "Resumed.")


@router.post("/retry")
def retry(admin: TheAdmin, id: str) -> Response:
    found = admin.subscriptions.retry(id)
    return _once_due(found, "Waiting retries are due now.")


@router.post("/test")
async def test(request: Request, admin: TheAdmin, id: str) -> Response:
    path, result = f"subscriptions/{quote(id)}", await site_of(request).test(admin, id)
    if not result["delivered"]:
        return Done(
            path,
            "The test event failed.",
            "bad",
            "\n".join(filter(None, [result["error"], result["response"]])),
        )
    answer = f": HTTP {result['status']}" if result["status"] else ""
    return Done(
        path, f"The test event was delivered{answer} in {format_duration(result['seconds'])}."
    )


@router.api_route("/rotate-secret", methods=ASKS)
def rotate_secret(request: Request, admin: TheAdmin, id: str, grace: str = "24h") -> Response:
    found, seconds = admin.subscriptions.show(id), parse_duration(grace).total_seconds()
    detail = "The old one stops at once, so the receiver refuses requests until it has the new one."
    if seconds:
        detail = f"For {format_duration(seconds)}, requests are signed with the old one too."

    def act() -> Done:
        rotated = admin.subscriptions.rotate_secret(found["id"], grace=grace)
        return Done(_page(found), "Rotated.", to_copy=to_copy(rotated))

    question = f"Replace the signing secret of {_name(found)}?"
    return ask_then_act(request, Plan(question, [detail], "Rotate the secret", _page(found), act))


@router.api_route("/recover", methods=ASKS)
def recover(request: Request, admin: TheAdmin, id: str) -> Response:
    found, typed = admin.subscriptions.show(id), read_filters(request, TIMES).get("since", "24h")
    times = attempt(TIMES, lambda: time_range(typed, None))
    if isinstance(times, Problem):
        return redirect(request, _page(found), since=typed)
    since = times["since"]
    count = admin.subscriptions.recover(found["id"], since=since, dry_run=True)
    details = [
        f"This sends again {counted(count, 'delivery')} that failed or expired since {utc(since)}.",
    ]
    if found["pending"]:
        details.append(
            f"It also makes due now {counted(found['pending'], 'delivery')} that it has waiting."
        )
    if found["auto_disabled_at"]:
        details.append("It has been disabled, and this enables it.")

    def act() -> Done:
        resent = counted(admin.subscriptions.recover(found["id"], since=since), "delivery")
        said = f"Queued {resent} again, and made due what was waiting."
        return _once_due(admin.subscriptions.show(found["id"]), said)

    plan = Plan(
        f"Recover {_name(found)}?", details, "Recover", _page(found), act, terms={"since": since}
    )
    return ask_then_act(request, plan)


@router.api_route("/remove", methods=ASKS)
def remove(request: Request, admin: TheAdmin, id: str) -> Response:
    found = admin.subscriptions.show(id)
    waiting, letters = found["pending"] + found["unrouted"], found["dead_letters"]
    queue = counted(waiting, "pending delivery")
    detail = f"This discards {queue} and {counted(letters, 'dead letter')}."
    details = [detail, "Its past deliveries leave the log too."]

    def act() -> Done:
        admin.subscriptions.remove(found["id"], force=True)
        return Done("subscriptions", f"Removed {_name(found)}.")

    # A queue may grow for as long as the question is open.
    plan = Plan(
        f"Remove {_name(found)}?", details, "Remove", _page(found), act, bool(waiting or letters)
    )
    return ask_then_act(request, plan)


@operators_router.api_route("/subscriptions/{id}/skip-backlog", methods=ASKS)
def skip_backlog(request: Request, admin: TheAdmin, id: str) -> Response:
    found = admin.subscriptions.show(id)
    waiting = counted(found["pending"] + found["unrouted"], "pending delivery")
    detail = f"This discards its {waiting}, and any that queue meanwhile. Scheduled events stay."

    def act() -> Done:
        admin.subscriptions.resume(found["id"], skip_backlog=True)
        return Done(_page(found), "Skipped the backlog, and resumed.")

    question = f"Resume {_name(found)} without its backlog?"
    return ask_then_act(request, Plan(question, [detail], "Skip and resume", _page(found), act))


@operators_router.api_route("/everything/{action}", methods=ASKS)
def change_all(request: Request, admin: TheAdmin, action: Literal["pause", "resume"]) -> Response:
    theirs, verb = admin.subscriptions, action.capitalize()
    change, detail = {
        "pause": (
            theirs.pause_all,
            f"There are {theirs.count():,}, with handlers. Events queue meanwhile.",
        ),
        "resume": (
            theirs.resume_all,
            "Those that were paused singly, or disabled, stay as they are.",
        ),
    }[action]

    def act() -> Done:
        return Done("subscriptions", f"{verb}d {counted(change(), 'subscription')}.")

    return ask_then_act(
        request, Plan(f"{verb} all subscriptions?", [detail], f"{verb} all", "subscriptions", act)
    )


def _once_due(subscription: Subscription, said: str) -> Done:
    path = _page(subscription)
    if not subscription["active"]:
        return Done(path, f"{said} But nothing is sent while it is paused.", "warn")
    if until := subscription["held_until"]:
        return Done(
            path, f"{said} But its Retry-After holds everything until {utc(until)}.", "warn"
        )
    return Done(path, said)


def _page(subscription: Subscription) -> str:
    return f"subscriptions/{subscription['id']}"


def _name(subscription: Subscription) -> str:
    return f"“{subscription['name'] or subscription['url']}”"
