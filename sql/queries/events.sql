-- `scope` is the one tenant that the caller may see, or null for all.

-- name: unrouted
select event_seq, null::integer as subscription from outbox.unrouted;

-- name: unmatched
select event_seq, null::integer as subscription from outbox.unsent u
where not exists (select from outbox.delivery_states where event_seq = u.event_seq);

-- name: among_source
-- {source} is one of the two queries above, or of those that begin deliveries.sql.
seq in (select event_seq from ({source}) d
        where %(numbers)s::integer[] is null or subscription is null or subscription = any(%(numbers)s::integer[]));

-- name: candidates
-- {among} is the condition above, or `true`.
select seq, id, type, key, tenant, idempotency_key from outbox.events
where (%(scope)s::text is null or (tenant = %(scope)s and (deliver_at > now()) is not true))
  and seq < %(before)s and outbox.is_of_type(type, %(type)s)
  and (%(seqs)s::bigint[] is null or seq = any(%(seqs)s::bigint[]))
  and (%(key)s::text is null or key = %(key)s) and (%(tenant)s::text is null or tenant = %(tenant)s)
  and (%(since)s::timestamptz is null or created_at >= %(since)s) and (%(until)s::timestamptz is null or created_at < %(until)s)
  and {among};

-- name: fits
-- Slow, so it is checked last.
(%(scope)s::text is null or outbox.is_for_tenants(type, id)) and (%(state)s::text is null or (
    select true from outbox.delivery_states d where d.event_seq = seq and d.status = %(state)s
       and (%(numbers)s::integer[] is null or d.subscription = any(%(numbers)s::integer[])) limit 1
));

-- name: from_floor
select array(select seq from (select * from ({candidates}) e where seq >= %(floor)s offset 0) e where {fits} order by seq) as seqs;

-- name: horizon
-- No event can still appear below its `floor`, and no delivery can still finish below `oldest_pending`.
select to_jsonb(outbox.advance_horizon(jsonb_populate_record(null::outbox.horizon, %(horizon)s))) as horizon,
       (select min(event_seq) from outbox.pending) as oldest_pending;

-- name: newest
-- Of those that meet {arm}. A limit that Postgres cannot know makes it plan for an early end.
(select seq from (select seq, id, type from ({candidates}) e where {arm} order by seq desc limit (select null::bigint)) e
 where {fits} order by seq desc limit %(limit)s);

-- name: by_id
id = %(id)s;

-- name: by_key
key = %(text)s;

-- name: by_idempotency_key
seq = any(array(select seq from outbox.events where idempotency_key = %(text)s));

-- name: by_type
type = %(text)s;

-- name: by_tenant
tenant = %(text)s;

-- name: search
-- {found} is a union of `newest`. Each arm has its own index; one OR over them would read the whole table.
with found as (select seq from ({found}) arms order by seq desc limit %(limit)s)
select e.id, e.seq, e.type, e.key, e.tenant, e.idempotency_key, e.created_at, e.deliver_at,
       outbox.read_trace(e.traceparent, null) ->> 2 as trace_id,
       case when exists (select from outbox.unrouted where event_seq = e.seq) then 'unrouted'
            else coalesce((
                select d.status from outbox.delivery_states d left join outbox.subscriptions s on s.number = d.subscription
                where d.event_seq = e.seq and outbox.shows_subscription(%(scope)s, s.tenant, s.self_service)
                  and (%(number)s::integer is null or d.subscription = %(number)s)
                order by array_position(array['failed', 'pending', 'delivered', 'discarded'], d.status) limit 1
            ), 'unmatched') end as status
from found, lateral (select * from outbox.events where seq = found.seq offset 0) e
order by e.seq desc;

-- name: details
select payload::text as payload, case when %(scope)s::text is null then metadata::jsonb end as metadata,
       %(scope)s::text is not null or exists (select from outbox.live_relays) as has_relay,
       exists (select from outbox.backfills where next_seq <= %(seq)s) as backfilling,
       exists (select from outbox.hidden where event_id = id and erased) as erased
