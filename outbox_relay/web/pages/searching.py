"""The filters above a list."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from fastapi import Request, Response

from outbox_relay.errors import InvalidInput
from outbox_relay.web.rendering import render
from outbox_relay.web.wording import Problem, attempt

PAGE_SIZE = 50
TIMES = {"since": "Since (UTC)", "until": "Until (UTC)"}


def read_filters(request: Request, labels: Mapping[str, str]) -> dict[str, Any]:
    """A form sends its empty fields too."""
    typed = {name: request.query_params.get(name, "").strip() for name in labels}
    return {n: _in_utc(n, text) if n in TIMES else text for n, text in typed.items() if text}


def read_number(request: Request, name: str) -> int | None:
    if not (text := request.query_params.get(name)):
        return None
    if not re.fullmatch("[0-9]{1,18}", text):
        raise InvalidInput("this address is not of a page")
    return int(text)


def list_page(
    request: Request, name: str, labels: Mapping[str, str], fetch: Callable[..., Any], **more: Any
) -> Response:
    filters = read_filters(request, labels)
    found = attempt(labels, lambda: fetch(**filters, limit=PAGE_SIZE))
    outcome: Any = {"problem" if isinstance(found, Problem) else "page": found}
    return render(request, name, labels=labels, is_filtered=bool(filters), **outcome, **more)


def _in_utc(name: str, text: str) -> str:
    """The labels state the zone. A day alone is all of that day."""
    with suppress(ValueError, OverflowError):
        if not (moment := datetime.fromisoformat(text)).tzinfo:
            is_last_day = name == "until" and len(text) <= len("2027-01-31")
            return f"{(moment + timedelta(days=is_last_day)).isoformat()}Z"
    return text
