"""Compares the producers' committed rows with the receivers' effects."""

EXPECTED = """
select consumer, event_id from produced left join outbox.events e on e.id = event_id,
unnest(case when e.type = 'to.webhook' then '{single}'
            else '{single,batched,handler}' end::text[]) consumer
"""
CHECKS = {
    "lost": f"{EXPECTED} except select consumer, event_id from effects",
    "phantom": f"select consumer, event_id from effects except {EXPECTED}",
    "twice": "select from effects group by consumer, event_id having count(*) > 1",
    "out of order": """
        select from (
            select n, lag(n) over (partition by consumer, key order by place) as previous
            from effects where key is not null
        ) pairs where n < previous
    """,
}


def check(conn):
    """How many effects are wrong in each way."""
    return {
        name: conn.execute(f"select count(*) from ({query}) wrong").fetchone()[0]
        for name, query in CHECKS.items()
    }
