"""Names what went wrong with a request. aiohttp's own messages quote the URL, so none is used."""

import os
import ssl
import time
from datetime import UTC
from email.utils import parsedate_to_datetime

import aiohttp

from outbox_relay import records
from outbox_relay.destinations.webhook.connection import Unparsed
from outbox_relay.records import Answer
from outbox_relay.text import excerpt

TIMED_OUT = Answer(error_code=records.TIMEOUT, error="no answer within the time-out")


def from_status(status: int, reason: str, retry_after: str, body: bytes) -> Answer:
    return Answer(
        status=status,
        error_code=records.HTTP_ERROR,
        error=excerpt(f"HTTP {status} {reason}", 200),
        response=excerpt(body[:4000].decode(errors="replace")) or None,
        retry_after=retry_after_seconds(retry_after),
    )


def retry_after_seconds(header: str) -> float:
    header = header.strip()
    if header.isascii() and header.isdigit():
        return float(header)
    try:
        moment = parsedate_to_datetime(header)
        return max(0, moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0


def from_error(
    error: Exception, dialled: list[str | None], guarded: bool, has_certificate: bool
) -> Answer:
    """`guarded`: the subscription has TLS settings of its own."""
    if dialled and all(dialled):
        return Answer(error_code=records.ADDRESS_BLOCKED, error=dialled[0])
    if isinstance(error, aiohttp.ServerFingerprintMismatch):
        return _mtls("cert_pin_mismatch", f"the server's certificate is {error.got.hex()}")
    if isinstance(error, TimeoutError):
        return Answer(error_code=records.TIMEOUT, error="no connection within the time-out")
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return Answer(error_code=records.DNS_ERROR, error=excerpt(f"cannot resolve {error.host}"))

    if tls_error := _tls_cause(error):
        detail = getattr(tls_error, "verify_message", None) or getattr(tls_error, "reason", None)
        if guarded:
            return _mtls("handshake_failure", detail or "TLS failed")
        return Answer(error_code=records.TLS_ERROR, error=excerpt(detail or "TLS failed"))
    if has_certificate and _was_hung_up_on(error):
        # In TLS 1.3 a server judges the client's certificate after the client has finished.
        return _mtls("handshake_failure", "the server closed a new connection without answering")
    return Answer(error_code=records.CONNECTION_ERROR, error=_connection_problem(error))


def _mtls(reason: str, detail: str) -> Answer:
    return Answer(
        error_code=records.MTLS_FAILURE, error=excerpt(f"{reason}: {detail}"), tls_reason=reason
    )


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
