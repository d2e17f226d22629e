"""Handlers that take a SQLAlchemy session, from the application's own sessionmaker."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

from sqlalchemy import Connection, Engine, event
from sqlalchemy.exc import InvalidRequestError, UnboundExecutionError
from sqlalchemy.orm import Session

from outbox_relay.destinations.handler.run import Run
from outbox_relay.destinations.handler.runner import Runner, identity, in_thread
from outbox_relay.drivers.sqlalchemy import write_bind
from outbox_relay.errors import InvalidInput, NotInTransaction
from outbox_relay.handlers.definition import Handler

_SECOND_ENGINE = (
    "a handler's session cannot use a second engine or connection, whose changes would not commit "
    "with the acknowledgement"
)


class Sessions(Runner):
    async def run(self, run: Run) -> None:
        if not run.handler.is_async:
            await in_thread(_run_blocking, run)
            return
        session = run.handler.session()
        await around_async(session, partial(_transaction, run), partial(run.call_async, session))

    async def identify(self, handler: Handler) -> Any:
        try:
            if handler.is_async:
                return await handler.session().run_sync(_identify)
            return await in_thread(_identify, handler.session())
        except NotInTransaction as error:
            raise InvalidInput(f"the handler {handler.name}: {error}") from None


def _identify(session: Session) -> Any:
    with _engine_of(session).connect() as conn:
        return identity(conn)


def _engine_of(session: Session) -> Engine:
    return write_bind(session).engine


def _run_blocking(run: Run) -> None:
    with _transaction(run, session := run.handler.session()):
        run.call(session)


async def around_async(session: Any, blocking: Callable[[Session], Any], work: Any) -> None:
    """Awaits `work()` inside a context manager that is written for the blocking session."""
    stack = ExitStack()
    await session.run_sync(lambda inner: stack.enter_context(blocking(inner)))
    try:
        await work()
    except BaseException as error:
        failure = type(error), error, error.__traceback__
        await session.run_sync(lambda _: stack.__exit__(*failure))
        raise
    await session.run_sync(lambda _: stack.close())


@contextmanager
def _transaction(run: Run, session: Session) -> Iterator[None]:
    engine = _engine_of(session)
    with engine.connect() as conn:
        try:
            with conn.begin(), run.fenced(conn), joined(session, conn, engine):
                event.listen(conn, "begin", _refuse_another)
                yield
        except BaseException as error:
            if run.note_failure(error, conn.invalidated):
                conn.invalidate()
            raise


@contextmanager
def joined(session: Session, conn: Connection, engine: Engine | None = None) -> Iterator[None]:
    """Has the session work in a savepoint on `conn`, so that its own commits are not final.

    With `engine`, it is refused any other, which would commit by itself.
    """
    usual_bind = session.get_bind

    def get_bind(*args: Any, **kwargs: Any) -> Connection:
        with suppress(UnboundExecutionError):  # it has only `binds`, and this is for none of those
            if engine and usual_bind(*args, **kwargs).engine.pool is not engine.pool:
                raise InvalidRequestError(_SECOND_ENGINE)
        return conn

    @event.listens_for(session, "after_begin")
    def refuse_others(_: Session, __: object, begun: Connection) -> None:
        if begun is not conn:  # it was asked for by name, past `get_bind`
            begun.invalidate()
            raise InvalidRequestError(_SECOND_ENGINE)

    vars(session).update(get_bind=get_bind, join_transaction_mode="create_savepoint")
    with session:
        yield
        session.commit()


def _refuse_another(_: Connection) -> NoReturn:
    raise InvalidRequestError("the handler has ended its transaction, and cannot begin another")
