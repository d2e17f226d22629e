"""Settings, from keyword arguments or `OUTBOX_…` environment variables."""

import os
import re
from datetime import timedelta
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlsplit

import psycopg
from psycopg.conninfo import conninfo_to_dict
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from outbox_relay.errors import InvalidInput
from outbox_relay.values.text import decode_file
from outbox_relay.values.times import parse_duration, split_durations


class Address(NamedTuple):
    host: str
    port: int


def parse_address(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(?:\[(.+)\]|([^:/\s]*)):(\d{1,5})", value.strip())
    if not match or int(match[3]) > 65535:
        raise InvalidInput("write the address as host:port")
    return Address(match[1] or match[2] or "0.0.0.0", int(match[3]))


def parse_database_url(url: str) -> str:
    url = re.sub(r"^postgres(ql)?(\+\w+)?://", "postgresql://", url.strip(), flags=re.IGNORECASE)
    try:
        conninfo_to_dict(url)
    except psycopg.ProgrammingError:
        # libpq's own message would quote the password.
        raise InvalidInput("write it as postgresql://user:password@host:port/database") from None
    return url


def split_commas(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value


def _check_keys(keys: str) -> str:
    if not split_commas(keys) or not all(
        re.fullmatch("[0-9a-fA-F]{64}", key) for key in split_commas(keys)
    ):
        raise InvalidInput("a key is 64 hex digits; `outbox-relay keygen` makes one")
    return keys


def _check_proxy(url: str) -> str:
    url = url if "://" in url else f"http://{url}"
    try:
        parts = urlsplit(url)
        if parts.scheme == "http" and parts.hostname and parts.port != 0 and len(parts.path) < 2:
            return url
    except ValueError:
        pass
    raise InvalidInput("write it as http://HOST:PORT or http://USER:PASSWORD@HOST:PORT")


def _read_files(given: dict[str, Any]) -> dict[str, Any]:
    """The settings that are given as OUTBOX_…_FILE, and not as keywords."""
    found = {}
    for name in ("database_url", "listen_url", "encryption_key", "admin_token", "proxy_url"):
        variable = f"OUTBOX_{name.upper()}"
        if name in given or not (path := os.environ.get(f"{variable}_FILE", "").strip()):
            continue
        if os.environ.get(variable):
            raise InvalidInput(f"{variable} and {variable}_FILE are both set; unset one")
        try:
            text = decode_file(Path(path).expanduser().read_bytes(), path).strip()
        except OSError as error:
            raise InvalidInput(f"{variable}_FILE: cannot read {path}: {error.strerror}") from None
        if not text:
            raise InvalidInput(f"{variable}_FILE: {path} is empty")
        found[name] = ",".join(text.split()) if name == "encryption_key" else text
    return found


def _at_least(least: str) -> AfterValidator:
    def check(duration: timedelta) -> timedelta:
        if duration < parse_duration(least):
            raise InvalidInput(f"must be at least {least}")
        return duration

    return AfterValidator(check)


Duration = Annotated[timedelta, BeforeValidator(parse_duration)]
Wait = Annotated[Duration, _at_least("1ms")]
Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
DatabaseUrl = Annotated[str, AfterValidator(parse_database_url)]
Network = Annotated[IPv4Network | IPv6Network, BeforeValidator(lambda v: ip_network(v, False))]
Networks = Annotated[tuple[Network, ...], NoDecode, BeforeValidator(split_commas)]
_SCHEDULE = tuple(map(parse_duration, split_commas("2s,4s,8s,16s,1m,5m,30m,1h,3h,6h,12h,24h")))


class Settings(BaseSettings):
    """See docs/reference/settings.md. A bad value raises `InvalidInput`, which names it."""

    model_config = SettingsConfigDict(
        env_prefix="OUTBOX_", env_ignore_empty=True, frozen=True, str_strip_whitespace=True
    )

    database_url: DatabaseUrl = Field(repr=False)
    listen_url: DatabaseUrl | None = Field(default=None, repr=False)
    encryption_key: Annotated[str, AfterValidator(_check_keys)] | None = Field(None, repr=False)
    allow_networks: Networks = ()
    operator_networks: Networks = ()
    proxy_url: Annotated[str, AfterValidator(_check_proxy)] | None = Field(None, repr=False)
    proxy_guards: bool = False
    source: Annotated[str, Field(pattern=r"^[!-~]{1,255}$")] = "outbox-relay"
    tick: Wait = timedelta(seconds=3)
    claim_size: Annotated[int, Field(ge=1, le=10_000)] = 500
    lease: Annotated[Duration, _at_least("500ms")] = timedelta(seconds=10)
    retry_schedule: Annotated[
        tuple[Duration, ...], NoDecode, BeforeValidator(split_durations), Field(min_length=1)
    ] = _SCHEDULE
    max_attempts: Count = 14
    connect_timeout: Wait = timedelta(seconds=5)
    total_timeout: Wait = timedelta(seconds=10)
    max_concurrent_per_host: Count = 2048
    max_concurrent_deliveries: Count = 4096
    handler_connections: Count = 10
    failure_threshold: Count = 10
    disable_after: Duration = timedelta(days=3)
    payload_size_cap: Count = 262_144
    retention: Duration = timedelta(days=7)
    self_service_expire_after: Annotated[Duration, _at_least("1s")] | None = None
    endpoints_per_tenant: Count = 50
    metrics_address: Annotated[Address | None, NoDecode, BeforeValidator(parse_address)] = None
    admin_token: str | None = Field(default=None, repr=False, min_length=1)
    trace_url: Annotated[str, Field(pattern=r"^https?://.*\{trace_id\}")] | None = None

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**values | _read_files(values))
        except ValidationError as error:
            first = error.errors()[0]
            name = f"OUTBOX_{str(first['loc'][0]).upper()}"
            if first["type"] == "missing":
                raise InvalidInput(f"{name} is not set") from None
            raise InvalidInput(f"{name}: {first['msg'].removeprefix('Value error, ')}") from None

    def networks_for(self, is_customers: bool) -> tuple[Network, ...]:
        """The private ones that a webhook may reach."""
        return self.allow_networks + (() if is_customers else self.operator_networks)

    def encryption_keys(self) -> list[bytes]:
        """The first one seals. Only what reads or writes secrets needs them."""
        if self.encryption_key is None:
            raise InvalidInput("OUTBOX_ENCRYPTION_KEY is not set; `outbox-relay keygen` makes one")
        return [bytes.fromhex(key) for key in split_commas(self.encryption_key)]


def resolve_settings(settings: Settings | None, overrides: dict[str, Any]) -> Settings:
    if settings is None:
        return Settings(**overrides)
    return Settings(**dict(settings) | overrides) if overrides else settings
