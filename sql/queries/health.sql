-- name: unrouted
select count(*) as count,
       (select date_part('epoch', now() - created_at) from outbox.events
        where seq = (select min(event_seq) from outbox.unrouted)) as oldest_seconds
from outbox.unrouted;

-- name: rates
select coalesce(sum(delivered_per_second), 0) as delivered_per_second, coalesce(sum(failed_per_second), 0) as failed_per_second,
       (select sum(latency_sum) / nullif(sum(delivered), 0)::float8 from outbox.tallies
        where at > now() - interval '1 minute') as mean_latency_seconds
from outbox.live_relays;

-- name: relays
select id, host, pid, version, handlers, listening, started_at from outbox.live_relays order by started_at;

-- name: history
select step as at, coalesce(sum(t.delivered), 0)::bigint as delivered, coalesce(sum(t.failed), 0)::bigint as failed,
       sum(t.latency_sum) / nullif(sum(t.delivered), 0)::float8 as mean_latency_seconds
from generate_series(date_bin(%(step)s, now(), 'epoch') - 59 * %(step)s, now(), %(step)s) step
left join outbox.tallies t on t.at >= step and t.at < step + %(step)s
group by step order by step;

-- name: unserved
select distinct outbox.in_words(needs) as needs from outbox.subscriptions s where active
  and not exists (select from outbox.live_relays r where s.needs <@ r.abilities);

-- name: vacuum_blockers
-- Another role's start time is hidden, so the age of its snapshot counts too.
select 'process ' || pid || ' (' || concat_ws(', ', usename, nullif(application_name, '')) || ')' as who,
       'select pg_terminate_backend(' || pid || ')' as mend
from pg_stat_activity
where pid <> pg_backend_pid() and datname = current_database() and backend_type is distinct from 'autovacuum worker'
  and num_nonnulls(backend_xmin, backend_xid) > 0
  and (xact_start < now() - %(older_than)s or (xact_start is null and age(coalesce(backend_xmin, backend_xid)) > 100000))
union all
select 'the prepared transaction ' || quote_literal(gid), 'commit or rollback prepared ' || quote_literal(gid)
from pg_prepared_xacts where prepared < now() - %(older_than)s
union all
select 'the replication slot ' || slot_name, 'select pg_drop_replication_slot(' || quote_literal(slot_name) || ')'
from pg_replication_slots where age(xmin) > 1000000;

-- name: limit_lock_waits
set local lock_timeout = '1s';

-- name: server
select current_setting('synchronous_standby_names') <> '' and not exists (select from pg_stat_replication)
           and current_setting('synchronous_commit') not in ('off', 'local') as lacks_standby,
       (select count(*) from pg_stat_activity where datid is not null and usesysid is not null) as connections,
       current_setting('max_connections')::integer - current_setting('superuser_reserved_connections')::integer as most,
       (select setting::integer from pg_settings where name = 'statement_timeout') as statement_milliseconds;

-- name: try_writing
create temporary table outbox_doctor as select generate_series(1, 5000);

-- name: violations
select rule, count(*), min(event_seq) as first from outbox.violations() group by rule order by rule;

-- name: published_by_migration
select name from outbox.event_types where provisional;

-- name: paused_with_all
select count(*), exists (select from outbox.general_pause) as is_in_force from outbox.subscriptions where paused_with_all;

-- name: abandoned
select * from outbox.abandoned(%(retention)s);

-- name: hiding_policies
select problem, mend from outbox.hiding_policies();

-- name: notify_queue
select pg_notification_queue_usage() as usage;

-- name: prune_inbox
delete from outbox.inbox where ctid = any(array(
    select ctid from outbox.inbox where received_at < now() - %(older_than)s limit 5000
));
