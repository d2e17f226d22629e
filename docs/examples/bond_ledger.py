"""Stores an identity's new state, and emits what the change from the old one means."""

from dataclasses import asdict, dataclass, field

from psycopg.types.json import Jsonb

from outbox_relay import NewEvent, emit_many_in_tx

TABLE = "create table identities (address text primary key, state jsonb not null)"


@dataclass
class State:
    active: bool = False
    amount: int = 0
    attestations: list[str] = field(default_factory=list)
    score: int = 0


def changes(address, old, new):
    bond = {"address": address, "amount": str(new.amount), "previousAmount": str(old.amount)}
    if new.active and not old.active:
        yield "bond.created", bond
    if new.active and old.active and new.amount < old.amount:
        yield "bond.slashed", bond
    if not new.active and new.amount == 0 and (old.active or old.amount):
        yield "bond.withdrawn", bond
    # These payloads are lists, so a long one goes out in chunks.
    for event_type, more, fewer in (("added", new, old), ("revoked", old, new)):
        if ids := sorted(set(more.attestations) - set(fewer.attestations)):
            yield f"attestation.{event_type}", [{"address": address, "id": id} for id in ids]
    if new.score != old.score:
        yield "score.updated", {"address": address, "score": new.score, "previous": old.score}


def save(conn, address, new):
    with conn.transaction():
        conn.execute("insert into identities values (%s, '{}') on conflict do nothing", [address])
        lock = "select state from identities where address = %s for update"
        old = State(**conn.execute(lock, [address]).fetchone()[0])
        store = "update identities set state = %s where address = %s"
        conn.execute(store, [Jsonb(asdict(new)), address])
        events = [NewEvent(name, data, key=address) for name, data in changes(address, old, new)]
        emit_many_in_tx(conn, events)


def subscribe(admin, url, *, secret, ca_pem, pin, client_cert_pem, client_key_ref):
    return admin.subscriptions.add(
        url,
        secret=secret,
        event_types=["bond.*", "attestation.*", "score.updated"],
        envelope="event",
        body_signature="hex",
        max_attempts=3,
        timeout="5s",
        rate_limit=10,
        retry_client_errors=False,
        ca_pem=ca_pem,
        pinned_cert_sha256=[pin],
        client_cert_pem=client_cert_pem,
        client_key_ref=client_key_ref,
    )
