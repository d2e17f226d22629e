-- What runs in the caller's transaction. Text in and text out, so that a connection's own
-- codecs have no say.

-- name: emit
select outbox.emit($1::text, $2::text, $3::text, $4::text, $5::text, $6::text::timestamptz, $7::text, $8::text)::text;

-- name: emit_with_metadata
-- Apart, so that the others also work on schema version 1.
select outbox.emit($1::text, $2::text, $3::text, $4::text, $5::text, $6::text::timestamptz,
                   metadata => $7::text::jsonb, traceparent => $8::text, tracestate => $9::text)::text;

-- name: emit_many_with_metadata
-- This fails on version 1, which would drop the metadata.
select array_to_string(outbox.emit_many($1::text::json, $2::text, $3::text), ' ') where null::outbox.metadata is null;

-- name: cancel
select outbox.cancel($1::text::uuid)::text;

-- name: reschedule
select outbox.reschedule($1::text::uuid, $2::text::timestamptz)::text;

-- name: emit_many
select array_to_string(outbox.emit_many($1::text::json, $2::text, $3::text), ' ');

-- name: receive
with added as (
    insert into outbox.inbox (consumer, message_id) values ($1::text, $2::text)
    on conflict do nothing returning 1
)
select count(*)::text from added;

-- name: nothing
select;
