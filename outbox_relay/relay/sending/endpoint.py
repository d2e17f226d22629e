"""One version of a subscription, ready to send."""

from outbox_relay.destinations.contract import Destination
from outbox_relay.subscriptions.loading import Subscription


class Endpoint:
    """It copies the settings that are read for every request."""

    __slots__ = (
        "active",
        "batch_size",
        "destination",
        "max_in_flight",
        "rate_limit",
        "subscription",
    )

    def __init__(self, subscription: Subscription, destination: Destination) -> None:
        self.subscription, self.destination = subscription, destination
        settings = subscription.settings
        self.active, self.batch_size = settings["active"], settings["batch_size"]
        self.max_in_flight, self.rate_limit = settings["max_in_flight"], settings["rate_limit"]
