"""Where a claim starts to look in one subscription's queue."""


class ClaimCursor:
    """A due time, in seconds since 1970, below which nothing is expected.

    While another session holds a snapshot, vacuum leaves finished rows in place, and a scan from
    the start would read them all. A cursor that is too high is harmless: the next sweep lowers it.
    """

    __slots__ = ("_floor",)

    def __init__(self) -> None:
        self._floor: float | None = None

    @property
    def floor(self) -> float:
        return self._floor or 0

    def advance(self, claimed_from: float | None, to: float) -> None:
        """A claim has found nothing left below `to`. That holds unless it was lowered meanwhile."""
        if self._floor in (None, claimed_from):
            self._floor = to

    def lower(self, to: float) -> None:
        self._floor = to if self._floor is None else min(self._floor, to)
