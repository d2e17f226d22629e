-- `scope` is the one tenant that the caller may see, or null for all.

-- name: candidates
select d.*, s.id as subscription_id, s.name as subscription_name
from outbox.dead d join outbox.subscriptions s on s.number = d.subscription
where (d.open or (%(replayed)s and d.discarded_at is null))
  and (%(numbers)s::integer[] is null or d.subscription = any(%(numbers)s::integer[]))
  and (%(ids)s::bigint[] is null or d.id = any(%(ids)s::bigint[] || array(
      select id from outbox.dead where event_seq in (select seq from outbox.events where id = any(%(event_ids)s::uuid[]))
  )))
  and (%(error_code)s::text is null or d.error_code = upper(%(error_code)s))
  and (%(through)s::bigint is null or d.id <= %(through)s)
  and d.error_code is distinct from %(except_code)s::text
  and (%(since)s::timestamptz is null or d.created_at >= %(since)s)
  and (%(until)s::timestamptz is null or d.created_at < %(until)s);

-- name: is_shown
%(scope)s::text is null or (select outbox.shows_event(%(scope)s, tenant, type, id) from outbox.events where seq = d.event_seq);

-- name: selection
select * from ({candidates}) d where {is_shown};

-- name: list
-- A limit that Postgres cannot know makes it plan for an early end.
select d.id, e.id as event_id, e.type, e.key, e.tenant, d.subscription_id, d.subscription_name,
       d.attempts, d.error_code, d.error, d.created_at, d.replayed_at
from (select * from (select * from ({candidates}) d where id < %(before)s order by id desc limit (select null::bigint)) d
      where {is_shown} order by id desc limit %(limit)s) d
join outbox.events e on e.seq = d.event_seq order by d.id desc;

-- name: count
select count(*) as total, max(id) as last from ({selection}) chosen;

-- name: slice
select array(select id from ({selection}) chosen where id > %(after)s and id <= %(last)s order by id limit 1000) as slice;

-- name: replay_dead
call outbox.replay_dead(%(slice)s::bigint[]);

-- name: discard_dead
call outbox.discard_dead(%(slice)s::bigint[]);
