"""What `doctor` checks of webhooks."""

import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

from cryptography import x509

from outbox_relay.destinations.contract import Problem
from outbox_relay.destinations.webhook.addresses import MEND, parse_url, refusal
from outbox_relay.destinations.webhook.proxy import Proxy
from outbox_relay.destinations.webhook.tls import load_identities
from outbox_relay.errors import OutboxError
from outbox_relay.runtime.loops import run_on_thread
from outbox_relay.settings import Settings
from outbox_relay.subscriptions.loading import Subscription

_EXPIRY_WARNING = timedelta(days=30)
_REPLACE = "replace it with `outbox-relay subscription update`"


def client_keys(subscriptions: list[Subscription]) -> Iterator[Problem]:
    for subscription in subscriptions:
        try:
            load_identities(subscription)
        except OutboxError as error:
            yield Problem("secrets", f"{subscription.name}: {error}", f"restore it, or {_REPLACE}")


def addresses(settings: Settings, subscriptions: list[Subscription]) -> Iterator[Problem]:
    names_by_host: dict[tuple[str, bool], list[str]] = {}
    for subscription in subscriptions:
        try:
            host = parse_url(subscription.settings["url"]).raw_host or ""
            is_customers = subscription.settings["self_service"]
            names_by_host.setdefault((host, is_customers), []).append(subscription.name)
        except OutboxError as error:
            yield Problem("addresses", f"{subscription.name}: {error}", "correct the URL")
    with ThreadPoolExecutor(32) as threads:
        resolved = list(threads.map(_resolve, [host for host, _ in names_by_host]))
    for ((host, is_customers), names), found in zip(names_by_host.items(), resolved, strict=True):
        who = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
        refusals = [refusal(address, settings.networks_for(is_customers)) for address in found]
        if not found:
            mend = "correct the URL, or its DNS record"
            yield Problem("addresses", f"{who}: cannot resolve {host}", mend)
        elif all(refusals):
            yield Problem("addresses", f"{who}: {refusals[0]}", MEND)


def proxy(settings: Settings) -> Iterator[Problem]:
    if settings.proxy_url and (problem := run_on_thread(Proxy(settings).problem())):
        yield Problem(
            "proxy", f"{problem}, so webhooks wait", "restore it, or correct OUTBOX_PROXY_URL"
        )


def _resolve(host: str) -> list[str]:
    try:
        return [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def certificates(subscriptions: list[Subscription]) -> Iterator[Problem]:
    for subscription in subscriptions:
        # A chain needs every link; a bundle of CAs needs any one.
        for column, pem, combine in (
            ("client_cert_pem", subscription.settings["client_cert_pem"], min),
            ("ca_pem", subscription.settings["ca_pem"], max),
        ):
            try:
                chain = x509.load_pem_x509_certificates((pem or "").encode())
            except ValueError:
                continue  # there is none, or the check of client keys has reported it
            ends = combine(certificate.not_valid_after_utc for certificate in chain)
            if ends < datetime.now(UTC) + _EXPIRY_WARNING:
                detail = f"{subscription.name}: {column} is valid only until {ends:%Y-%m-%d}"
                yield Problem("certificates", detail, _REPLACE)
