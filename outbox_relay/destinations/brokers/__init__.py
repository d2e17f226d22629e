"""Message brokers. Each has a file with its client, which is imported only when it is used."""

import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from outbox_relay.destinations.brokers.kind import Broker
from outbox_relay.errors import InvalidInput


class Kafka(Broker):
    name, package = "kafka", "confluent_kafka"
    topic_form = re.compile(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}")

    @classmethod
    def read_options(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        for name, value in options.items():
            allowed = _KAFKA_FIXED.get(name.removeprefix("topic."))
            if allowed is not None and str(value).lower() not in allowed:
                raise InvalidInput(
                    f"options: the relay sets {name}, so that no event is lost or overtaken"
                )
        return dict(options)

    @classmethod
    def check_options(cls, options: Mapping[str, Any]) -> None:
        super().check_options(options)
        if find_spec(cls.package):
            from outbox_relay.destinations.brokers.kafka import check_names

            check_names(options)


_KAFKA_FIXED: dict[str, tuple[str, ...]] = {
    "acks": ("all", "-1"),
    "request.required.acks": ("all", "-1"),
    "enable.idempotence": ("true",),
    "partitioner": tuple(  # any that keeps a key in one partition
        name + end for name in ("murmur2", "consistent", "fnv1a") for end in ("", "_random")
    ),
    "delivery.report.only.error": ("false",),
    **dict.fromkeys(("transactional.id", "message.timeout.ms", "delivery.timeout.ms"), ()),
    **dict.fromkeys(("bootstrap.servers", "metadata.broker.list", "test.mock.num.brokers"), ()),
}


class RabbitMq(Broker):
    name, package = "rabbitmq", "aio_pika"
    topic_form = re.compile(r"[^*#\s]+")
    option_types = {"heartbeat": int} | dict.fromkeys(
        ("exchange", "name", "auth", "cafile", "capath", "certfile", "keyfile"), str
    )


class Nats(Broker):
    name, package = "nats", "nats"
    own_headers = ("status", "description")
    topic_form = re.compile(r"[^*>.\s]+(\.[^*>.\s]+)*")
    option_types = (
        dict.fromkeys(("user", "password", "token", "user_credentials", "nkeys_seed_str"), str)
        | dict.fromkeys(("name", "inbox_prefix", "tls_hostname"), str)
        | dict.fromkeys(("cafile", "certfile", "keyfile"), str)
        | dict.fromkeys(("tls", "tls_handshake_first"), bool)
    )


class Redis(Broker):
    name, package = "redis", "redis"
    own_headers = ("body",)
    topic_form = re.compile(r"\S+")
    option_types = (
        dict.fromkeys(("username", "password", "client_name"), str)
        | dict.fromkeys(("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_password"), str)
        | {"nomkstream": bool}
    )


class Sqs(Broker):
    name, package = "sqs", "boto3"
    topic_form = re.compile(r"(?=.{1,80}$)[A-Za-z0-9_-]+(\.fifo)?")
    option_types = dict.fromkeys(("endpoint_url", "verify", "profile_name"), str) | dict.fromkeys(
        ("aws_access_key_id", "aws_secret_access_key", "aws_session_token"), str
    )
