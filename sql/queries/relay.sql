-- name: poll
call outbox.poll($1::text::json);

-- name: settle
call outbox.settle($1::text::json, $2::text::json, $3::integer, $4);

-- name: settle_and_poll
call outbox.settle_and_poll($1::text::json, $2::text::json, $3::text::json, $4::integer, $5);

-- name: renew
call outbox.renew($1, $2, $3::text::json);

-- name: survey
select to_json(outbox.survey($1, $2::text[], $3::integer[]))::text;

-- name: raise_routing_floor
call outbox.raise_routing_floor($1::text::json);

-- name: subscriptions
-- As bytes, so that a row which cannot be read spoils no other.
select number, convert_to((to_jsonb(s) - 'filter' || jsonb_build_object(
    'now', now(),
    'kind', outbox.kind(s.url),
    'source', $5::text,
    'rate_limit', s.rate_limit::numeric,
    'timeout', extract(epoch from coalesce(s.timeout, $2)),
    'max_attempts', coalesce(s.max_attempts, $3),
    'retry_schedule', array(select extract(epoch from step) from unnest(coalesce(s.retry_schedule, $4::interval[])) step)
))::text, 'SQL_ASCII')
from outbox.subscriptions s where number = any($1::integer[]);

-- name: set_fault
update outbox.subscriptions set fault = $3::text
where number = (select number from outbox.subscriptions
                where number = $1 and version = $2 and fault is distinct from $3::text for no key update skip locked);

-- name: watch
update outbox.pending set watched = $4 where event_seq = $1 and subscription = $2 and lease = $3;

-- name: repair
call outbox.repair($1::bigint);

-- name: require_full_view
select outbox.require_full_view();

-- name: chores
select exists (select from outbox.subscriptions where needs_sealing), exists (select from outbox.hastenings),
       exists (select from outbox.retimed), exists (select from outbox.errands), exists (select from outbox.removals);

-- name: follow_events
call outbox.follow_events();

-- name: run_errand
call outbox.run_errand();

-- name: hasten
call outbox.hasten();

-- name: clear_removed
call outbox.clear_removed();

-- name: prune
call outbox.prune($1, $2::bigint);

-- name: expire
call outbox.expire($1::interval, $2::bigint);

-- name: prune_erased
call outbox.prune_erased($1::bigint);

-- name: heartbeat
with tally as (
    insert into outbox.tallies as t
    select date_bin('10 seconds', now(), 'epoch'), $11::bigint, $12::bigint, $13 where $11::bigint + $12::bigint > 0
    on conflict (at) do update set delivered = t.delivered + excluded.delivered,
        failed = t.failed + excluded.failed, latency_sum = t.latency_sum + excluded.latency_sum
)
insert into outbox.relays (id, host, pid, version, handlers, abilities, lease, timeout, listening, routing_floor, paces,
                           delivered_per_second, failed_per_second)
values ($1, $2, $3, $4, $5::text[], $6::text[], $7, $8, $9, $10, $14::text::jsonb, $15, $16)
on conflict (id) do update
set seen_at = now(), listening = excluded.listening, routing_floor = excluded.routing_floor, paces = excluded.paces,
    delivered_per_second = excluded.delivered_per_second, failed_per_second = excluded.failed_per_second
returning (outbox.installed()).*;

-- name: forget_old_records
with relays as (delete from outbox.relays where seen_at < now() - interval '1 hour'),
     passes as (delete from outbox.passes where digest in (
         select digest from outbox.passes where expires_at < now() for update skip locked
     )),
     submissions as (delete from outbox.submissions where made_at < now() - interval '1 day'),
     allowances as (delete from outbox.allowances where (tenant, action) in (
         select tenant, action from outbox.allowances where spent_until < now() for update skip locked
     )),
     holds as (delete from outbox.holds where (subscription, until) in (
         select subscription, until from outbox.holds where until < now() - interval '1 hour' for update skip locked
     )),
     former as (delete from outbox.former_subscriptions
                where operator_limits is null and removed_at < coalesce((select created_at from outbox.events order by seq limit 1), now()))
delete from outbox.tallies where at < now() - interval '25 hours';

-- name: sign_off
with relay as (delete from outbox.relays where id = $1),
     throttles as (update outbox.throttles set until = now() where relay = $1 and $2)
select outbox.ask_for_sweep();

-- name: is_drained
-- Not now(): that is fixed before the snapshot, and work routed in between would seem not yet due.
select not exists (select from outbox.unrouted) and not exists (select from outbox.backfills)
   and not exists (select from outbox.hastenings) and not exists (select from outbox.retimed)
   and not exists (select from outbox.errands) and not exists (
    select from outbox.subscriptions s
    where s.active and s.needs <@ $1::text[] and s.number <> all($2::integer[])
      and (select min(due) from outbox.pending where subscription = s.number and due is not null) <= clock_timestamp()
      and (select held_until > clock_timestamp() from outbox.hold_of(s.number)) is not true
      -- Of an open circuit, only a probe that is due or under way is waited for.
      and (s.probe_at is null or s.probe_at <= clock_timestamp() or exists (
          select from outbox.pending where subscription = s.number and due is not null and lease_until > now()
      ))
);

-- name: gauges
select (select count(*) from outbox.pending where not held) + (select count(*) from outbox.unrouted) as backlog,
       (select count(*) from outbox.dead where open) as dead_letters,
       coalesce(date_part('epoch', greatest(interval '0', now() - least(
           (select min((select min(due) from outbox.pending where subscription = s.number and due is not null))
            from outbox.subscriptions s where s.active),
           (select created_at from outbox.events where seq = (select min(event_seq) from outbox.unrouted))
       ))), 0) as oldest_due_seconds,
       count(*) filter (where active and probe_at is not null) as open_circuits,
       (select count(distinct subscription) from outbox.holds join outbox.subscriptions on number = subscription
        where until > now()) as held,
       count(*) filter (where auto_disabled_at is not null) as disabled,
       count(*) filter (where fault is not null) as faulty
from outbox.subscriptions;

-- name: abandoned
select id::text, seconds from outbox.abandoned(%s) limit 100;
