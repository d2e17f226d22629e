"""Standard Webhooks secrets and signatures, for the sender and the receiver alike."""

import binascii
import hmac
import os

from outbox_relay.errors import InvalidInput

PREFIX = "whsec_"


def new_secret() -> str:
    return _encode(os.urandom(32))


def secret_key(secret: str) -> bytes:
    """The HMAC key: what a `whsec_` secret encodes, or any other text's own bytes."""
    if not secret:
        raise InvalidInput("secret must not be empty")
    if not secret.startswith(PREFIX):
        return secret.encode()
    try:
        key = binascii.a2b_base64(secret.removeprefix(PREFIX), strict_mode=True)
    except ValueError:
        key = b""
    if not key:
        raise InvalidInput("a secret that starts with whsec_ must go on in padded base64")
    return key


def whsec_form(secret: str) -> str:
    return _encode(secret_key(secret))


def signer(secret: str) -> hmac.HMAC:
    """Keyed once, then copied for each signature."""
    return hmac.new(secret_key(secret), digestmod="sha256")


def sign(keyed: hmac.HMAC, message_id: str, timestamp: str, body: bytes) -> str:
    mac = keyed.copy()
    mac.update(f"{message_id}.{timestamp}.".encode())
    mac.update(body)
    return "v1," + binascii.b2a_base64(mac.digest(), newline=False).decode()


def _encode(key: bytes) -> str:
    return PREFIX + binascii.b2a_base64(key, newline=False).decode()
