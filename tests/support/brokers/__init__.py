"""Real brokers on loopback, each with a login and a TLS port, and a way to read them back."""

from tests.support.brokers.kafka import Kafka
from tests.support.brokers.nats import Nats
from tests.support.brokers.rabbitmq import RabbitMq
from tests.support.brokers.redis import Redis
from tests.support.brokers.server import Missing
from tests.support.brokers.sqs import Sqs

__all__ = ["BROKERS", "Missing"]

BROKERS = {"kafka": Kafka, "rabbitmq": RabbitMq, "nats": Nats, "redis": Redis, "sqs": Sqs}
