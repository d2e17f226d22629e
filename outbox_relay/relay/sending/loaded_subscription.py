"""One version of a subscription, with its destination open."""

from collections.abc import Iterable
from contextlib import suppress

from outbox_relay.destinations.contract import Delivery, Destination
from outbox_relay.subscriptions.loading import Subscription
from outbox_relay.subscriptions.model import SELF_SERVICE_CEILING


class LoadedSubscription:
    """A bug in a destination must stop no other. If it shows again in `send`, it is reported."""

    def __init__(self, subscription: Subscription, destination: Destination) -> None:
        self.subscription, self.destination = subscription, destination
        self.settings = subscription.settings

    @property
    def ceiling(self) -> int | None:
        """The most requests at once that its settings allow."""
        ceiling = self.settings["max_in_flight"]
        if not self.settings["self_service"]:
            return ceiling
        granted = int(self.subscription.operator_limits.get("max_in_flight", SELF_SERVICE_CEILING))
        return min(granted, ceiling or granted)

    def prepare(self, deliveries: list[Delivery]) -> None:
        with suppress(Exception):
            self.destination.prepare(deliveries)

    def fit(self, deliveries: Iterable[Delivery]) -> int:
        with suppress(Exception):
            return self.destination.fit(deliveries)
        return 1
