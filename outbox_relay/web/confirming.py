"""Asks before an action that cannot be undone, and then does no more than it said."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastapi import Request, Response

from outbox_relay.web.rendering import render
from outbox_relay.web.submissions import Done

ASKS = ["GET", "POST"]  # the methods of a route that asks first


@dataclass(frozen=True)
class Plan:
    """A route makes one from its query, both to ask and to act."""

    question: str
    details: Sequence[str]
    button: str | None  # None if there is nothing to do
    back: str
    act: Callable[[], Done]
    size: int = 0  # if this has grown by the time of the answer, it asks again
    terms: Mapping[str, Any] = field(default_factory=dict)  # that fix the choice, for the query
    items: Sequence[str] = ()

    @property
    def loses_something(self) -> bool:
        return (self.button or "").startswith(("Discard", "Remove", "Skip", "Unpublish"))


def ask_then_act(request: Request, plan: Plan) -> Response:
    is_answer, shown = request.method == "POST", request.query_params.get("shown", "")
    if is_answer and plan.button and shown.isdecimal() and plan.size <= float(shown):
        return plan.act()
    return render(
        request, "confirm", status=409 if is_answer else 200, plan=plan, changed=is_answer
    )
