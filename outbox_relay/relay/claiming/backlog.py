"""Which subscriptions have work in Postgres, and when it is due. Idle ones cost nothing."""

import asyncio
from collections.abc import Callable, KeysView
from dataclasses import dataclass, field
from time import monotonic

from outbox_relay.relay.claiming.cursor import ClaimCursor


@dataclass(slots=True)
class _Entry:
    cursor: ClaimCursor = field(default_factory=ClaimCursor)
    alarm: asyncio.TimerHandle | None = None  # rings when its next delivery is due
    rings_at: float = 0
    suspended_until: float = 0
    heard_at: float = 0


class Backlog:
    """Subscriptions are known by their numbers. `has_room` says if one's queue wants more."""

    def __init__(self, has_room: Callable[[int], bool]) -> None:
        self._has_room = has_room
        self._entries: dict[int, _Entry] = {}
        self._due: dict[int, None] = {}
        self.wake = asyncio.Event()  # set when a poll may be worthwhile

    @property
    def due(self) -> KeysView[int]:
        """Those that have work to claim now, longest unserved first."""
        return self._due.keys()

    def floor(self, number: int) -> float:
        return self._entry(number).cursor.floor

    def advance_cursor(self, number: int, claimed_from: float | None, to: float) -> None:
        self._entry(number).cursor.advance(claimed_from, to)

    def lower_cursor(self, number: int, to: float) -> None:
        self._entry(number).cursor.lower(to)

    def mark_due(self, number: int) -> None:
        self._due[number] = None
        if self._has_room(number):
            self.wake.set()

    def mark_asked(self, number: int) -> None:
        """A poll is claiming for it, and will say what is left."""
        self._due.pop(number, None)

    def note_room(self, number: int) -> None:
        if number in self._due:
            self.wake.set()

    def expect(self, number: int, wait: float | None) -> None:
        """It has due work in `wait` seconds; if None, only once something says so."""
        entry = self._entry(number)
        entry.heard_at = now = monotonic()
        if wait is None:
            return
        if (wait := max(wait, entry.suspended_until - now)) <= 0:
            self._due[number] = None
        elif not now < entry.rings_at <= now + wait:
            # An earlier alarm stays, since the answers of two polls can arrive in either order.
            if entry.alarm:
                entry.alarm.cancel()
            # Timers have a millisecond's grain, and ringing early would waste a claim.
            entry.alarm = asyncio.get_running_loop().call_later(wait + 0.001, self._ring, number)
            entry.rings_at = now + wait

    def _ring(self, number: int) -> None:
        self._entry(number).rings_at = 0
        self.mark_due(number)

    def suspend(self, number: int, seconds: float) -> None:
        """Claims nothing for it for so long. Zero ends that."""
        self._entry(number).suspended_until = monotonic() + seconds if seconds else 0

    def is_suspended(self, number: int) -> bool:
        until = self._entry(number).suspended_until
        return until > 0 and until > monotonic()

    def suspended(self) -> list[int]:
        return [number for number in self._entries if self.is_suspended(number)]

    def forget_unused_since(self, cutoff: float) -> None:
        for number in [n for n, entry in self._entries.items() if entry.heard_at < cutoff]:
            if number not in self._due and not self._entries[number].rings_at:
                del self._entries[number]

    def _entry(self, number: int) -> _Entry:
        return self._entries.get(number) or self._entries.setdefault(number, _Entry())
