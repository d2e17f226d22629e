"""The pages for dead letters."""

from collections.abc import Mapping
from typing import Any, Literal
from urllib.parse import urlencode

from fastapi import Request, Response

from outbox_relay.admin import Admin
from outbox_relay.admin.arguments import as_uuid, time_range
from outbox_relay.admin.records import DeadLetter
from outbox_relay.db.rows import UNREADABLE_PAYLOAD
from outbox_relay.values.text import counted
from outbox_relay.web.confirming import ASKS, Plan, ask_then_act
from outbox_relay.web.pages.searching import PAGE_SIZE, TIMES, list_page, read_filters, read_number
from outbox_relay.web.paging import fetch_page
from outbox_relay.web.rendering import redirect, utc
from outbox_relay.web.site import TheAdmin
from outbox_relay.web.submissions import Done, page_router
from outbox_relay.web.wording import Problem, attempt

_FILTERS = {"subscription": "Subscription", "error_code": "Error code", **TIMES}
# Each checkbox has a name of its own. With one name, a browser would restore the ticks by place.
_TICK = "letter-"
_SAMPLE = 10
Action = Literal["replay", "discard"]
router = page_router("/dead-letters")


@router.get("")
def dead_letters(request: Request, admin: TheAdmin, cursor: str = "") -> Response:
    def fetch(limit: int, **filters: Any) -> Any:
        page = fetch_page(request, admin.dead_letters.list, "id", limit, cursor, **filters)
        return page | {"total": admin.dead_letters.count(**filters)}

    return list_page(request, "dead_letters", _FILTERS, fetch, tick=_TICK)


@router.api_route("/{action}", methods=ASKS)
def act_on_dead_letters(request: Request, admin: TheAdmin, action: Action) -> Response:
    """On the ticked ones; or, with `all`, on those that fit the filters as they were typed."""
    given = request.query_params
    back = given.get("back") or urlencode({n: given[n] for n in _FILTERS if given.get(n)})
    event_id = as_uuid(given.get("event"))
    path = f"events/{event_id}" if event_id else f"dead-letters?{back}"
    plan = attempt(_FILTERS, lambda: _plan(request, admin, action, path, back))
    return redirect(request, path) if isinstance(plan, Problem) else ask_then_act(request, plan)


def _plan(request: Request, admin: Admin, action: Action, path: str, back: str) -> Plan:
    ids, filters = None, {}
    if "all" in request.query_params:
        filters = read_filters(request, _FILTERS)
        times = time_range(filters.get("since"), filters.get("until"))
        filters |= {name: moment for name, moment in times.items() if moment}
    else:
        ids = [name.removeprefix(_TICK) for name in request.query_params if name.startswith(_TICK)]
    through = read_number(request, "through")
    letters = admin.dead_letters.list(
        ids, limit=PAGE_SIZE if ids else _SAMPLE, through=through, **filters
    )
    choice: Any = filters | {"through": through or (letters[0]["id"] if letters else 0)}
    count = admin.dead_letters.count(ids, **choice)
    chosen = counted(count, "dead letter")

    def act() -> Done:
        work = admin.dead_letters.replay if action == "replay" else admin.dead_letters.discard
        done = counted(work(ids, all=True, **choice), "dead letter")
        if action == "discard" or not (left := admin.dead_letters.count(ids, **choice)):
            return Done(path, f"{action.capitalize()}ed {done}.")
        why = (
            f"One with the code {UNREADABLE_PAYLOAD} goes only if it is ticked, or chosen by "
            "that code. One that its subscription's tenant may not see cannot go."
        )
        return Done(path, f"Replayed {done}, and left {left:,}. {why}", "warn")

    effect = "get fresh attempts" if action == "replay" else "will never be delivered"
    details = [
        _scope(admin, filters) if ids is None else "These are the ones chosen.",
        f"They {effect}.",
    ]
    items = [
        *map(_describe, letters),
        *[f"and {count - len(letters):,} more"] * (count > len(letters)),
    ]
    if not count:
        return Plan(
            f"No open dead letter is chosen, so there is nothing to {action}", [], None, path, act
        )
    terms = {name: str(value) for name, value in choice.items()} | {"back": back or "&"}
    verb = action.capitalize()
    return Plan(f"{verb} {chosen}?", details, f"{verb} {chosen}", path, act, count, terms, items)


def _scope(admin: Admin, filters: Mapping[str, Any]) -> str:
    shown = {name: utc(value) if name in TIMES else value for name, value in filters.items()}
    if "subscription" in shown:
        found = admin.subscriptions.show(shown["subscription"])
        shown["subscription"] = found["name"] or found["id"]
    terms = [f"{name.replace('_', ' ')} {value}" for name, value in shown.items()]
    return (
        f"The filter is: {', '.join(terms)}."
        if terms
        else "There is no filter, so this is every one."
    )


def _describe(letter: DeadLetter) -> str:
    key = f" ({letter['key']})" if letter["key"] else ""
    to = letter["subscription_name"] or letter["subscription_id"]
    return f"{letter['id']}: {letter['type']}{key} to {to}, {letter['error']}"
