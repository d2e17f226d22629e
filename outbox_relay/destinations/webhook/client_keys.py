"""A client certificate's private key lives in a file, or in the database under an AWS KMS key."""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes

from outbox_relay.errors import InvalidInput
from outbox_relay.subscriptions.keyring import CannotOpen
from outbox_relay.values.text import excerpt


@dataclass(frozen=True)
class ClientCertificate:
    cert_pem: str
    key_ref: str
    key_ciphertext: str | None
    until: float = float("inf")


def load_private_key(client: ClientCertificate) -> PrivateKeyTypes:
    if client.key_ref.startswith("file://"):
        return _parse(_read(Path(unquote(client.key_ref.removeprefix("file://")))))
    try:
        blob = base64.b64decode(client.key_ciphertext or "")
    except ValueError:
        raise CannotOpen("client_key_ciphertext is not base64") from None
    return _parse(_ask_kms("decrypt", client.key_ref, CiphertextBlob=blob)["Plaintext"])


def encrypt_private_key(pem: bytes, key_ref: str) -> str:
    """The value for `client_key_ciphertext`."""
    if not key_ref.startswith("kms://"):
        raise InvalidInput("a private key is stored only under a kms:// client_key_ref")
    bare = _parse(pem).private_bytes(  # without any comments: KMS takes 4,096 bytes at most
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return base64.b64encode(_ask_kms("encrypt", key_ref, Plaintext=bare)["CiphertextBlob"]).decode()


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(65536)
    except (OSError, ValueError) as error:
        raise CannotOpen(excerpt(f"cannot read the client key: {error}")) from None


def _parse(pem: bytes) -> PrivateKeyTypes:
    try:
        return serialization.load_pem_private_key(pem, password=None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise CannotOpen("the client key is not an unencrypted private key in PEM") from None


def _ask_kms(operation: str, key_ref: str, **arguments: bytes) -> Any:
    try:
        import boto3
        from botocore import config, exceptions
    except ImportError:
        raise CannotOpen("kms:// keys need outbox-relay's `kms` extra") from None

    arn = key_ref.removeprefix("kms://")
    region = arn.split(":")[3] if arn.count(":") >= 5 else None
    # An alias may have moved on to a newer key, and the ciphertext names its own.
    key = {} if operation == "decrypt" and "alias/" in arn else {"KeyId": arn}
    retries = {"mode": "standard", "total_max_attempts": 3}
    try:
        limits = config.Config(connect_timeout=3, read_timeout=3, retries=retries)
        kms = boto3.session.Session().client("kms", region_name=region, config=limits)
        return getattr(kms, operation)(**key, **arguments)
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        raise CannotOpen(excerpt(f"KMS could not {operation} the client key: {error}")) from None
