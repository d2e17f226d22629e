"""A made-up migration to the next schema version, which only adds, so this release can use it."""

from outbox_relay import migration_statements

_GROWING_TYPES = ("poll_request", "outcome")
_GROWING_RESULTS = ("poll", "settle")
_ROUTINES = """
select proname, pg_get_functiondef(oid) from pg_proc
where pronamespace = 'outbox'::regnamespace order by oid
"""
_FIELDS = """
select string_agg(attname || ' ' || format_type(atttypid, atttypmod), ', ' order by attnum)
from pg_attribute where attrelid = %s::regclass
"""


def migrate_to_next_version(conn):
    """Adds columns, fields and results, and replaces every routine, as a real migration does."""
    *first_locks, producers_lock, tidy_up = [
        statement for statement in migration_statements(1, 2) if "lock_patiently" in statement
    ]
    with conn.transaction():
        (version,) = conn.execute("select version + 1 from outbox.installed()").fetchone()
        added = f"added_in_{version}"
        routines = conn.execute(_ROUTINES).fetchall()
        for statement in first_locks:
            conn.execute(statement)
        for table in ("pending", "subscriptions"):
            conn.execute(f"alter table outbox.{table} add {added} integer not null default 0")
        for name in _GROWING_TYPES:
            (fields,) = conn.execute(_FIELDS, [f"outbox.{name}"]).fetchone()
            conn.execute(f"drop type outbox.{name} cascade")
            conn.execute(f"create type outbox.{name} as ({fields}, {added} integer)")
        for name, source in routines:
            if name in _GROWING_RESULTS:
                conn.execute(f"drop procedure outbox.{name}")
                head, body = source.split(")\n LANGUAGE", 1)
                source = f"{head}, inout {added} integer = 0) language{body}"
            conn.execute(source)
        conn.execute(producers_lock)
        conn.execute(tidy_up)
        conn.execute(
            "insert into outbox.migrations (version, oldest_release) values (%s, '0.2.0')",
            [version],
        )
