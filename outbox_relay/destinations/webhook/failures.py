"""Names what went wrong with a request. aiohttp's own messages quote the URL, so none is used."""

import errno
import json
import os
import ssl
import time
from collections.abc import Iterable, Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

import aiohttp

from outbox_relay.destinations.contract import Result
from outbox_relay.destinations.webhook.addresses import MEND
from outbox_relay.destinations.webhook.connection import Unparsed
from outbox_relay.subscriptions.model import HIDDEN
from outbox_relay.values.text import excerpt

_GONE = 410
_REDIRECT = "; redirects are not followed"
_SHORTEST_SECRET = 6
_VERDICTS: dict[int, Any] = {_GONE: "gone", 413: "too large"}
_VERDICTS |= dict.fromkeys((429, 502, 503, 504), "overloaded")
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_WORTH_RETRYING = (408, 410, 425, 429)


def _time_out(awaited: str) -> Result:
    error = f"no {awaited} within the time-out"
    return Result("retry", error_code="WEBHOOK_TIMEOUT", error=error, timed_out=True)


TIMED_OUT = _time_out("answer")


def from_status(status: int, reason: str, retry_after: str, body: bytes) -> Result:
    return Result(
        _VERDICTS.get(status, "retry"),
        status=status,
        error_code="WEBHOOK_HTTP_ERROR",
        error=excerpt(f"HTTP {status} {reason}", 200) + _REDIRECT * (300 <= status < 400),
        response=excerpt(body[:4000].decode(errors="replace")) or None,
        summary="the endpoint answered 410 Gone" if status == _GONE else f"HTTP {status}",
        retry_after=retry_after_seconds(retry_after),
        refused=status in (429, 503),
    )


def without_secrets(answer: bytes, headers: Mapping[str, str], names: Iterable[str]) -> bytes:
    """Endpoints often quote the credential that they refuse, and their answer is kept."""
    for value in filter(None, map(headers.get, names)):
        for secret in (value, *value.split()[1:]):
            if len(secret) >= _SHORTEST_SECRET:
                for spelling in (secret, json.dumps(secret)[1:-1].replace("/", "\\/")):
                    answer = answer.replace(spelling.encode(), HIDDEN.encode())
    return answer


def is_client_error(result: Result) -> bool:
    """One that says that the request itself is wrong."""
    return 400 <= (result.status or 0) < 500 and result.status not in _WORTH_RETRYING


def retry_after_seconds(header: str) -> float:
    header = header.strip()
    if header.isascii() and header.isdigit():
        return float(header)
    try:
        moment = parsedate_to_datetime(header)
        return max(0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0


def blocked(why: str, is_customers: bool) -> Result:
    """A customer reads its own errors, and cannot change the relay's settings."""
    return _failed("WEBHOOK_ADDRESS_BLOCKED", why if is_customers else f"{why}; {MEND}")


def unresolved(host: str) -> Result:
    return _failed("WEBHOOK_DNS_ERROR", f"cannot resolve {host}")


def from_error(error: Exception, guarded: bool, has_certificate: bool) -> Result:
    """`guarded`: the subscription has TLS settings of its own."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        why = f"the proxy could not connect, and answered {error.status}"
        return _failed("WEBHOOK_CONNECTION_ERROR", why)
    if isinstance(error, aiohttp.ServerFingerprintMismatch):
        return _mtls("cert_pin_mismatch", f"the server's certificate is {error.got.hex()}")
    if isinstance(error, TimeoutError):
        return _time_out("connection")
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return unresolved(error.host)

    if tls_error := _tls_cause(error):
        detail = getattr(tls_error, "verify_message", None) or getattr(tls_error, "reason", None)
        if detail == "WRONG_VERSION_NUMBER":
            detail += ": the server does not seem to speak TLS on this port"
        if guarded:
            return _mtls("handshake_failure", detail or "TLS failed")
        return _failed("WEBHOOK_TLS_ERROR", detail or "TLS failed")
    if has_certificate and _was_hung_up_on(error):
        # In TLS 1.3 a server judges the client's certificate after the client has finished.
        return _mtls("handshake_failure", "the server closed a new connection without answering")
    return _failed("WEBHOOK_CONNECTION_ERROR", _connection_problem(error))


def is_local_shortage(error: Exception) -> bool:
    """This machine has run out of something, which says nothing about the endpoint."""
    return isinstance(error, OSError) and error.errno in _SHORTAGES


def _failed(error_code: str, error: str, tls_reason: str | None = None) -> Result:
    return Result("retry", error_code=error_code, error=excerpt(error), tls_reason=tls_reason)


def _mtls(reason: str, detail: str) -> Result:
    return _failed("WEBHOOK_MTLS_FAILURE", f"{reason}: {detail}", reason)


def _tls_cause(error: BaseException | None) -> ssl.SSLError | None:
    found = None
    while error:
        found = error if isinstance(error, ssl.SSLError) else found
        error = error.__cause__
    return found


def _was_hung_up_on(error: Exception) -> bool:
    if isinstance(error, aiohttp.ClientConnectorError):
        return isinstance(error.os_error, ConnectionResetError)
    return isinstance(error, aiohttp.ClientConnectionError)


def _connection_problem(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    if isinstance(error, Unparsed):
        return "the answer is not HTTP"
    if isinstance(error, ValueError):
        return "the URL or a header cannot be sent"
    return "the connection closed without an answer"
