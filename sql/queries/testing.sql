-- name: reset
-- Not TRUNCATE, which would wait for every open transaction that has touched these tables.
delete from outbox.subscriptions;
delete from outbox.unrouted;
delete from outbox.pending;
delete from outbox.attempt_log;
delete from outbox.dead;
delete from outbox.unsent;
delete from outbox.hidden;
delete from outbox.erased_keys;
delete from outbox.receipts;
delete from outbox.retimed;
delete from outbox.errands;
delete from outbox.holds;
delete from outbox.general_pause;
delete from outbox.event_types;
delete from outbox.events;
delete from outbox.backfills;
delete from outbox.removals;
delete from outbox.former_subscriptions;
delete from outbox.passes;
delete from outbox.submissions;
delete from outbox.allowances;
delete from outbox.throttles;
delete from outbox.tallies;
delete from outbox.known_keys;
delete from outbox.inbox;

-- name: emitted
-- A row that is visible while its transaction is in progress is the reader's own.
select coalesce(json_agg(json_build_array(
    id, type, key, tenant, created_at, payload::text, metadata, deliver_at
) order by seq), '[]')::text
from outbox.events
where created_at >= $1::text::timestamptz or case when age(xmin) <= 0 then
    pg_xact_status((pg_current_xact_id_if_assigned()::text::bigint - age(xmin))::text::xid8) = 'in progress' end;

-- name: now
select to_json(clock_timestamp()) #>> '{}';

-- name: handlers_of
-- Which of the handlers get which of the events: by what their code declares, or else by their rows.
with event as (
    select * from outbox.events where id in (select value::uuid from json_array_elements_text($1::text::json))
), handler as (
    select h.place, h.name, s.*
    from rows from (json_to_recordset($2::text::json) as (name text, declared jsonb)) with ordinality h (name, declared, place),
    lateral (
        select event_types, filter, tenant
        from jsonb_populate_record(null::outbox.subscriptions, '{"tenant": "*"}' || h.declared) where h.declared is not null
        union all
        select event_types, filter, tenant from outbox.subscriptions
        where h.declared is null and url = 'handler:' || h.name and active
    ) s
)
select coalesce(json_agg(json_build_array(name, id) order by seq, place), '[]')::text from (
    select distinct h.name, h.place, e.id, e.seq from event e, handler h
    where coalesce(h.event_types, '{*}') && outbox.patterns(e.type) collate "default" and outbox.fits_tenant(h.tenant, e.tenant)
      and (h.filter is null or e.payload::jsonb @> h.filter) and ($3::text::boolean or (e.deliver_at > clock_timestamp()) is not true)
) pairs;
