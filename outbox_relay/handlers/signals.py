"""What a handler raises to say what should become of its event. Its changes are rolled back."""

from datetime import timedelta

from outbox_relay.values.times import parse_duration


class RetryLater(Exception):
    """Run it again after `delay`, with no attempt spent. Its key waits meanwhile."""

    def __init__(self, delay: str | float | timedelta) -> None:
        super().__init__(delay)
        self.delay = parse_duration(delay)


class Reject(Exception):
    """No retry would help, so make it a dead letter now. `reason` is stored with that."""

    error_code = "HANDLER_REJECTED"

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
