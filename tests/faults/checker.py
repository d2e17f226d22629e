"""Compares the producers' committed rows with the consumers' effects.

It shares no rule with the product: who is owed what comes from the run's own records.
"""

from tests.faults.actors.consumers import PUBLISHED

_TABLES = """
create temporary table consumers (name text, tenant text, types text[], self_service boolean)
    on commit drop;
create temporary table taken_back (event_id uuid primary key) on commit drop
"""
_MAY_SEE = """
(c.tenant is not distinct from '*' or c.tenant is not distinct from e.tenant)
and (e.type = any(%(published)s) or not c.self_service)
"""
_OWED = f"""
select c.name, e.event_id from produced e, consumers c
where {_MAY_SEE} and (c.types is null or e.type = any(c.types))
"""
# An event can be delivered, and then be taken back by a failover. Its key's numbers come again.
_LASTING = """
(select * from effects e
 where not exists (select from taken_back where event_id = e.event_id)) lasting
"""
_CHECKS = {
    "lost": f"{_OWED} except select consumer, event_id from effects",
    "phantom": f"select consumer, event_id from {_LASTING} except {_OWED}",
    "twice": "select from effects group by consumer, event_id having count(*) > 1",
    "out of order": f"""
        select from (
            select n, lag(n) over (partition by consumer, tenant, key order by place) as previous
            from {_LASTING} where key is not null
        ) pairs where n < previous
    """,
    "misdelivered": f"""
        select from effects e join consumers c on c.name = e.consumer where not ({_MAY_SEE})
    """,
}


def check(conn, consumers, taken_back):
    """How many effects are wrong in each way. `taken_back` are the ids that failovers lost."""
    with conn.transaction():
        conn.execute(_TABLES)
        conn.cursor().executemany(
            "insert into consumers values (%s, %s, %s, %s)",
            [(c.name, c.tenant, c.types, c.self_service) for c in consumers],
        )
        conn.execute("insert into taken_back select unnest(%s::uuid[])", [list(taken_back)])
        return {name: _count(conn, query) for name, query in _CHECKS.items()}


def _count(conn, query):
    counting = f"select count(*) from ({query}) wrong"
    return conn.execute(counting, {"published": list(PUBLISHED)}).fetchone()[0]


def copy_effects(source, target):
    """Places are compared only within one consumer, so those of two databases can be mixed."""
    with (
        source.cursor().copy("copy effects to stdout") as reading,
        target.cursor().copy("copy effects from stdin") as writing,
    ):
        for block in reading:
            writing.write(block)
