"""Where deliveries go. `outbox.kind` in SQL names the kind that a subscription's URL stands for."""

from outbox_relay.destinations.brokers import Kafka, Nats, RabbitMq, Redis, Sqs
from outbox_relay.destinations.contract import Destination, Kind, Resources
from outbox_relay.destinations.handler import Handlers
from outbox_relay.destinations.webhook import Webhooks
from outbox_relay.subscriptions.loading import Subscription

KINDS: dict[str, type[Kind]] = {
    "webhook": Webhooks,
    "handler": Handlers,
    "kafka": Kafka,
    "rabbitmq": RabbitMq,
    "nats": Nats,
    "redis": Redis,
    "sqs": Sqs,
}


class Destinations:
    """One of every kind."""

    def __init__(self, resources: Resources) -> None:
        self._kinds = {name: kind(resources) for name, kind in KINDS.items()}
        self.abilities = [ability for kind in self._kinds.values() for ability in kind.abilities]

    async def open(self, subscription: Subscription) -> Destination:
        return await self._kinds[subscription.kind].open(subscription)

    async def check(self) -> None:
        for kind in self._kinds.values():
            await kind.check()

    async def aclose(self) -> None:
        for kind in self._kinds.values():
            await kind.aclose()
