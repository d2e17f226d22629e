"""Shares request slots between subscriptions, so that a slow endpoint delays only itself."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

T = TypeVar("T")
_Turns: TypeAlias = OrderedDict["SlotUser[Any]", None]


@dataclass(slots=True, eq=False)
class SlotUser(Generic[T]):
    """One subscription, as `Slots` sees it. Only `Slots` changes it."""

    owner: T
    host: str = ""
    host_limit: int | None = None
    is_alone: bool = False  # on its host
    is_answering: bool = False  # or else it may be hanging
    used: int = 0
    doubtful_in: list["Pool"] = field(default_factory=list)  # slots taken while not answering
    waiting_in: _Turns | None = None


@dataclass(slots=True, eq=False)
class Pool:
    """The slots of one host, or all of them."""

    name: str
    limit: int
    used: int = 0
    doubtful: int = 0  # of those, taken by endpoints that may be hanging
    # Those that it has turned away, by `_rank`.
    refused: tuple[_Turns, ...] = field(default_factory=lambda: tuple(OrderedDict() for _ in "123"))

    def admits(self, user: SlotUser[Any]) -> bool:
        free = self.limit - self.used
        if user.is_answering:
            # One alone gets four fifths; a second, four fifths of the rest; never the last.
            return user.used <= 4 * (free - 1)
        # An endpoint that may be hanging gets a first slot unless its like have nearly all of them,
        # and more only while three quarters are free.
        if not user.used:
            kept = self.limit // 16
            return free > min(1, kept) and self.doubtful < self.limit - kept
        return free > 1 and self.used < max(2, self.limit // 4)


def _rank(user: SlotUser[Any]) -> int:
    return 0 if user.used else 1 + user.is_answering


class Slots(Generic[T]):
    """Each step takes the same time, however many subscriptions are waiting."""

    def __init__(self, per_host: int, total: int) -> None:
        self._per_host, self._total = per_host, Pool("", total)
        self._hosts: dict[str, Pool] = {}
        self._ready: _Turns = OrderedDict()

    def join(
        self,
        user: SlotUser[T],
        host: str,
        host_limit: int | None,
        is_answering: bool,
        is_alone: bool = False,
    ) -> None:
        """It has a request to start, and keeps getting turns until it leaves."""
        user.host, user.host_limit, user.is_answering = host, host_limit, is_answering
        user.is_alone = is_alone
        self._move(user, self._ready)

    def leave(self, user: SlotUser[T]) -> None:
        self._move(user, None)

    def acquire(self) -> tuple[T, Pool] | None:
        """The next owner that may start a request, and the host to release afterwards."""
        while self._ready:
            user = next(iter(self._ready))
            limit = min(self._per_host, user.host_limit or self._per_host)
            host = self._hosts.get(user.host) or Pool(user.host, limit)
            if not (host.used < host.limit if user.is_alone else host.admits(user)):
                self._move(user, host.refused[_rank(user)])
            elif not self._total.admits(user):
                self._move(user, self._total.refused[_rank(user)])
                self._call_back(host)  # the host's slot is still free for another
            else:
                self._hosts[user.host] = host
                host.used += 1
                self._total.used += 1
                user.used += 1
                if not user.is_answering:
                    user.doubtful_in.append(host)
                    host.doubtful += 1
                    self._total.doubtful += 1
                self._ready.move_to_end(user)
                return user.owner, host
        return None

    @property
    def has_ready(self) -> bool:
        return bool(self._ready)

    def is_contended(self, user: SlotUser[T], host: Pool) -> bool:
        """Whether anybody else waits. If not, a slot's user may as well keep it."""
        others_ready = len(self._ready) > (user.waiting_in is self._ready)
        return others_ready or any(host.refused) or any(self._total.refused)

    def release(self, user: SlotUser[T], host: Pool) -> None:
        user.used -= 1
        host.used -= 1
        self._total.used -= 1
        if host in user.doubtful_in:
            user.doubtful_in.remove(host)
            host.doubtful -= 1
            self._total.doubtful -= 1
        if user.waiting_in is not None:
            self._move(user, self._ready)
        self._call_back(self._total)
        self._call_back(host)
        if not host.used and not any(host.refused):
            del self._hosts[host.name]

    def _call_back(self, pool: Pool) -> None:
        """Those with nothing in flight go first."""
        for turns in pool.refused:
            if turns:
                user = next(iter(turns))
                self._move(user, self._ready)
                self._ready.move_to_end(user, last=False)

    def _move(self, user: SlotUser[T], turns: _Turns | None) -> None:
        if user.waiting_in is not turns:
            if user.waiting_in is not None:
                del user.waiting_in[user]
            if turns is not None:
                turns[user] = None
            user.waiting_in = turns
