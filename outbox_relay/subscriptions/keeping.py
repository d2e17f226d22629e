"""Completes a change with the sealed values that it keeps, which its author cannot see."""

from collections.abc import Mapping
from typing import Any

from yarl import URL

from outbox_relay.errors import InvalidInput
from outbox_relay.subscriptions.model import HIDDEN
from outbox_relay.subscriptions.sealing import replace_credentials, secret_parts

NOTHING_STORED: Mapping[str, Any] = {"url": "", "headers": None, "options": None, "oauth2": None}


def with_kept_values(change: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    whole = dict(change)
    if secret_parts({"url": change.get("url")}) == [HIDDEN]:
        credentials = secret_parts({"url": stored["url"]})
        if not credentials or origin(change["url"]) != origin(stored["url"]):
            raise InvalidInput("url has its credentials hidden; write them out, or leave them out")
        whole["url"] = replace_credentials(change["url"], lambda _: credentials[0])
    if headers := change.get("headers"):
        whole["headers"] = {n: _header(n, value, stored) for n, value in headers.items()}
    if options := change.get("options"):
        # They add to those stored, since losing one could drop a password or turn TLS off.
        merged = (stored["options"] or {}) | options
        whole["options"] = {name: v for name, v in merged.items() if v is not None} or None
    if (client := change.get("oauth2")) and client.get("client_secret", HIDDEN) == HIDDEN:
        before = stored["oauth2"]
        if not before or before["token_url"] != client.get("token_url"):
            raise InvalidInput("oauth2 needs its client_secret")
        whole["oauth2"] = client | {"client_secret": before["client_secret"]}
    return whole


def _header(name: str, value: str, stored: Mapping[str, Any]) -> str:
    if value != HIDDEN:
        return value
    for stored_name, stored_value in (stored["headers"] or {}).items():
        if stored_name.lower() == name.lower():
            return str(stored_value)
    raise InvalidInput(f"headers: give the value of {name!r}, or leave it out")


def origin(url: str) -> object:
    """What decides who receives a request."""
    try:
        parsed = URL(url.strip())
        return parsed.scheme, parsed.raw_host, parsed.port
    except ValueError:  # such as a broker's list of hosts
        return replace_credentials(url, lambda _: "")
