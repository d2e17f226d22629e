-- The delivery log. `scope` is the one tenant that the caller may see, or null for all.
--
-- No table has a row for each delivery. Each of the first queries finds those that may have one
-- status, in a table whose index is in the order of events. One of them stands for {source} below.

-- name: pending
select event_seq, subscription, null::timestamptz as at from outbox.pending where not held;

-- name: retrying
select event_seq, subscription, null::timestamptz as at from outbox.pending p
where due is not null and exists (
    select from outbox.attempt_log a where (a.event_seq, a.subscription) = (p.event_seq, p.subscription) and a.finished_at > p.queued_at
);

-- name: failed
select event_seq, subscription, created_at as at from outbox.dead where open;

-- name: discarded
select event_seq, subscription, created_at as at from outbox.dead where discarded_at is not null;

-- name: delivered
select event_seq, subscription, finished_at as at from outbox.attempt_log where error_code is null;

-- name: attempted
select event_seq, subscription from outbox.attempt_log;

-- name: given_up
select event_seq, subscription from outbox.dead;

-- name: own
-- History has no index by subscription. This lets Postgres find a tenant's from its events.
%(scope)s::text is null or e.tenant = %(scope)s;

-- name: newest
-- What is slow to check is checked last, on no more rows than it takes. A limit that Postgres cannot
-- know makes it plan for an early end.
select event_seq, subscription from (
    select distinct d.event_seq, d.subscription
    from ({source}) d left join outbox.events e on e.seq = d.event_seq
    where d.event_seq <= %(before_seq)s and (d.event_seq < %(before_seq)s or d.subscription < %(before_number)s)
      and (%(numbers)s::integer[] is null or d.subscription = any(%(numbers)s::integer[]))
      and ({own}) and outbox.is_of_type(e.type, %(type)s)
      and (%(since)s::timestamptz is null or {time} >= %(since)s) and (%(until)s::timestamptz is null or {time} < %(until)s)
    order by d.event_seq desc, d.subscription desc limit (select null::bigint)
) candidate
where (select true from outbox.subscriptions where number = subscription)
  and (%(scope)s::text is null or (select outbox.is_for_tenants(type, id) and (deliver_at > now()) is not true
                                   from outbox.events where seq = event_seq))
  and (not %(exact)s or {status} = (select status from outbox.delivery_states state
                                    where (state.event_seq, state.subscription) = (candidate.event_seq, candidate.subscription)))
order by event_seq desc, subscription desc limit %(limit)s;

-- name: list
select e.id as event_id, e.type, e.key, e.tenant, s.id as subscription_id, s.name as subscription_name,
       d.status, d.attempts, d.last_error, d.error_code, d.next_attempt_at, coalesce(d.finished_at, e.created_at) as at,
       found.event_seq || '.' || found.subscription as cursor
from (select distinct * from ({source}) any_status order by event_seq desc, subscription desc limit %(limit)s) found,
lateral (select * from outbox.delivery_states
         where event_seq = found.event_seq and subscription = found.subscription offset 0) d,
lateral (select * from outbox.events where seq = found.event_seq offset 0) e,
lateral (select * from outbox.subscriptions where number = found.subscription offset 0) s
order by found.event_seq desc, found.subscription desc;

-- name: own_numbers
select array(select number from outbox.subscriptions where tenant = %(scope)s and self_service) as numbers;

-- name: latest_attempts
select e.id as event_id, e.type, a.attempt, a.finished_at - make_interval(secs => a.seconds) as started_at,
       a.seconds::numeric::float8 as seconds, a.status, a.error_code, a.error, a.response, a.trace_id
from (select distinct event_seq from outbox.attempt_log left join outbox.events e on e.seq = event_seq
      where subscription = %(number)s and ({own}) order by event_seq desc limit 200) latest,
lateral (select * from outbox.events where seq = latest.event_seq offset 0) e,
lateral (select * from outbox.attempt_log where event_seq = e.seq and subscription = %(number)s offset 0) a
where outbox.shows_event(%(scope)s, e.tenant, e.type, e.id) order by a.finished_at desc limit 200;

-- name: as_claimed
-- What a relay would be given to send.
select coalesce(
           (select message_id from outbox.pending where event_seq = seq and subscription = %(number)s),
           (select message_id from outbox.dead where event_seq = seq and subscription = %(number)s and open limit 1), id
       )::text as id,
       to_char(created_at at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"') as created_at,
       case when not %(self_service)s then metadata::text end as metadata
from outbox.events where seq = %(seq)s;

-- name: given_up_since
-- What `recover` sends again: the dead letters, and what has expired. Not those that no filter
-- has judged, since they may not be meant for this subscription.
select event_seq from outbox.dead where subscription = %(number)s and open and created_at >= %(since)s
   and error_code <> 'FILTER_UNREADABLE_PAYLOAD'
union all
select distinct event_seq from outbox.dead d left join outbox.events e on e.seq = event_seq
where subscription = %(number)s and error_code = 'EXPIRED' and discarded_at >= %(since)s and ({own}) and (
    select error_code = 'EXPIRED' from outbox.delivery_states state
    where (state.event_seq, state.subscription) = (d.event_seq, d.subscription)
);

-- name: selection
select event_seq from ({given_up_since}) given_up
where (select outbox.may_receive(s.tenant, s.self_service, e.tenant, e.type, e.id)
       from outbox.subscriptions s, outbox.events e where s.number = %(number)s and e.seq = event_seq);

-- name: count
select count(*) as total, max(event_seq) as last from ({selection}) chosen;

-- name: slice
select array(select event_seq from ({selection}) chosen where event_seq > %(after)s and event_seq <= %(last)s
             order by event_seq limit 1000) as slice;

-- name: resend
call outbox.resend(%(slice)s::bigint[], %(number)s::integer, %(new_ids)s);

-- name: run_errand
call outbox.run_errand(%(number)s::integer);