from outbox.events where seq = %(seq)s;

-- name: deliveries
-- A tenant is not told what is wrong with the installation.
select d.subscription, coalesce(s.id, former.id) as subscription_id, coalesce(s.name, former.name) as subscription_name,
       outbox.kind(s.url) as kind, d.status, d.attempts, d.last_error, d.error_code, d.next_attempt_at,
       case when d.status = 'delivered' then d.finished_at end as delivered_at,
       (select id from outbox.dead where event_seq = %(seq)s and subscription = s.number and open limit 1) as dead_letter_id,
       case when d.status <> 'pending' then null
            when s.id is null then 'its subscription was removed, so it will be discarded'
            when not outbox.is_free(p.lease_until) then 'it is being sent now'
            when s.auto_disabled_at is not null then 'the subscription is disabled: ' || s.auto_disabled_reason
            when not s.active then 'the subscription is paused'
            when p.due is null then (
                select 'behind ' || case when outbox.shows_event(%(scope)s, e.tenant, e.type, e.id) then 'event ' || e.id else 'an event' end
                       || ' of the same key' || case when head.held then ', a dead letter that holds the key' else '' end
                from outbox.pending head join outbox.events e on e.seq = head.event_seq
                where head.subscription = p.subscription and head.lane = p.lane order by head.position limit 1
            )
            when stop.reason is not null and %(scope)s::text is not null then 'sending is delayed on our side'
            when s.fault is not null then 'the subscription is stopped: ' || s.fault
            when stop.reason is not null then stop.reason
            when (select held_until > now() from outbox.hold_of(s.number)) then 'the endpoint has asked for a wait, with Retry-After'
            when s.number in (select * from outbox.being_recovered()) then 'a recovery is being queued'
            when s.probe_at is not null then 'the circuit is open after ' || s.consecutive_failures || ' failures in a row'
            when p.due > clock_timestamp() and p.put_off then 'its destination has asked to try again later'
            when p.due > clock_timestamp() and (p.attempts > 0 or p.alone) then 'its retry is not due yet'
            when p.due > clock_timestamp() then 'its deliver_at has not come'
            when s.rate_limit is not null or s.max_in_flight is not null then 'in line, under the subscription''s limits'
            else 'in line' end as waiting
from outbox.delivery_states d
left join outbox.subscriptions s on s.number = d.subscription
left join outbox.former_subscriptions former on former.number = d.subscription
left join outbox.pending p on p.event_seq = %(seq)s and p.subscription = s.number,
lateral (select outbox.why_stopped(s.fault, s.needs, count(*), bool_or(s.needs <@ abilities)) from outbox.live_relays) stop (reason)
where d.event_seq = %(seq)s and outbox.shows_subscription(%(scope)s, s.tenant, s.self_service)
  and (%(number)s::integer is null or d.subscription = %(number)s)
order by d.subscription;

-- name: attempts
-- An attempt begins a replay if the delivery had ended before it: in a success, or as a dead letter.
select subscription, attempt, finished_at - make_interval(secs => seconds) as started_at, seconds::numeric::float8 as seconds,
       status, error_code, error, response, trace_id,
       lag(error_code is null, 1, false) over earlier or exists (
           select from outbox.dead d where d.event_seq = %(seq)s and d.subscription = a.subscription
              and d.created_at between coalesce(previous, '-infinity') and finished_at
       ) as is_replay
from (select *, lag(finished_at) over (partition by subscription order by finished_at) as previous
      from outbox.attempt_log where event_seq = %(seq)s and (%(number)s::integer is null or subscription = %(number)s)) a
window earlier as (partition by subscription order by finished_at) order by finished_at;

-- name: selection
select seq, tenant from outbox.events
where outbox.shows_event(%(scope)s, tenant, type, id)
  and (%(scope)s::text is null or %(is_erasure)s or (deliver_at > now()) is not true)
  and (%(ids)s::uuid[] is null or id = any(%(ids)s))
  and outbox.is_of_type(type, %(type)s)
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
