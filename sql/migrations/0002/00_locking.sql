-- How to lock tables that are in use, without a deadlock and without holding anybody up for long.

-- Waits for the transactions that are using these tables now. Nobody has to queue behind this wait.
create function outbox.outwait(tables regclass[], deadline timestamptz) returns void language plpgsql as $$
declare
    transactions text[];
    processes text;
begin
    loop
        select array_agg(virtualtransaction), string_agg(distinct coalesce(pid::text, 'prepared'), ', ')
        into transactions, processes from pg_locks
        where relation = any(tables) and database = (select oid from pg_database where datname = current_database())
          and granted and mode <> 'ShareUpdateExclusiveLock' and pid is distinct from pg_backend_pid()
          and (transactions is null or virtualtransaction = any(transactions));
        exit when transactions is null;
        if clock_timestamp() > deadline then
            raise lock_not_available
            using message = 'the migration is waiting for transactions that use the outbox, of the processes ' || processes;
        end if;
        perform pg_sleep(0.05);
    end loop;
end $$;

-- Takes every lock or none. With only some, it could deadlock with a transaction that emits and
-- then uses another table, as a handler does. Anybody waits at most `patience` behind one try.
create function outbox.lock_patiently(tables regclass[], deadline timestamptz) returns void
language plpgsql set lock_timeout = 0 as $$
declare
    patience constant interval := '400 ms';
    give_way_at timestamptz;
    name regclass;
begin
    loop
        perform outbox.outwait(tables, deadline);
        begin
            -- These stop no producer. Autovacuum gives way only to a wait of over a second.
            set local lock_timeout = '3s';
            execute 'lock table ' || array_to_string(tables, ', ') || ' in share update exclusive mode';
            -- Routing and claiming use the tables in other orders, so they stop first. A poll reads
            -- `backfills` before anything else, so there it waits without holding another table.
            lock table outbox.backfills;
            set local lock_timeout = '400ms';
            perform outbox.lock_routing();
            set local lock_timeout = '3s';
            lock table outbox.recovery;

            give_way_at := clock_timestamp() + patience;
            foreach name in array tables loop
                perform set_config('lock_timeout', greatest(
                    1, (1000 * date_part('epoch', give_way_at - clock_timestamp()))::integer
                )::text, true);
                execute 'lock table ' || name;
            end loop;
            return;
        exception when lock_not_available or deadlock_detected then
            if clock_timestamp() > deadline then
                raise lock_not_available
                using message = 'the migration found no moment at which the outbox''s tables were free';
            end if;
        end;
        perform pg_sleep(0.3 + random());
    end loop;
end $$;
