"""One line for each failure that is not a bug."""

from outbox_relay.errors import NeedsConsent, OutboxError


def explain(error: BaseException) -> str | None:
    import psycopg

    from outbox_relay.db.connections import describe

    if isinstance(error, BaseExceptionGroup):
        return explain(error.exceptions[0])
    if isinstance(error, NeedsConsent):
        return error.worded("use --{}")
    if isinstance(error, OutboxError):
        return str(error)
    if isinstance(error, psycopg.OperationalError) and not error.sqlstate:
        return f"cannot reach the database in OUTBOX_DATABASE_URL: {describe(error)}"
    if isinstance(error, psycopg.Error):
        return f"the database refused: {describe(error)}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return None
