"""Standard Webhooks secrets and signatures, for the sender and the receiver alike."""

import binascii
import hmac
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from outbox_relay.errors import InvalidInput

if TYPE_CHECKING:  # slow to import, and a producer has no use for it
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

SHARED, PRIVATE, PUBLIC = "whsec_", "whsk_", "whpk_"
Signer: TypeAlias = Callable[[str, str, bytes], str]  # of an id, a timestamp and a body
Checker: TypeAlias = Callable[[str, str, bytes, list[str]], bool]  # and the signatures on them


def new_secret(signing: str = "hmac") -> str:
    return (PRIVATE if signing == "ed25519" else SHARED) + _base64(os.urandom(32))


def secret_key(secret: str) -> bytes:
    """The HMAC key: what a `whsec_` secret encodes, or any other text's own bytes."""
    if not secret:
        raise InvalidInput("secret must not be empty")
    if not secret.startswith(SHARED):
        return secret.encode()
    if not (key := _decode(secret, SHARED)):
        raise InvalidInput("a secret that starts with whsec_ must go on in padded base64")
    return key


def standard_form(secret: str, signing: str = "hmac") -> str:
    """As Standard Webhooks libraries take it. Refuses one that does not suit `signing`."""
    if signing == "ed25519":
        _private_key(secret)
        return secret
    if secret.startswith((PRIVATE, PUBLIC)):
        raise InvalidInput("this secret is an Ed25519 key, so signing must be ed25519")
    return SHARED + _base64(secret_key(secret))


def public_key(secret: str, signing: str) -> str | None:
    if signing != "ed25519":
        return None
    return PUBLIC + _base64(_private_key(secret).public_key().public_bytes_raw())


def signer(secret: str, signing: str = "hmac") -> Signer:
    if signing == "ed25519":
        key = _private_key(secret)
        return lambda id, time, body: "v1a," + _base64(key.sign(_content(id, time) + body))
    keyed = hmac.new(secret_key(secret), digestmod="sha256")  # once, then copied for each

    def sign(message_id: str, timestamp: str, body: bytes) -> str:
        mac = keyed.copy()
        mac.update(_content(message_id, timestamp))
        mac.update(body)
        return "v1," + _base64(mac.digest())

    return sign


def checker(key: str) -> Checker:
    """For a `whpk_` public key, or else a shared secret."""
    if key.startswith(PUBLIC):
        return _public_checker(key)
    sign = signer(key)

    def check(message_id: str, timestamp: str, body: bytes, signatures: list[str]) -> bool:
        expected = sign(message_id, timestamp, body)
        return any(hmac.compare_digest(expected, signature) for signature in signatures)

    return check


def _public_checker(text: str) -> Checker:
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    if len(raw := _decode(text.strip(), PUBLIC)) != 32:
        raise InvalidInput("a public key is whpk_ and the base64 of 32 bytes")
    key = Ed25519PublicKey.from_public_bytes(raw)

    def check(message_id: str, timestamp: str, body: bytes, signatures: list[str]) -> bool:
        for signature in signatures:
            try:
                key.verify(_decode(signature, "v1a,"), _content(message_id, timestamp) + body)
                return True
            except InvalidSignature:
                continue
        return False

    return check


def _private_key(secret: str) -> "Ed25519PrivateKey":
    """A seed, or a seed and its public key, as libsodium and Svix write it."""
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    if len(raw := _decode(secret, PRIVATE)) not in (32, 64):
        raise InvalidInput("an Ed25519 secret is whsk_ and the base64 of 32 or 64 bytes")
    key = Ed25519PrivateKey.from_private_bytes(raw[:32])
    if raw[32:] not in (b"", key.public_key().public_bytes_raw()):
        raise InvalidInput("the two halves of this Ed25519 secret are not of one key")
    return key


def _content(message_id: str, timestamp: str) -> bytes:
    return f"{message_id}.{timestamp}.".encode()


def _base64(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()


def _decode(text: str, prefix: str) -> bytes:
    """Nothing, unless it is the prefix and padded base64."""
    try:
        rest = text.removeprefix(prefix) if text.startswith(prefix) else ""
        return binascii.a2b_base64(rest, strict_mode=True)
    except ValueError:
        return b""
