"""A made-up migration to the next schema version, which only adds, so this release can use it."""

import re

from tests.support.outbox import ROOT

# A caller in PL/pgSQL must give every result a variable, so it changes with what it calls.
_CALLS_WITH_RESULTS = r"(call outbox\.(?:poll|settle)\(.*)\);"
_GROWING_TYPES = ("poll_request", "outcome")
_GROWING_RESULTS = ("poll", "settle", "settle_and_poll")
_LOCK = """
select outbox.lock_patiently(
    '{outbox.events, outbox.pending, outbox.subscriptions, outbox.relays, outbox.migrations,
      outbox.unrouted, outbox.routes, outbox.backfills}', clock_timestamp() + '1 minute'
)"""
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
    with conn.transaction():
        (version,) = conn.execute("select version + 1 from outbox.installed()").fetchone()
        added = f"added_in_{version}"
        routines = conn.execute(_ROUTINES).fetchall()
        conn.execute((ROOT / "sql/migrations/0002/00_locking.sql").read_text())
        conn.execute(_LOCK)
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
            source = re.sub(_CALLS_WITH_RESULTS, rf"\1, {added});", source)
            conn.execute(source)
        conn.execute("drop routine outbox.outwait, outbox.lock_patiently")
        conn.execute(
            "insert into outbox.migrations (version, oldest_release) values (%s, '0.2.0')",
            [version],
        )
