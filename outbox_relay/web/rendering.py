"""Templates, which escape every value, and what they need to show one."""

from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import jinja2
import msgspec
from fastapi import Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from yarl import URL

from outbox_relay.values.jsonable import to_json
from outbox_relay.values.times import format_duration

_PAYLOAD_SHOWN = 100_000


def render(request: Request, name: str, /, *, status: int = 200, **values: Any) -> Response:
    html = _TEMPLATES.get_template(f"{name}.html").render(
        request=request,
        address=URL.build(path=request.scope["path"], query=request.query_params.multi_items()),
        csrf=getattr(request.state, "csrf", None),
        trace_url=request.app.state.admin.settings.trace_url,
        **values,
    )
    return HTMLResponse(html.encode(errors="replace"), status)


def redirect(path: str, **query: Any) -> Response:
    return RedirectResponse(str(URL(path).update_query(query)), 303)


def _duration(value: float | timedelta | None) -> str:
    if value is None:
        return "–"
    return format_duration(value.total_seconds() if isinstance(value, timedelta) else value)


def _relative(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    if abs(seconds) < 1:
        return "just now"
    span = format_duration(round(abs(seconds))).split()[0]
    return f"{span} ago" if seconds > 0 else f"in {span}"


def _pretty(payload: str) -> str:
    if len(payload) > _PAYLOAD_SHOWN:
        return f"{payload[:_PAYLOAD_SHOWN]}\n… the API returns all of it"
    try:
        return msgspec.json.format(payload)  # changes only the spacing
    except (msgspec.DecodeError, RecursionError):
        return payload


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.filters |= {
    "duration": _duration,
    "relative": _relative,
    "utc": lambda moment, form="%Y-%m-%d %H:%M:%S UTC": moment.astimezone(UTC).strftime(form),
    "number": "{:,}".format,
    "pretty": _pretty,
    "json": partial(to_json, ascii_only=False),
}
