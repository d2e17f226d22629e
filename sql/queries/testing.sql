-- name: reset
-- Not TRUNCATE, which would wait for every open transaction that has touched these tables.
delete from outbox.subscriptions;
delete from outbox.unrouted;
delete from outbox.pending;
delete from outbox.attempt_log;
delete from outbox.dead;
delete from outbox.unsent;
delete from outbox.hidden;
delete from outbox.event_types;
delete from outbox.events;
delete from outbox.backfills;
delete from outbox.removals;
delete from outbox.throttles;
delete from outbox.tallies;
delete from outbox.known_keys;
delete from outbox.inbox;

-- name: emitted
-- A row that is visible while its transaction is in progress is the reader's own.
select coalesce(json_agg(json_build_array(id, type, key, tenant, created_at, payload::text) order by seq), '[]')::text
from outbox.events
where $1::text = 'committed' or case when age(xmin) <= 0 then
    pg_xact_status((pg_current_xact_id_if_assigned()::text::bigint - age(xmin))::text::xid8) = 'in progress' end;
