"""The table in which consumers record each event that they have acted on, in order."""

from psycopg.types.json import Json

TABLE = """
create table effects (
    place bigserial, consumer text, event_id uuid, tenant text, type text, key integer, n integer
)
"""
_INSERT = """
insert into effects (consumer, event_id, tenant, type, key, n)
select %s, event_id, tenant, type, key, n from json_populate_recordset(null::effects, %s)
"""


def record(conn, consumer, events):
    """`events` are pairs of an id and a payload. Await the result if `conn` is async."""
    rows = [payload | {"event_id": str(event_id)} for event_id, payload in events]
    return conn.execute(_INSERT, [consumer, Json(rows)])
