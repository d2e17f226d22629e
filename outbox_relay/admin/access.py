"""Connections for the operations, with the tenant that they are confined to."""

import copy
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, Self, TypeAlias, TypeVar
from uuid import UUID

import psycopg
from psycopg.errors import LockNotAvailable
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_random

from outbox_relay.admin.arguments import as_uuid
from outbox_relay.db.blockers import lasting_holders
from outbox_relay.db.connections import connect, describe
from outbox_relay.db.executor import Executor
from outbox_relay.db.queries import load_queries
from outbox_relay.db.schema import schema_through
from outbox_relay.drivers.borrowing import borrowed, require_blocking
from outbox_relay.errors import InvalidInput, NotFound, OutboxError, RateLimited
from outbox_relay.settings import Settings
from outbox_relay.subscriptions.keyring import Keyring
from outbox_relay.values.labels import Label, label_text

Row: TypeAlias = dict[str, Any]
Progress: TypeAlias = Callable[[int, int | None], None]  # done so far, and the total if known
T = TypeVar("T")
_CALLS_A_MINUTE = {"tests": 20, "resends": 120, "replays": 10, "backfills": 10}  # of one tenant
_GAPS = {calls: timedelta(minutes=1) / most for calls, most in _CALLS_A_MINUTE.items()}
_EVENTS_A_CALL = 5000
_SENDING_AGAIN = ("replay_events", "replay_dead", "recover")
_SLICE_OF_A_TENANT = 200  # others' routing waits for each slice
PATIENCE_SECONDS = 60  # with a lock that an operation keeps giving way to


