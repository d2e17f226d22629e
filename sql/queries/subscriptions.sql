-- `scope` is the one tenant that the caller may see, or null for all.

-- name: find
-- An operator's own subscription comes before its customers' of the same name. `owner` picks a customer's.
select id, number, url, secret, secret_is_text, old_secrets, options, client_key_ref, tenant, self_service, operator_limits
from outbox.subscriptions
where outbox.shows_subscription(%(scope)s, tenant, self_service) and (id = %(id)s or name = %(name)s)
order by id = %(id)s desc nulls last, self_service, tenant = %(owner)s desc nulls last limit 2;

-- name: list
with chosen as (
    select * from outbox.subscriptions
    where outbox.shows_subscription(%(scope)s, tenant, self_service)
      and (%(number)s::integer is null or number = %(number)s) and number > %(after)s
      and (%(search)s::text is null or strpos(lower(concat_ws(' ', id, name, tenant,
           outbox.without_credentials(url), array_to_string(event_types, ' '))), lower(%(search)s)) > 0)
    order by number limit %(limit)s
), running as materialized (select abilities from outbox.live_relays)
select s.id, outbox.kind(s.url) as kind, {columns}, array(select jsonb_object_keys(s.headers)) as header_names,
       array(select jsonb_object_keys(s.options)) as option_names,
       case when s.fault is not null then 'stopped'
            when s.auto_disabled_at is not null then 'disabled'
            when not s.active then 'paused'
            when unserved.reason is not null then 'stopped'
            when s.probe_at is not null then 'circuit open'
            when s.consecutive_failures > 0 then 'failing'
            else 'healthy' end as health,
       pace.concurrency, pace.reason as limited_by, case when s.held_until > now() then s.held_until end as held_until,
       coalesce(queue.count, 0) as pending,
       case when queue.oldest <= now() then date_part('epoch', now() - queue.oldest) end as oldest_due_seconds,
       (select count(*) from outbox.dead where subscription = s.number and open) as dead_letters,
       s.consecutive_failures, s.failing_since, s.probe_at as next_probe_at, s.auto_disabled_at,
       s.auto_disabled_reason, coalesce(s.fault, unserved.reason) as fault, s.operator_limits, s.created_at, s.number as cursor
from chosen s
left join lateral (
    select 'no running relay has ' || outbox.in_words(s.needs) as reason
    from running having s.active and not bool_or(s.needs <@ abilities)
) unserved on true
left join (
    -- One pass over the table is quickest for all of them, but a tenant's call reads only its own rows.
    select subscription, count(*), min(due) as oldest from outbox.pending
    where not held and %(number)s::integer is null and %(scope)s::text is null group by subscription
    union all
    select number, size.* from chosen, outbox.queue_size(number) size
    where %(number)s::integer is not null or %(scope)s::text is not null
) queue on queue.subscription = s.number
left join (
    select key::integer as number, sum((value ->> 0)::integer)::integer as concurrency, max(value ->> 1) as reason
    from outbox.live_relays r, jsonb_each(paces)
    where not exists (select from outbox.throttles where subscription = key::integer and relay <> r.id and until > now())
    group by key
) pace using (number)
order by s.number;

-- name: kind
select outbox.kind(lower(btrim(%(url)s::text, E' \t\r\n'))) as kind;

-- name: insert
insert into outbox.subscriptions ({columns})
select {columns} from jsonb_populate_record(null::outbox.subscriptions, %(row)s) returning number;

-- name: update
update outbox.subscriptions
set ({columns}) = (select {columns} from jsonb_populate_record(null::outbox.subscriptions, %(row)s))
where number = %(number)s;

-- name: act_for_tenant
set local outbox.for_tenant = 'on';

-- name: lock
select from outbox.subscriptions where number = %(number)s for no key update;

-- name: retire_secret
update outbox.subscriptions set old_secrets = (
    select coalesce(jsonb_agg(old), '[]')
    from jsonb_array_elements(old_secrets || jsonb_build_object('secret', %(old)s::text, 'until', now() + %(grace)s)) old
    where (old ->> 'until')::timestamptz > now() and %(grace)s > interval '0'
) where number = %(number)s;

-- name: set_certificate_grace
update outbox.subscriptions
set old_client = case when %(grace)s > interval '0' then old_client || jsonb_build_object('until', now() + %(grace)s) end
where number = %(number)s;

-- name: backfill_again
-- The table's trigger starts a backfill only when the number goes down.
insert into outbox.backfills (subscription, next_seq)
select number, starting_seq from outbox.subscriptions where number = %(number)s and starting_seq = %(starting_seq)s;

-- name: retry
with changed as (
    update outbox.subscriptions
    set probe_at = case when probe_at is not null then now() end, probes = 0,
        held_until = case when %(scope)s::text is not null then held_until end
    where number = %(number)s and (probe_at is not null or held_until is not null)
)
select outbox.hasten_retries(%(number)s::integer), outbox.ask_for_sweep();

-- name: unrouted
-- Filters aside, the unrouted events that will be this subscription's.
select coalesce(sum(count), 0)::bigint as count from (
    select tenant, type, count(*) from outbox.unrouted join outbox.events on seq = event_seq
    where seq >= %(starting_seq)s and (not %(self_service)s or outbox.shows_event(%(tenant)s, tenant, type, id))
    group by tenant, type offset 0
) kinds where %(cursor)s in (select outbox.candidates(coalesce(tenant, ''), type));

-- name: delete
delete from outbox.subscriptions where number = %(number)s;

-- name: numbers_to_check
select number from outbox.subscriptions where active or auto_disabled_at is not null;
