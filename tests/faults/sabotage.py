"""Ways to take one safeguard away, which show that the fault run can find its absence.

Where the safeguard guards a race, the race is widened too, so that a short run hits it.
"""

# Each rewrites functions: (function, its text, the replacement).
SABOTAGE = {
    "fencing": [
        ("add_receipts", "added < cardinality(seqs)", "false"),
        ("lease", "+ request.lease", "+ request.lease / 8"),
    ],
    "order lock": [
        ("lock_lanes", "perform pg_advisory_xact_lock_shared(1869968482, 2)", "null"),
        ("enqueue", "order by event_seq;", "order by event_seq; perform pg_sleep(0.1);"),
    ],
    "successor lock": [
        ("finish", "limit 1 for update) next", "limit 1) next"),
        (
            "finish",
            "with next as (",
            "perform pg_sleep(0.7) from outbox.pending "
            "where ctid = any(successors) and lease is not null limit 1; with next as (",
        ),
    ],
    "versions": [("new_version", "uuid_hash(gen_random_uuid())", "1")],
    "inbox": [],  # the receivers leave it out
}


def apply_sabotage(conn, name):
    for function, text, replacement in SABOTAGE[name]:
        query = "select pg_get_functiondef(%s::regproc)"
        (source,) = conn.execute(query, [f"outbox.{function}"]).fetchone()
        assert text in source, f"outbox.{function} has changed, and this sabotage must follow"
        conn.execute(source.replace(text, replacement))
