-- All that a producer needs. It cannot read payloads or subscriptions, or change an event.
grant usage on schema outbox to shop;
grant insert, select (id, seq, type, tenant, idempotency_key) on outbox.events to shop;
grant execute on function
    outbox.emit(text, anycompatible, text, text, text, timestamptz, text, text, jsonb),
    outbox.emit(text, anycompatible, anyelement, text, text, timestamptz, text, text, jsonb),
    outbox.emit_many, outbox.new_id to shop;
