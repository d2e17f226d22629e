-- `scope` is the one tenant that the caller may see, or null for all.

-- name: find
-- An operator's own subscription comes before its customers' of the same name, unless `owner` picks one of those.
select id, number, name, url, secret, signing, secret_is_text, old_secrets, headers, options, oauth2, client_key_ref, tenant,
       self_service, operator_limits, auto_disabled_at, applied, paused_with_all
from outbox.subscriptions
where outbox.shows_subscription(%(scope)s, tenant, self_service) and (id = %(id)s or name = %(name)s)
order by id = %(id)s desc nulls last, (self_service and tenant = %(owner)s) is true desc, self_service,
         tenant = %(owner)s desc nulls last limit 2;

-- name: selection
-- With their health. A tenant is not told what is wrong with the installation.
with running as materialized (select abilities from outbox.live_relays)
select s.*, state.health,
       case when %(scope)s::text is null then stop.reason
            when stop.reason is not null then 'sending is delayed on our side' end as why_stopped
from outbox.subscriptions s,
lateral (
    select case when s.active then outbox.why_stopped(s.fault, s.needs, count(*), bool_or(s.needs <@ abilities)) else s.fault end
    from running
) stop (reason),
lateral (
    select case when stop.reason is not null then 'stopped'
                when s.auto_disabled_at is not null then 'disabled'
                when not s.active then 'paused'
                when s.probe_at is not null then 'circuit open'
                when s.consecutive_failures > 0 then 'failing'
                else 'healthy' end
) state (health)
where outbox.shows_subscription(%(scope)s, tenant, self_service) and (%(number)s::integer is null or number = %(number)s)
  and (%(tenant)s::text is null or tenant = %(tenant)s) and (%(health)s::text is null or state.health = %(health)s)
  and (%(search)s::text is null or strpos(lower(concat_ws(' ', id, name, description, tenant,
       outbox.without_credentials(url), array_to_string(event_types, ' '))), lower(%(search)s)) > 0);

-- name: count
select count(*) from ({selection}) chosen;

-- name: list
with chosen as (
    select * from ({selection}) fitting where number > %(after)s and (%(before)s::bigint is null or number < %(before)s)
    order by case when %(before)s::bigint is null then number else -number end limit %(limit)s
), unrouted as materialized (
    -- Only the oldest, or a stopped relay's backlog would make this slow. Filters are not tried.
    select subscription, seqs from (
        select tenant, type, array_agg(seq order by seq) as seqs
        from (select event_seq from outbox.unrouted where %(scope)s::text is null order by event_seq limit 2000) oldest,
        lateral (select seq, tenant, type from outbox.events where seq = event_seq offset 0) e group by tenant, type
    ) kinds, lateral (select distinct * from outbox.candidates(coalesce(tenant, ''), type)) c (subscription)
)
select s.id, outbox.kind(s.url) as kind, {columns}, array(select jsonb_object_keys(s.headers)) as header_names,
       array(select jsonb_object_keys(s.options)) as option_names, s.public_key,
       array(select (old ->> 'until')::timestamptz from jsonb_array_elements(s.old_secrets) old
             where (old ->> 'until')::timestamptz > now()) as old_secrets_until,
       s.health, pace.concurrency, pace.reason as limited_by,
       (select held_until from outbox.hold_of(s.number) where held_until > now()) as held_until,
       coalesce(queue.count, 0) as pending, coalesce(waiting.count, 0) as unrouted,
       case when queue.oldest <= now() then date_part('epoch', now() - queue.oldest) end as oldest_due_seconds,
       (select count(*) from outbox.dead where subscription = s.number and open) as dead_letters,
       s.consecutive_failures, s.last_error, s.failing_since, s.probe_at as next_probe_at, s.auto_disabled_at,
       s.auto_disabled_reason, s.why_stopped as fault, s.operator_limits, s.created_at, s.number as cursor
from chosen s
left join (
    -- One pass over the table is quickest for all of them, but a tenant's call reads only its own rows.
    select subscription, count(*), min(due) as oldest from outbox.pending
    where not held and %(number)s::integer is null and %(scope)s::text is null group by subscription
    union all
    select number, size.* from chosen, outbox.queue_size(number) size
    where %(number)s::integer is not null or %(scope)s::text is not null
) queue on queue.subscription = s.number
left join (
    select number, sum(cardinality(seqs) - width_bucket(starting_seq - 1, seqs)) as count
    from unrouted join chosen on number = subscription group by number
) waiting using (number)
left join (
    select key::integer as number, sum((value ->> 0)::integer)::integer as concurrency, max(value ->> 1) as reason
    from outbox.live_relays r, jsonb_each(paces)
    where not exists (select from outbox.throttles where subscription = key::integer and relay <> r.id and until > now())
    group by key
) pace using (number)
order by s.number;

-- name: worst_first
-- Each row also has the totals of all.
select id, name, tenant, url, health, concurrency, limited_by, held_until, pending, unrouted, oldest_due_seconds, dead_letters,
       consecutive_failures, last_error, auto_disabled_reason, fault,
       case when row_number() over worst = 1 then json_build_object(
           'backlog', sum(pending) over (), 'dead_letters', sum(dead_letters) over (), 'subscription_count', count(*) over (),
           'troubled_count', count(*) filter (where health <> 'healthy' or dead_letters > 0) over (),
           'oldest_due_seconds', max(oldest_due_seconds) filter (where active) over ()
       ) end as totals
from ({list}) listed
window worst as (order by array_position(%(worst_first)s::text[], health), dead_letters desc, pending desc, cursor)
order by row_number() over worst limit %(most)s;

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
    from jsonb_array_elements(old_secrets || jsonb_build_object(
        'secret', %(old)s::text, 'signing', signing, 'until', now() + %(grace)s
    )) old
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
    update outbox.subscriptions set probe_at = now(), probes = 0 where number = %(number)s and probe_at is not null
), lifted as (
    delete from outbox.holds where subscription = %(number)s and %(scope)s::text is null
)
select outbox.hasten_retries(%(number)s::integer), outbox.ask_for_sweep();

-- name: unrouted
-- Filters aside, the unrouted events that will be this subscription's.
select coalesce(sum(count), 0)::bigint as count from (
    select tenant, type, count(*) from outbox.unrouted join outbox.events on seq = event_seq
    where seq >= %(starting_seq)s and (not %(self_service)s or outbox.shows_event(%(tenant)s, tenant, type, id))
    group by tenant, type offset 0
) kinds where %(cursor)s in (select outbox.candidates(coalesce(tenant, ''), type));

-- name: pause_all
with noted as (insert into outbox.general_pause default values on conflict do nothing)
update outbox.subscriptions set active = false, paused_with_all = true where active returning number;

-- name: resume_all
with ended as (delete from outbox.general_pause)
update outbox.subscriptions set active = true where paused_with_all returning number;

-- name: last_event
select outbox.next_event_seq() - 1 as through;

-- name: skip_backlog
call outbox.skip_backlog(%(number)s::integer, %(through)s::bigint);

-- name: delete
delete from outbox.subscriptions where number = %(number)s;

-- name: numbers_to_check
select number from outbox.subscriptions where active or auto_disabled_at is not null;
