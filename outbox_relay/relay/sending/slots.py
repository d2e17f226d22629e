"""Shares request slots between subscriptions, so that a slow endpoint delays only itself."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@dataclass(slots=True, eq=False)
class Share(Generic[T]):
    """One subscription's part in the slots. Only `Slots` changes it, except for `is_answering`."""

    owner: T
    is_answering: bool = False  # its last request ended without a time-out
    in_flight: int = 0
    waiting_at: "Host | None" = None


@dataclass(slots=True, eq=False)
class _Counter:
    limit: int
    used: int = 0

    def admits(self, share: Share[Any]) -> bool:
        """A subscription's first request may have any free slot. More must leave room."""
        free = self.limit - self.used
        if not share.in_flight:
            return free > 0
        if share.is_answering:
            # One alone gets four fifths; a second, four fifths of the rest; never the last.
            return share.in_flight <= 4 * (free - 1)
        # Endpoints that may be hanging share a quarter between them.
        return free > 1 and self.used < max(2, self.limit // 4)


@dataclass(slots=True, eq=False)
class Host(_Counter):
    waiting: deque[Share[Any]] = field(default_factory=deque)


class Slots(Generic[T]):
    """Takes turns between the hosts that have work, and between each host's subscriptions."""

    def __init__(self, per_host: int, total: int) -> None:
        self._per_host, self._total = per_host, _Counter(total)
        self._hosts: dict[str, Host] = {}
        self._waiting: deque[Host] = deque()

    def join(self, share: Share[T], host_name: str, host_limit: int | None = None) -> None:
        """It has a request to start, and keeps getting turns until it leaves."""
        if share.waiting_at:
            return
        if not (host := self._hosts.get(host_name)):
            limit = min(self._per_host, host_limit or self._per_host)
            host = self._hosts[host_name] = Host(limit)
        if not host.waiting:
            self._waiting.append(host)
        host.waiting.append(share)
        share.waiting_at = host

    def leave(self, share: Share[T]) -> None:
        if host := share.waiting_at:
            share.waiting_at = None
            if host.waiting[-1] is share:  # the usual case: it has just had its turn
                host.waiting.pop()
            else:
                host.waiting.remove(share)
            if not host.waiting:
                self._waiting.remove(host)

    def acquire(self) -> tuple[T, Host] | None:
        """The next owner that may start a request, and the host to release afterwards."""
        total, hosts = self._total, self._waiting
        if total.used >= total.limit:
            return None
        for _ in range(len(hosts)):
            host = hosts[0]
            hosts.rotate(-1)
            if host.used >= host.limit:
                continue
            for _ in range(len(host.waiting)):
                share = host.waiting[0]
                host.waiting.rotate(-1)
                if host.admits(share) and total.admits(share):
                    host.used += 1
                    total.used += 1
                    share.in_flight += 1
                    return share.owner, host
        return None

    def release(self, share: Share[T], host: Host) -> None:
        host.used -= 1
        self._total.used -= 1
        share.in_flight -= 1
