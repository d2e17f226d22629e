-- name: begin_migration
set transaction isolation level read committed;
set local statement_timeout = 0;
set local standard_conforming_strings = on;
set local client_min_messages = warning;
select pg_advisory_xact_lock(1869968482, 0);

-- name: limit_lock_waits
-- Whoever waits for a lock makes every producer wait behind it.
select set_config('outbox.lock_timeout', current_setting('lock_timeout'), true), set_config('lock_timeout', '500ms', true);

-- name: restore_lock_waits
select set_config('lock_timeout', nullif(current_setting('outbox.lock_timeout'), ''), true);

-- name: create_schema
-- IF NOT EXISTS would need CREATE on the database even when the schema is there.
do $$
begin
    if to_regnamespace('outbox') is null then
        create schema outbox;
    end if;
end $$;

-- name: traces
-- Version 1 has the table, and later versions the function too.
select exists (select from pg_tables where schemaname = 'outbox' and tablename = 'migrations') as has_table,
       exists (select from pg_proc where proname = 'installed' and pronamespace = to_regnamespace('outbox')) as has_function;

-- name: installed
select version, oldest_release from outbox.installed();

-- name: record_first_version
insert into outbox.migrations (version) values (1);

-- name: record_version
insert into outbox.migrations (version, oldest_release) select version, oldest_release from outbox.installed();
