"""Seals text with AES-256-GCM, under keys that never reach Postgres."""

import base64
import hashlib
import os
import re
from collections.abc import Sequence

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from outbox_relay.errors import OutboxError

# Only characters that are safe in the user part of a URL, since credentials are sealed in place.
_SEALED = re.compile(r"sealed\.v1\.([0-9a-f]{8})\.([A-Za-z0-9_-]+)")
_NONCE_BYTES = 12


def is_sealed(value: str) -> bool:
    return bool(_SEALED.fullmatch(value))


class CannotOpen(OutboxError):
    """A secret or key that a subscription needs is out of reach."""


class Keyring:
    """Seals with the first key and opens with any. A value opens only for its own `owner`."""

    def __init__(self, keys: Sequence[bytes]) -> None:
        self._ciphers = {
            hashlib.sha256(b"outbox-relay key" + key).hexdigest()[:8]: AESGCM(key) for key in keys
        }
        self.fingerprints = list(self._ciphers)

    def seal(self, text: str, owner: str) -> str:
        newest, nonce = self.fingerprints[0], os.urandom(_NONCE_BYTES)
        box = nonce + self._ciphers[newest].encrypt(nonce, text.encode(), owner.encode())
        return f"sealed.v1.{newest}.{base64.urlsafe_b64encode(box).decode().rstrip('=')}"

    def open(self, value: str, owner: str) -> str:
        """The text in a sealed value. One that is not yet sealed is returned as it is."""
        if not (sealed := _SEALED.fullmatch(value)):
            return value
        if not (cipher := self._ciphers.get(sealed[1])):
            raise CannotOpen(
                f"a secret is sealed with key {sealed[1]}, not in OUTBOX_ENCRYPTION_KEY"
            )
        try:
            box = base64.urlsafe_b64decode(sealed[2] + "==")
            return cipher.decrypt(box[:_NONCE_BYTES], box[_NONCE_BYTES:], owner.encode()).decode()
        except (InvalidTag, ValueError):
            raise CannotOpen("a sealed secret is damaged, or was copied from another row") from None
