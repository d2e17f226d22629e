-- name: lock
select pg_advisory_xact_lock(1869968482, 6);

-- name: subscriptions
select to_jsonb(s) as row from outbox.subscriptions s where name = any(%(names)s::text[]) or applied order by number;

-- name: tidied
-- As the table would hold it, so that only real differences show.
select to_jsonb(outbox.tidy_subscription(jsonb_populate_record(null::outbox.subscriptions, %(row)s))) as row;

-- name: mark_subscription
update outbox.subscriptions set applied = true where id = %(id)s;

-- name: event_types
select name, description, schema, example, applied, provisional from outbox.event_types order by name;

-- name: mark_event_type
update outbox.event_types set applied = true where name = %(name)s;
