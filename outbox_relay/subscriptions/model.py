"""Every setting of a subscription, described once.

`Admin`'s keywords and results, the command's options, the console's form, the API, sealing and
what a tenant may set all follow from these fields. To add a setting, add its column and a field
here. The rules for its values are the table's, in `sql/functions/subscription_rules.sql`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Annotated, Any, Generic, Literal, TypeAlias, TypeVar, get_type_hints

from typing_extensions import TypedDict  # the one that Pydantic can read before Python 3.12

from outbox_relay.values.labels import Label

# These are given in several forms, and come back in one.
Duration = TypeVar("Duration")
Durations = TypeVar("Durations")
Names = TypeVar("Names")
Tenant = TypeVar("Tenant")
Client = TypeVar("Client")
Json: TypeAlias = Any  # when it is given as text, that text is JSON
Headers: TypeAlias = Mapping[str, str] | Sequence[str] | str  # text is lines like "Name: value"
Options: TypeAlias = Mapping[str, Any] | Sequence[str] | str  # text is JSON, or "name=value" lines


class OAuth2(TypedDict, total=False):
    token_url: str
    client_id: str
    client_secret: str  # never shown again
    scope: str
    audience: str


SELF_SERVICE_CEILING = 64  # requests at once, unless an operator sets `max_in_flight`
HIDDEN = "***"  # stands for a sealed value, which is kept when this is given back
WEBHOOKS, BROKERS = ("webhook",), ("kafka", "rabbitmq", "nats", "redis", "sqs")
SENT, ALL_KINDS = WEBHOOKS + BROKERS, (*WEBHOOKS, "handler", *BROKERS)
BROKER, AUTH = "Broker", "Authentication"
EVENTS, REQUEST, LIMITS, TLS = "Endpoint and events", "Request", "Retries, order and limits", "TLS"


@dataclass(frozen=True)
class Setting:
    section: str  # of the form
    label: str  # in the form
    help: str  # beside the option, in the API, and in the form's empty field
    _: KW_ONLY
    for_tenants: bool = False
    kinds: tuple[str, ...] = ALL_KINDS  # of destination, whose forms offer it
    # Which part of it is secret.
    sealed: Literal["values", "JSON values", "credentials", "client_secret"] | None = None
    flags: str | None = None  # of the option, where that is not named like the field
    metavar: str | None = None  # FILE makes the option read a file
    choices: tuple[str, ...] = ()
    default: object = None  # the column's


# fmt: off
class Visible(TypedDict, Generic[Duration, Durations, Names, Tenant, Client], total=False):
    """The settings that are shown again."""

    name: Annotated[str | None, Setting(
        EVENTS, "Name", "A name to use in place of the id.", for_tenants=True)]
    description: Annotated[str | None, Setting(
        EVENTS, "Description", "Free text.", for_tenants=True)]
    event_types: Annotated[Names | None, Setting(
        EVENTS, "Event types", "Names, or patterns like order.*; all if left out.",
        for_tenants=True, flags="--event-types --type", metavar="TYPES")]
    tenant: Annotated[Tenant | None, Setting(
        EVENTS, "Tenant", "Get this tenant's events; * for all.")]
    filter: Annotated[Json, Setting(
        EVENTS, "The payload must contain", 'JSON, such as {"region": "eu"}.',
        for_tenants=True, metavar="JSON")]
    starting_seq: Annotated[int | None, Setting(
        EVENTS, "Backfill from event number", "Backfill kept events from here; 0 for all.",
        for_tenants=True)]
    self_service: Annotated[bool, Setting(
        EVENTS, "Its tenant manages it", "It then gets only published types.",
        kinds=WEBHOOKS)]
    active: Annotated[bool, Setting(
        EVENTS, "Active", "While this is off, events wait.", for_tenants=True, default=True)]

    envelope: Annotated[str, Setting(
        REQUEST, "Envelope", "The shape of the body.",
        for_tenants=True, kinds=SENT,
        choices=("standard", "event", "raw", "cloudevents"), default="standard")]
    transform: Annotated[str | None, Setting(
        REQUEST, "Transform", "A JMESPath expression over the envelope, which gives the body.",
        kinds=SENT, metavar="JMESPATH")]
    batch_size: Annotated[int, Setting(
        REQUEST, "Events in each request", "The most events in one request.",
        for_tenants=True, default=1)]
    signing: Annotated[str, Setting(
        AUTH, "Signing", "With a shared secret, or with a key pair.",
        for_tenants=True, kinds=WEBHOOKS, choices=("hmac", "ed25519"), default="hmac")]
    oauth2: Annotated[Client | None, Setting(
        AUTH, "OAuth2", "token_url, client_id, client_secret; and scope or audience.",
        for_tenants=True, kinds=WEBHOOKS, sealed="client_secret", metavar="NAME=VALUE")]
    body_signature: Annotated[str | None, Setting(
        AUTH, "Body signature", "Also sign the body alone, in this style.",
        for_tenants=True, kinds=WEBHOOKS, choices=("hex", "sha256"))]
    header_prefix: Annotated[str | None, Setting(
        REQUEST, "Header prefix", "Such as X-Webhook.", for_tenants=True, kinds=WEBHOOKS)]

    topic: Annotated[str | None, Setting(
        BROKER, "Topic", "Where a broker gets it. It may hold {type} and {tenant}.",
        kinds=BROKERS)]

    max_attempts: Annotated[int | None, Setting(
        LIMITS, "Attempts", "Before a dead letter; the default if left out.", for_tenants=True)]
    retry_schedule: Annotated[Durations | None, Setting(
        LIMITS, "Retry schedule", "Such as 5s,1m,1h; the default if left out.",
        for_tenants=True, metavar="DURATIONS")]
    timeout: Annotated[Duration | None, Setting(
        LIMITS, "Time-out", "For a request, such as 5s; the default if left out.",
        for_tenants=True, metavar="DURATION")]
    rate_limit: Annotated[float | None, Setting(
        LIMITS, "Requests a second", "The most requests a second.", for_tenants=True)]
    max_in_flight: Annotated[int | None, Setting(
        LIMITS, "Requests at once", "The most requests at once.", for_tenants=True)]
    expire_after: Annotated[Duration | None, Setting(
        LIMITS, "Expire after", "Discard what has been due this long, such as 30d.",
        metavar="DURATION")]
    ordered: Annotated[bool, Setting(
        LIMITS, "Keep each key's events in order", "A key, such as an order's id, groups events.",
        for_tenants=True, default=True)]
    hold_on_dead_letter: Annotated[bool, Setting(
        LIMITS, "Stop a key at its dead letter", "Later events of that key then wait for it.",
        for_tenants=True)]
    retry_client_errors: Annotated[bool, Setting(
        LIMITS, "Retry 4xx answers", "If this is off, a 4xx is a dead letter at once.",
        for_tenants=True, kinds=WEBHOOKS, default=True)]

    ca_pem: Annotated[str | None, Setting(
        TLS, "Private CA", "The only CAs to trust, in PEM.",
        for_tenants=True, kinds=WEBHOOKS, flags="--ca", metavar="FILE")]
    client_cert_pem: Annotated[str | None, Setting(
        TLS, "Client certificate", "A client certificate, in PEM.",
        for_tenants=True, kinds=WEBHOOKS, flags="--client-cert", metavar="FILE")]
    pinned_cert_sha256: Annotated[Names | None, Setting(
        TLS, "Pins", "The SHA-256 of the server's certificate.",
        for_tenants=True, kinds=WEBHOOKS, flags="--pin", metavar="SHA256")]
    client_key_ref: Annotated[str | None, Setting(
        TLS, "Client key", "file:///PATH or kms://ARN.", kinds=WEBHOOKS, metavar="REF")]


class WriteOnly(TypedDict, total=False):
    secret: Annotated[str | None, Setting(
        AUTH, "Signing secret", "Generated if left out.",
        for_tenants=True, kinds=WEBHOOKS, sealed="values")]
    headers: Annotated[Headers | None, Setting(
        AUTH, "Extra headers", "Such as Authorization: Bearer …", for_tenants=True,
        kinds=WEBHOOKS, sealed="values", flags="--header", metavar="'NAME: VALUE'")]
    options: Annotated[Options | None, Setting(
        BROKER, "Client options", "Of a broker's client, such as security.protocol=SSL.",
        kinds=BROKERS, sealed="JSON values", flags="--option", metavar="NAME=VALUE")]
    client_key_pem: Annotated[str | None, Setting(
        TLS, "Private key", "The key to encrypt with KMS. It is not stored as it is.",
        kinds=WEBHOOKS, flags="--client-key", metavar="FILE")]
    client_key_ciphertext: Annotated[str | None, Setting(
        TLS, "Encrypted key", "The key as KMS has encrypted it, in base64.",
        kinds=WEBHOOKS, metavar="BASE64")]


class Addressed(TypedDict, total=False):
    url: Annotated[str, Setting(
        EVENTS, "URL", "Such as https://example.com/webhooks, kafka://HOST:9092 or handler:NAME.",
        for_tenants=True, sealed="credentials")]
# fmt: on


GivenDuration: TypeAlias = str | float | timedelta


class NewSettings(
    Visible[
        GivenDuration, str | Sequence[GivenDuration], str | Sequence[str], Label, OAuth2 | Options
    ],
    WriteOnly,
    total=False,
):
    """The keywords of `subscriptions.add`."""


class ChangedSettings(Addressed, NewSettings, total=False):
    """The keywords of `subscriptions.update`. None clears a setting."""


class DeclaredSettings(TypedDict, total=False):
    """Those that apply to a handler, as keywords of `Relay.handler`."""

    description: str
    tenant: Label | None
    filter: Json
    starting_seq: int
    active: bool
    batch_size: int
    max_attempts: int
    retry_schedule: str | Sequence[GivenDuration]
    timeout: GivenDuration
    expire_after: GivenDuration
    rate_limit: float
    max_in_flight: int
    ordered: bool
    hold_on_dead_letter: bool


class ShownSettings(
    Addressed, Visible[timedelta, list[timedelta], list[str], str, OAuth2], total=False
):
    """As `Admin` returns them."""


class OpenedSettings(Addressed, Visible[float, list[float], list[str], str, OAuth2], total=False):
    """As destinations get them: with secrets opened, and durations in seconds."""

    secret: str
    headers: dict[str, str] | None
    options: dict[str, Any] | None
    client_key_ciphertext: str | None


@dataclass(frozen=True)
class Field:
    name: str
    hint: Any
    setting: Setting

    @property
    def kind(self) -> Any:
        """Its type, less None."""
        return next((kind for kind in _KINDS if self.hint in (kind, kind | None)), Json)

    @property
    def default(self) -> object:
        return bool(self.setting.default) if self.kind is bool else self.setting.default

    @property
    def is_shown(self) -> bool:
        return self.name not in WriteOnly.__annotations__


_KINDS: tuple[Any, ...] = (
    str,
    bool,
    int,
    float,
    Duration,
    Durations,
    Names,
    Tenant,
    Client,
    Headers,
    Options,
)
FIELDS = {
    name: Field(name, annotated.__origin__, *annotated.__metadata__)
    for name, annotated in get_type_hints(ChangedSettings, include_extras=True).items()
}
