"""Operations on dead letters. An id is a dead letter's number, or its event's id."""

import builtins
from collections.abc import Sequence
from typing import TypedDict, Unpack
from uuid import UUID

from outbox_relay.admin.access import Access, Progress, Row, Session
from outbox_relay.admin.arguments import NO_CURSOR, Moment, as_uuid, page_size, time_range
from outbox_relay.admin.events import Events
from outbox_relay.admin.records import DeadLetter, DeadLetterStory
from outbox_relay.admin.statuses import numbers_in_view
from outbox_relay.db.queries import load_queries
from outbox_relay.db.rows import UNREADABLE_PAYLOAD
from outbox_relay.errors import InvalidInput, NeedsConsent, NotFound

_SQL = load_queries("dead_letters")
Ids = Sequence[int | str | UUID]


class Filters(TypedDict, total=False):
    subscription: str | UUID | None
    error_code: str | None
    since: Moment | None  # of when it became a dead letter
    until: Moment | None
    through: int | None  # leaves out those that came after this id


class DeadLetters:
    def __init__(self, access: Access) -> None:
        self._access = access

    def list(
        self,
        ids: Ids | None = None,
        *,
        replayed: bool = False,
        cursor: int | None = None,
        limit: int = 50,
        **filters: Unpack[Filters],
    ) -> builtins.list[DeadLetter]:
        """Newest first, with the replayed ones if asked. The next `cursor` is the last `id`."""
        with self._access.session() as session:
            selection = _selection(session, ids, **filters) | {"replayed": replayed}
            before = cursor or NO_CURSOR
            return session.search(_SQL["list"], **selection, before=before, limit=page_size(limit))

    def count(self, ids: Ids | None = None, **filters: Unpack[Filters]) -> int:
        """Of the open ones."""
        with self._access.session() as session:
            return int(session.row(_SQL["count"], **_selection(session, ids, **filters))["total"])

    def show(self, id: int | str | UUID) -> DeadLetterStory:
        """The dead letter, with its event's story under `event`."""
        for letter in self.list([id], replayed=True, limit=1):
            return {**letter, "event": Events(self._access).story(letter["event_id"])}
        raise NotFound(f"no dead letter has the id {str(id)!r}")

    def replay(
        self,
        ids: Ids | None = None,
        *,
        all: bool = False,
        dry_run: bool = False,
        progress: Progress | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Queues them again with fresh attempts, and returns how many."""
        return self._apply("replay_dead", ids, all, dry_run, progress, filters)

    def discard(
        self,
        ids: Ids | None = None,
        *,
        all: bool = False,
        dry_run: bool = False,
        progress: Progress | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Gives up on them, which frees the keys that they hold. Returns how many."""
        return self._apply("discard_dead", ids, all, dry_run, progress, filters)

    def _apply(
        self,
        action: str,
        ids: Ids | None,
        everything: bool,
        dry_run: bool,
        progress: Progress | None,
        filters: Filters,
    ) -> int:
        if not everything and ids is None and all(value is None for value in filters.values()):
            problem = "no dead letters are chosen by id, subscription or time"
            raise NeedsConsent(problem, "all", "choose every one")
        with self._access.session() as session:
            selection = _selection(session, ids, **filters)
            if action == "replay_dead" and ids is None and not filters.get("error_code"):
                # No filter has judged these, so they may not be meant for their subscription.
                selection["except_code"] = UNREADABLE_PAYLOAD
            total = int(session.row(_SQL["count"], **selection)["total"])
            if ids and not total:
                raise NotFound("no open dead letter has that id")
            if dry_run:
                return total
            if action == "replay_dead":
                session.spend("resends" if total <= 1 else "replays")
            return session.work_through(_SQL, action, progress, **selection)


def _selection(
    session: Session,
    ids: Ids | None,
    subscription: str | UUID | None = None,
    error_code: str | None = None,
    since: Moment | None = None,
    until: Moment | None = None,
    through: int | None = None,
) -> Row:
    numbers, event_ids = [], []
    for given in [ids] if isinstance(ids, str | int | UUID) else ids or ():
        if event_id := as_uuid(given):
            event_ids.append(event_id)
        elif (text := str(given).strip()).isdecimal() and len(text) < 19:
            numbers.append(int(text))
        else:
            raise InvalidInput(f"{given!r} is neither a dead letter's number nor an event id")
    return time_range(since, until) | {
        "ids": None if ids is None else numbers,
        "event_ids": event_ids,
        "numbers": numbers_in_view(session, session.subscription_number(subscription)),
        "error_code": error_code and error_code.strip(),
        "through": through,
        "except_code": None,
        "replayed": False,
    }
