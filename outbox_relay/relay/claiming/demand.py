"""How much to claim next, and for whom: only what the senders can start soon."""

from collections.abc import Iterable

from outbox_relay.db.rows import ClaimRequest
from outbox_relay.relay.claiming.backlog import Backlog
from outbox_relay.relay.sending.queues import Queues
from outbox_relay.relay.sending.subscription_queue import FIRST_BYTES, FIRST_REQUESTS
from outbox_relay.relay.settling.outcome_buffer import OutcomeBuffer
from outbox_relay.settings import Settings

_TOTAL_BYTES = 48 * 1024 * 1024
_MOST_UNSETTLED = 5000


class Demand:
    def __init__(
        self, settings: Settings, backlog: Backlog, queues: Queues, outcomes: OutcomeBuffer
    ) -> None:
        self._backlog, self._queues, self._outcomes = backlog, queues, outcomes
        self._claim_size = settings.claim_size
        # For a subscription that a poll gives work to as it routes.
        self.first_claim = ClaimRequest(0, min(FIRST_REQUESTS, self._claim_size), FIRST_BYTES, 0)

    @property
    def bytes_left(self) -> int:
        """For large payloads, over all subscriptions."""
        return _TOTAL_BYTES - self._queues.bytes

    def claims(self, numbers: Iterable[int]) -> list[ClaimRequest]:
        if self._outcomes.count > _MOST_UNSETTLED:
            return []
        backlog, claims, room = self._backlog, [], self._claim_size
        sharing = max(1, len(backlog.due), len(self._queues.busy))
        # Among very many subscriptions, a few rows each keep the cost of a claim per row down.
        fair_rows = max(2 * self._claim_size // sharing, 8 if sharing <= 2000 else 2)
        for number in numbers:
            queue = self._queues.get(number)
            if (count := queue.set_refill_mark(fair_rows)) and not backlog.is_suspended(number):
                floor = backlog.floor(number)
                claims.append(ClaimRequest(number, count, queue.bytes_left, floor))
                if (room := room - count) <= 0:
                    break
        return claims

    def declined(self) -> list[int] | None:
        """A poll also claims what it has just routed, except for these. None turns that off."""
        busy, due = self._queues.busy, self._backlog.due
        if len(busy) + len(due) > 64 or self._outcomes.count > _MOST_UNSETTLED:
            return None
        return [*(queue.number for queue in busy if queue.waiting or queue.bytes_left <= 0), *due]
