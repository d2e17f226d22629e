-- name: suspects
-- The transactions that could be in the outbox's way, and whether each is now. It reads no table of
-- the outbox, so it waits for none of their locks.
with recursive locks as materialized (select * from pg_locks where pid is distinct from pg_backend_pid()),
ours as (
    select *, case when relation is null then 'the outbox''s lock' else relation::regclass::text end as what from locks
    where database = (select oid from pg_database where datname = current_database())
      and (relation in (select oid from pg_class where relnamespace = to_regnamespace('outbox') and relkind = 'r')
           or (locktype = 'advisory' and classid = 1869968482 and objid > 1))
),
awaited (pid) as (
    select unnest(pg_blocking_pids(pid)) from locks where not granted and pid in (select pid from ours)
    union select unnest(pg_blocking_pids(pid)) from awaited
),
holders as (
    select virtualtransaction, pid, what,
           mode in ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock') as excludes
    from ours where granted and mode not in ('AccessShareLock', 'ShareUpdateExclusiveLock')
    union all
    select virtualtransaction, pid, null, true from locks where coalesce(pid, 0) in (select pid from awaited)
)
select virtualtransaction as transaction,
       coalesce('process ' || pid || ' (' || concat_ws(', ', usename, nullif(application_name, '')) || ')',
                'a prepared transaction') as who,
       coalesce(string_agg(distinct what, ', '), 'something that the outbox waits for') as what,
       coalesce('select pg_terminate_backend(' || pid || ')', 'end it; see pg_prepared_xacts') as mend,
       bool_or(excludes) as blocks, wait_event is not distinct from 'SyncRep' as awaits_standby
from holders left join pg_stat_activity using (pid)
where pid is null or cardinality(pg_blocking_pids(pid)) = 0
group by virtualtransaction, pid, usename, application_name, wait_event;
