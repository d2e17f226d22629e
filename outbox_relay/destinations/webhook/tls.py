"""Private CAs, client certificates and pins."""

import asyncio
import hashlib
import hmac
import os
import ssl
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import aiohttp
from cryptography.hazmat.primitives import serialization

from outbox_relay.destinations.webhook.client_keys import ClientCertificate, load_private_key
from outbox_relay.subscriptions.keyring import CannotOpen
from outbox_relay.subscriptions.loading import Subscription


@dataclass(frozen=True, slots=True)
class TlsIdentity:
    """How to shake hands. No context means aiohttp's own, which trusts the system's CAs."""

    context: ssl.SSLContext | None = None
    has_certificate: bool = False
    until: float = float("inf")


def has_own_tls(subscription: Subscription) -> bool:
    settings = subscription.settings
    return bool(settings["client_cert_pem"] or settings["ca_pem"] or settings["pinned_cert_sha256"])


def load_identities(subscription: Subscription) -> list[TlsIdentity]:
    """The identity to use, then the one to fall back on. Blocks on files and KMS."""
    settings, ca_pem = subscription.settings, subscription.settings["ca_pem"]
    if not settings["client_cert_pem"]:
        if ca_pem:
            return [TlsIdentity(make_context(ca_pem, None))]
        return [TlsIdentity(_system_context() if settings["pinned_cert_sha256"] else None)]
    present = ClientCertificate(
        settings["client_cert_pem"],
        settings["client_key_ref"] or "",
        settings["client_key_ciphertext"],
    )
    identities: list[TlsIdentity] = []
    for client in [present, *(ClientCertificate(**old) for old in subscription.old_clients)]:
        try:
            context = make_context(ca_pem, client)
        except CannotOpen:
            if not identities:
                raise
        else:
            identities.append(TlsIdentity(context, has_certificate=True, until=client.until))
    return identities


def for_another_server(subscription: Subscription) -> TlsIdentity:
    """Such as its token server, which may have a public CA, and is shown no client certificate."""
    if not (ca_pem := subscription.settings["ca_pem"]):
        return TlsIdentity()
    context = make_context(ca_pem, None)
    context.load_default_certs()
    return TlsIdentity(context)


@cache
def _system_context() -> ssl.SSLContext:
    return make_context(None, None)


def make_context(ca_pem: str | None, client: ClientCertificate | None) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cadata=ca_pem and _ascii(ca_pem).decode())
    except (ssl.SSLError, ValueError):
        raise CannotOpen("ca_pem holds no readable certificate") from None
    # Python 3.13 changes the defaults. An intermediate may stand in for its root, on any version.
    context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
    if client:
        context.post_handshake_auth = True  # some servers ask only once they have seen the path
        _load_certificate(context, client)
    return context


def _load_certificate(context: ssl.SSLContext, client: ClientCertificate) -> None:
    # The ssl module reads keys only from files, so the file's copy has a one-time password.
    password = os.urandom(32).hex().encode()
    locked_key = load_private_key(client).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(password),
    )
    with tempfile.TemporaryDirectory() as directory:  # Windows cannot open an open temporary file
        file = Path(directory, "client.pem")
        file.write_bytes(locked_key + _ascii(client.cert_pem) + b"\n")
        try:
            context.load_cert_chain(file, password=password)
        except ssl.SSLError:
            raise CannotOpen("client_cert_pem is unreadable or does not match its key") from None


def _ascii(pem: str) -> bytes:
    """Drops a byte order mark, and the accents in a bundle's comments."""
    return pem.strip().encode("ascii", "ignore")


class Pins(aiohttp.Fingerprint):
    """Checked after the handshake and before any request byte.

    It belongs on the connector, with a context on the request. Alone, it turns CA checks off.
    """

    def __init__(self, pins: Sequence[str]) -> None:
        self._digests = [bytes.fromhex(pin) for pin in pins]
        super().__init__(self._digests[0])

    def check(self, transport: asyncio.Transport) -> None:
        certificate = transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
        seen = hashlib.sha256(certificate).digest()
        if not sum(hmac.compare_digest(seen, digest) for digest in self._digests):
            host, port, *_ = transport.get_extra_info("peername")
            raise aiohttp.ServerFingerprintMismatch(self.fingerprint, seen, host, port)