class Session:
    """On a connection of its own, or else in an application's transaction."""

    def __init__(
        self, executor: Executor, own: psycopg.Connection[Any] | None, scope: str | None
    ) -> None:
        self.executor, self._own, self._scope = executor, own, scope
        self.transaction = executor.transaction

    @property
    def is_borrowed(self) -> bool:
        return self._own is None

    @property
    def is_for_tenant(self) -> bool:
        return self._scope is not None

    @property
    def conn(self) -> psycopg.Connection[Any]:
        assert self._own, "see Access.require_own_connection"
        return self._own

    def as_tenant(self, tenant: str) -> "Session":
        """A narrower view; never a wider one."""
        if self._scope not in (None, tenant):
            raise InvalidInput("a tenant cannot act for another")
        return Session(self.executor, self._own, tenant)

    def rows(self, query: Any, **parameters: Any) -> list[Any]:
        """Dicts, which the caller knows as one of the types in records.py."""
        return self.executor.rows(query, **parameters | {"scope": self._scope})

    def row(self, query: Any, **parameters: Any) -> Any:
        return self.rows(query, **parameters)[0]

    def search(self, query: str, **parameters: Any) -> list[Any]:
        """For a query over history, which needs the planner's settings changed."""
        with self.transaction():
            self.rows(load_queries("borrowing")["for_searching"])
            return self.rows(query, **parameters)

    def call(self, name: str, *parameters: Any) -> Sequence[Any]:
        """One of the statements that are shared with the relay."""
        query = re.sub(r"\$(\d+)", r"%(p\1)s", load_queries("relay")[name])
        named = {f"p{place}": value for place, value in enumerate(parameters, 1)}
        return [[*row.values()] for row in self.patiently(partial(self.rows, query, **named))]

    def patiently(self, work: Callable[[], T]) -> T:
        """For a procedure that gives way to other locks while it holds one of the outbox's."""
        if self.is_borrowed:
            return work()
        retrying = Retrying(
            retry=retry_if_exception_type(LockNotAvailable),
            wait=wait_random(1, 2),
            stop=stop_after_delay(PATIENCE_SECONDS),
            reraise=True,
        )
        try:
            return retrying(work)
        except LockNotAvailable:
            # Who else uses the database is not a tenant's business.
            holders = lasting_holders(self.conn) if self._scope is None else []
            problem = "another transaction's lock is in the way; try again when it has ended"
            raise OutboxError("; ".join([problem, *map(str, holders)])) from None

    def spend(self, calls: str) -> None:
        """Counts a call against its tenant's allowance, on every process alike."""
        queries, terms = load_queries("tenants"), {"action": calls, "gap": _GAPS[calls]}
        if self.is_for_tenant and not self.rows(queries["spend"], **terms):
            seconds = self.row(queries["wait"], **terms)["seconds"] or 0
            raise RateLimited(calls, max(1, math.ceil(seconds)))

    def charge(self, calls: str, events: int) -> None:
        """A call that sends many events counts as several, which the next has to wait for."""
        if self.is_for_tenant and (more := events // _EVENTS_A_CALL):
            self.rows(load_queries("tenants")["charge"], action=calls, more=more * _GAPS[calls])

    def find_subscription(self, reference: str | UUID, owner: str | None = None) -> Row:
        """By id or by name. `owner` decides between customers who have the same name."""
        wanted_id, query = as_uuid(reference), load_queries("subscriptions")["find"]
        found: list[Row] = self.rows(query, id=wanted_id, name=str(reference), owner=owner)
        if not found:
            raise NotFound(f"no subscription has the name or id {str(reference)!r}")
        first = found[0]
        first["is_named"] = first["id"] == wanted_id or (owner and first["tenant"] == owner)
        if not first["is_named"] and [
            s for s in found[1:] if s["self_service"] == first["self_service"]
        ]:
            raise InvalidInput(f"several tenants have a subscription {reference!r}; give its id")
        return first

    def find_for_change(self, reference: str | UUID, owner: str | None) -> Row:
        """A bare name that is meant for an operator's subscription must not hit a customer's."""
        found = self.find_subscription(reference, owner)
        if self._scope is None and found["self_service"] and not found["is_named"]:
            raise InvalidInput(
                f"the subscription {str(reference)!r} is a customer's; give its id, or its tenant"
            )
        return found

    def subscription_number(self, reference: str | UUID | None) -> int | None:
        return None if reference is None else int(self.find_subscription(reference)["number"])

    def work_through(
        self, queries: dict[str, str], action: str, progress: Progress | None, **parameters: Any
    ) -> int:
        """Applies `action` to a selection as it stands now, a slice a transaction."""
        counted = self.row(queries["count"], **parameters)
        if action in _SENDING_AGAIN:
            self.charge("replays", counted["total"])
        after = seen = done = 0
        while members := self.row(queries["slice"], **parameters, **counted, after=after)["slice"]:
            done += self.apply(queries, action, members, **parameters)
            after, seen = members[-1], seen + len(members)
            if progress:
                progress(seen, counted["total"])
        return done

    def apply(
        self, queries: dict[str, str], action: str, members: list[int], **parameters: Any
    ) -> int:
        """An application's transaction must not hold the queue's locks, so it leaves an errand.

        So does a recovery, since errands are what holds its subscription until all is queued.
        """
        if self.is_borrowed or action == "recover":
            query = load_queries("borrowing")["add_errand"]
            parameters = {"number": None, "new_ids": None, **parameters, "operation": action}
        else:
            query = queries[action]
        done, most = 0, _SLICE_OF_A_TENANT if self.is_for_tenant else len(members)
        while members:
            result = self.patiently(partial(self.row, query, **parameters, slice=members[:most]))
            done, members = done + result["done"], (result.get("rest") or []) + members[most:]
        return done


class Access:
    def __init__(self, settings: Settings, tx: object = None) -> None:
        if tx is not None:
            require_blocking(tx)
        self.settings, self._tx = settings, tx
        self.scope: str | None = None
        self.connect: Callable[[str], AbstractContextManager[psycopg.Connection[Any]]] = connect

    def open_transaction(self) -> object:
        """The application's, if the next operation is to run in that."""
        return self._tx

    def database_url(self) -> str:
        return self.settings.database_url

    def narrowed_to(self, tenant: Label) -> Self:
        narrow = copy.copy(self)
        narrow.scope = label_text("tenant", tenant)
        if narrow.scope == "*":
            raise InvalidInput('the tenant "*" is reserved')
        if self.scope not in (None, narrow.scope):
            raise InvalidInput("a tenant cannot act for another")
        return narrow

    def require_all_tenants(self, operation: str) -> None:
        if self.scope is not None:
            raise InvalidInput(f"{operation} is not available to one tenant")

    def require_one_tenant(self, operation: str) -> None:
        if self.scope is None:
            raise InvalidInput(f"{operation} needs the Admin of one tenant")

    def require_own_connection(self, operation: str) -> None:
        self.require_all_tenants(operation)
        if self.open_transaction() is not None:
            raise InvalidInput(f"{operation} cannot run inside an application's transaction")

    def spend_for_good(self, session: Session, calls: str) -> None:
        """For what a rollback cannot undo. In an application's transaction it would refund it."""
        if session.is_borrowed and self.scope is not None and (url := self.database_url()):
            with connect(url) as conn:
                Session(Executor(conn), conn, self.scope).spend(calls)
        else:
            session.spend(calls)

    @cached_property
    def keyring(self) -> Keyring:
        return Keyring(self.settings.encryption_keys())

    @contextmanager
    def session(self, check_schema: bool = True) -> Iterator[Session]:
        try:
            with ExitStack() as stack:
                if (tx := self.open_transaction()) is None:
                    conn = stack.enter_context(self.connect(self.database_url()))
                    session = Session(Executor(conn), conn, self.scope)
                else:
                    session = Session(stack.enter_context(borrowed(tx)), None, self.scope)
                if check_schema:
                    schema_through(session.executor).require_usable()
                yield session
        except psycopg.errors.UniqueViolation as error:
            if "subscriptions_name" not in describe(error):
                raise
            raise InvalidInput("a subscription with that name already exists") from None
        except (psycopg.errors.CheckViolation, psycopg.DataError) as error:
            raise InvalidInput(describe(error)) from None
        except UnicodeEncodeError:
            raise InvalidInput("the input holds text that is not valid UTF-8") from None
