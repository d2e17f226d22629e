"""Pages of a list. The portal seals its cursors, for the reason that numbering.py gives."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from fastapi import Request

from outbox_relay.errors import InvalidInput
from outbox_relay.subscriptions.keyring import CannotOpen, is_sealed
from outbox_relay.web.site import site_of

_PURPOSE, _WIDTH = "cursor", 32  # padded, since its length would tell too


def fetch_page(
    request: Request,
    search: Callable[..., Sequence[Any]],
    cursor_column: str,
    limit: int,
    cursor: str | None = None,
    **given: Any,
) -> dict[str, Any]:
    rows = search(**given, cursor=_read(request, cursor), limit=limit + 1)
    last = rows[limit - 1][cursor_column] if len(rows) > limit else None
    return {"items": rows[:limit], "next_cursor": _show(request, last)}


def fetch_subscriptions(
    request: Request,
    subscriptions: Any,
    limit: int,
    cursor: str | None = None,
    before: str | None = None,
    **given: Any,
) -> dict[str, Any]:
    """A page that has the total, and the way back."""
    place = {"cursor": _read(request, cursor), "before": _read(request, before)}
    rows = subscriptions.list(**given, **place, limit=limit + 1)
    has_more = len(rows) > limit
    items = rows[-limit:] if before else rows[:limit]
    has_earlier, has_later = (has_more, True) if before else (bool(cursor), has_more)
    return {
        "items": items,
        "next_cursor": _show(request, items[-1]["cursor"] if items and has_later else None),
        "previous_cursor": _show(request, items[0]["cursor"] if items and has_earlier else None),
        "total": subscriptions.count(**given),
    }


def _show(request: Request, position: object) -> object:
    site = site_of(request)
    if position is None or not site.is_portal:
        return position
    return site.keyring.seal(str(position).ljust(_WIDTH), _PURPOSE)


def _read(request: Request, cursor: str | None) -> int | str | None:
    """A number; or, in the delivery log, two with a dot between them."""
    if not cursor:
        return None
    site = site_of(request)
    with suppress(CannotOpen):
        if site.is_portal:
            cursor = site.keyring.open(cursor, _PURPOSE) if is_sealed(cursor) else ""
        if parts := re.fullmatch(r"-?[0-9]{1,18}(\.-?[0-9]{1,9})?", cursor.strip()):
            return parts[0] if parts[1] else int(parts[0])
    raise InvalidInput("cursor must be one that a page has given")
