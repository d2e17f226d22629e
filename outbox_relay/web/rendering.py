"""Turns values into pages."""

import json
import re
import secrets
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
import msgspec
from fastapi import Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from outbox_relay.values.jsonable import to_json
from outbox_relay.values.text import counted
from outbox_relay.values.times import format_duration
from outbox_relay.web.site import own_path, site_of, way_to_root
from outbox_relay.web.wording import Problem, for_customers, sentence

_PAYLOAD_SHOWN = 100_000
_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\.")


def render(request: Request, name: str, /, *, status: int = 200, **values: Any) -> Response:
    """A `problem` among the values is shown beside its field."""
    site, state = site_of(request), request.state
    query = {name: value for name, value in request.query_params.items() if name != "done"}
    html = _TEMPLATES.get_template(f"{name}.html").render(
        root=way_to_root(request),
        path=quote(own_path(request)),
        query=query,
        with_query=partial(_with_query, query),
        is_signed_in=hasattr(state, "caller"),
        csrf=getattr(state, "csrf", ""),
        once=secrets.token_hex(16),
        notice=getattr(state, "notice", None),
        is_portal=site.is_portal,
        say=for_customers if site.is_portal else str,
        made_at=datetime.now(UTC),
        trace_url=None if site.is_portal else site.settings.trace_url,
        **values,
    )
    is_refused = isinstance(values.get("problem"), Problem)
    return HTMLResponse(html.encode(errors="replace"), 400 if is_refused else status)


def redirect(request: Request, path: str, /, *, status: int = 303, **query: Any) -> Response:
    """`path` is from the application's root, with no slash before it."""
    added = urlencode({name: value for name, value in query.items() if value is not None})
    joint = "&" if "?" in path else "?"
    return RedirectResponse(way_to_root(request) + path + (joint + added if added else ""), status)


def _with_query(query: dict[str, str], /, **changes: Any) -> str:
    return "?" + urlencode({n: v for n, v in (query | changes).items() if v not in (None, "")})


def _duration(value: float | timedelta | None) -> str:
    if value is None:
        return "–"
    return format_duration(value.total_seconds() if isinstance(value, timedelta) else value)


def _relative(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    if abs(seconds) < 1:
        return "just now"
    span = format_duration(round(abs(seconds)))
    span = span.split()[0] if abs(seconds) < 3600 else span
    return f"{span} ago" if seconds > 0 else f"in {span}"


def utc(moment: datetime, form: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return moment.astimezone(UTC).strftime(form)


def pretty(document: str) -> str:
    """Changes only the spacing, and the escapes of letters that can be read as they are."""
    try:
        return _ESCAPES.sub(_readable, msgspec.json.format(document))
    except (msgspec.DecodeError, RecursionError):
        return document


def _readable(escape: re.Match[str]) -> str:
    text: str = json.loads(f'"{escape[0]}"')
    return text if text.isprintable() and min(text) > "\x7f" else escape[0]


def _payload(document: str) -> str:
    if len(document) > _PAYLOAD_SHOWN:
        return f"{document[:_PAYLOAD_SHOWN]}\n… the API returns all of it"
    return pretty(document)


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= {
    "duration": _duration,
    "relative": _relative,
    "utc": utc,
    "number": "{:,}".format,
    "counted": counted,
    "sentence": sentence,
    "payload": _payload,
    "json": partial(to_json, ascii_only=False),
}
