-- name: begin_migration
set transaction isolation level read committed;
select pg_advisory_xact_lock(1869968482, 0);
set local lock_timeout = '500ms';
set local client_min_messages = warning;

-- name: is_installed
select exists (select from pg_tables where schemaname = 'outbox' and tablename = 'migrations');

-- name: version
select max(version) from outbox.migrations;

-- name: record_version
insert into outbox.migrations (version) values ({});
