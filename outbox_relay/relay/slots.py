"""Shares request slots between subscriptions, so that a slow endpoint delays only itself."""

from collections import deque
from dataclasses import dataclass, field

from outbox_relay.relay.line import Line


@dataclass(slots=True, eq=False)
class Slots:
    limit: int
    used: int = 0

    def admits(self, line: Line) -> bool:
        """A line's first request may have any free slot. More must leave room for others."""
        free = self.limit - self.used
        if not line.in_flight:
            return free > 0
        if line.answering:
            # One line alone gets four fifths; a second, four fifths of the rest; never the last.
            return line.in_flight <= 4 * (free - 1)
        # Endpoints that may be hanging share a quarter between them.
        return free > 1 and self.used < max(2, self.limit // 4)


@dataclass(slots=True, eq=False)
class Host(Slots):
    lines: deque[Line] = field(default_factory=deque)


class Rotation:
    """Takes turns between the hosts that have work queued, and between each host's lines."""

    def __init__(self, per_host: int, total: int, host_limits: dict[str, int]) -> None:
        self._per_host = per_host
        self._total = Slots(total)
        self._hosts = {name: Host(limit) for name, limit in host_limits.items()}
        self._waiting: deque[Host] = deque()

    def add(self, line: Line, host_name: str) -> None:
        if line.in_rotation:
            return
        if not (host := self._hosts.get(host_name)):
            host = self._hosts[host_name] = Host(self._per_host)
        if not host.lines:
            self._waiting.append(host)
        host.lines.append(line)
        line.in_rotation = True

    def remove(self, line: Line, host_name: str) -> None:
        if line.in_rotation:
            line.in_rotation = False
            host = self._hosts[host_name]
            if host.lines[-1] is line:  # the usual case: it has just had its turn
                host.lines.pop()
            else:
                host.lines.remove(line)
            if not host.lines:
                self._waiting.remove(host)

    def acquire(self) -> tuple[Line, Host] | None:
        total, waiting = self._total, self._waiting
        if total.used >= total.limit:
            return None
        for _ in range(len(waiting)):
            host = waiting[0]
            waiting.rotate(-1)
            if host.used >= host.limit:
                continue
            for _ in range(len(host.lines)):
                line = host.lines[0]
                host.lines.rotate(-1)
                if host.admits(line) and total.admits(line):
                    host.used += 1
                    total.used += 1
                    line.in_flight += 1
                    return line, host
        return None

    def release(self, line: Line, host: Host) -> None:
        host.used -= 1
        self._total.used -= 1
        line.in_flight -= 1
