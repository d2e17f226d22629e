"""Stores contract events and versions, and emits each in the transaction that stores it."""

from datetime import UTC, datetime

from psycopg.rows import dict_row
from psycopg.types.json import Jsonb

from outbox_relay import emit_in_tx

TABLES = """
create table contract_events (
    seq bigserial, event_id text primary key, contract_id text, ledger bigint,
    event_name text, decoded_value jsonb, tx_hash text
);
create table contract_versions (
    contract_id text, version integer, wasm_hash text, functions text[],
    primary key (contract_id, version)
)
"""


def index_event(conn, event):
    """Reading a ledger twice stores and emits nothing new."""
    with conn.transaction(), conn.cursor(row_factory=dict_row) as cursor:
        cursor.execute(
            """
            insert into contract_events
                (event_id, contract_id, ledger, event_name, decoded_value, tx_hash)
            values (%(event_id)s, %(contract_id)s, %(ledger)s, %(event_name)s,
                    %(decoded_value)s, %(tx_hash)s)
            on conflict do nothing
            returning event_id, contract_id, ledger, event_name, decoded_value, tx_hash
            """,
            event | {"decoded_value": Jsonb(event["decoded_value"])},
        )
        if row := cursor.fetchone():
            emit_in_tx(conn, "contract.event", row, key=row["contract_id"])


def observe_code(conn, contract_id, wasm_hash, functions):
    with conn.transaction():
        version, previous_hash, previous_functions = conn.execute(
            "select version + 1, wasm_hash, functions from contract_versions "
            "where contract_id = %s order by version desc limit 1",
            [contract_id],
        ).fetchone() or (1, None, [])
        if wasm_hash == previous_hash:
            return
        conn.execute(
            "insert into contract_versions values (%s, %s, %s, %s)",
            [contract_id, version, wasm_hash, functions],
        )
        if version == 1:
            return  # a first sighting is no upgrade
        removed = sorted(set(previous_functions) - set(functions))
        upgrade = {
            "type": "contract.upgraded",
            "contract_id": contract_id,
            "version": version,
            "wasm_hash": wasm_hash,
            "previous_wasm_hash": previous_hash,
            "breaking": bool(removed),
            "diff": {"added": sorted(set(functions) - set(previous_functions)), "removed": removed},
            "observed_at": datetime.now(UTC),
        }
        emit_in_tx(conn, "contract.upgraded", upgrade, key=contract_id)
