-- `scope` is the one tenant that the caller may see, or null for all.

-- name: search
-- Each arm of `text` has its own index; one OR over them would read the whole table.
with visible as not materialized (
    select seq, id, type, key, tenant, idempotency_key from outbox.events
    where outbox.shows_event(%(scope)s, tenant, type, id) and seq < %(before)s
      and (%(type)s::text is null or type = %(type)s) and (%(key)s::text is null or key = %(key)s)
      and (%(tenant)s::text is null or tenant = %(tenant)s)
), found as (
    (select seq from visible where %(text)s::text is null order by seq desc limit %(limit)s)
    union (select seq from visible where id = %(id)s)
    union (select seq from visible where key = %(text)s order by seq desc limit %(limit)s)
    union (select seq from (select seq from visible where idempotency_key = %(text)s offset 0) few order by seq desc limit %(limit)s)
    union (select seq from visible where %(broad)s and type = %(text)s order by seq desc limit %(limit)s)
    union (select seq from visible where %(broad)s and tenant = %(text)s order by seq desc limit %(limit)s)
    order by seq desc limit %(limit)s
)
select e.id, e.seq, e.type, e.key, e.tenant, e.idempotency_key, e.created_at, e.deliver_at,
       outbox.read_trace(e.traceparent, null) ->> 2 as trace_id,
       case when exists (select from outbox.unrouted where event_seq = e.seq) then 'unrouted'
            else coalesce((
                select d.status from outbox.deliveries d join outbox.subscriptions s on s.id = d.subscription_id
                where d.event_id = e.id and outbox.shows_subscription(%(scope)s, s.tenant, s.self_service)
                order by array_position(array['failed', 'pending', 'delivered', 'discarded'], d.status) limit 1
            ), 'unmatched') end as status
from found, lateral (select * from outbox.events where seq = found.seq offset 0) e
order by e.seq desc;

-- name: details
select payload::text as payload, case when %(scope)s::text is null then metadata::jsonb end as metadata,
       exists (select from outbox.live_relays) as has_relay,
       exists (select from outbox.backfills where next_seq <= %(seq)s) as backfilling,
       exists (select from outbox.hidden where event_id = id and erased) as erased
from outbox.events where seq = %(seq)s;

-- name: deliveries
select d.subscription_id, s.name as subscription_name, d.status, d.attempts, d.last_error,
       d.next_attempt_at, d.delivered_at,
       (select id from outbox.dead where event_seq = %(seq)s and subscription = s.number and open limit 1) as dead_letter_id,
       case when d.status <> 'pending' then null
            when not outbox.is_free(p.lease_until) then 'a relay is sending it now'
            when s.fault is not null then 'the subscription is stopped: ' || s.fault
            when s.auto_disabled_at is not null then 'the subscription is disabled: ' || s.auto_disabled_reason
            when not s.active then 'the subscription is paused'
            when p.due is null then (
                select 'behind event ' || e.id || ' of the same key'
                       || case when head.held then ', a dead letter that holds the key' else '' end
                from outbox.pending head join outbox.events e on e.seq = head.event_seq
                where head.subscription = p.subscription and head.lane = p.lane order by head.position limit 1
            )
            when not exists (select from outbox.live_relays) then 'no relay is running'
            when not exists (select from outbox.live_relays r where s.needs <@ r.abilities)
                then 'no running relay has ' || outbox.in_words(s.needs)
            when s.held_until > now() then 'the endpoint has asked for a wait, with Retry-After'
            when s.probe_at is not null then 'the circuit is open after ' || s.consecutive_failures || ' failures in a row'
            when p.due > clock_timestamp() and p.put_off then 'its destination has asked to try again later'
            when p.due > clock_timestamp() and (p.attempts > 0 or p.alone) then 'its retry is not due yet'
            when p.due > clock_timestamp() then 'its deliver_at has not come'
            when s.rate_limit is not null or s.max_in_flight is not null then 'in line, under the subscription''s limits'
            else 'in line' end as waiting
from outbox.deliveries d
join outbox.subscriptions s on s.id = d.subscription_id
left join outbox.pending p on p.event_seq = %(seq)s and p.subscription = s.number
where d.event_id = %(id)s and outbox.shows_subscription(%(scope)s, s.tenant, s.self_service)
order by s.number;

-- name: attempts
select a.subscription_id, a.attempt, a.started_at, date_part('epoch', a.duration) as seconds,
       a.status, a.error_code, a.error, a.response, a.trace_id
from outbox.attempts a where a.event_id = %(id)s order by a.started_at;

-- name: selection
select seq, tenant from outbox.events
where outbox.shows_event(%(scope)s, tenant, type, id)
  and (%(ids)s::uuid[] is null or id = any(%(ids)s))
  and (%(type)s::text is null or type = %(type)s
       or (right(%(type)s, 2) = '.*' and starts_with(type, left(%(type)s, -1))))
  and (%(key)s::text is null or key = %(key)s) and (%(tenant)s::text is null or tenant = %(tenant)s)
  and (%(since)s::timestamptz is null or created_at >= %(since)s)
  and (%(until)s::timestamptz is null or created_at < %(until)s);

-- name: count
select count(*) as total, max(seq) as last, min(coalesce(tenant, '')) <> max(coalesce(tenant, '')) as several_tenants
from ({selection}) chosen;

-- name: slice
select array(select seq from ({selection}) chosen where seq > %(after)s and seq <= %(last)s order by seq limit 1000) as slice;

-- name: replay_events
call outbox.replay_events(%(slice)s::bigint[], %(number)s::integer, %(new_ids)s);

-- name: erase
call outbox.erase(%(slice)s::bigint[]);

-- name: erase_for_tenant
call outbox.erase_for_tenant(%(slice)s::bigint[]);
