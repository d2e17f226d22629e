"""`verify`: checks a request's Standard Webhooks signature."""

import re
import time
from collections.abc import Iterable
from typing import Protocol

from outbox_relay.errors import InvalidInput, InvalidSignature
from outbox_relay.subscriptions.signing import checker


class Headers(Protocol):
    def items(self) -> Iterable[tuple[str, str]]: ...


def verify(
    body: bytes | str,
    headers: Headers,
    secret_or_secrets: str | Iterable[str],
    *,
    tolerance: float = 300,
) -> None:
    """Raises `InvalidSignature` unless one of the secrets signed this very body recently.

    For Ed25519, give the `whpk_` public key.
    """
    if not isinstance(body, bytes | bytearray | str):
        raise TypeError("body must be the request's raw bytes, not its parsed JSON")
    secrets = [secret_or_secrets] if isinstance(secret_or_secrets, str) else secret_or_secrets
    if not (checks := [checker(secret) for secret in secrets]):
        raise InvalidInput("verify needs at least one secret")

    found = {name.lower(): value for name, value in headers.items()}
    message_id, timestamp, signatures = (
        _header(found, f"webhook-{name}") for name in ("id", "timestamp", "signature")
    )
    if not re.fullmatch("[0-9]{1,15}", timestamp):
        raise InvalidSignature("webhook-timestamp is not a number of seconds")
    if abs(time.time() - int(timestamp)) > tolerance:
        raise InvalidSignature(f"webhook-timestamp is over {tolerance:g} seconds from now")

    signed = body.encode(errors="replace") if isinstance(body, str) else bytes(body)
    if not any(check(message_id, timestamp, signed, signatures.split()) for check in checks):
        raise InvalidSignature("no signature matches the body and the secret")


def _header(headers: dict[str, str], name: str) -> str:
    value = headers.get(name)
    if not value or not value.isascii():
        raise InvalidSignature(f"the {name} header is missing or malformed")
    return value
