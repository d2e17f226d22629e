-- These three run through the driver adapters, so parameters and results are text.

-- name: begin
select outbox.begin_handler($1::text::integer);

-- name: finish
select outbox.finish_handler($1::text::integer, $2::text::bigint[], $3::text::bigint[], $4::text::real, $5::text::integer);

-- name: identify
-- Which database of which server this is, and whether its role may acknowledge.
select json_build_array(current_database(), extract(epoch from pg_postmaster_start_time()), current_user, (
    select bool_and(has_function_privilege(p.oid, 'execute') and has_schema_privilege(n.oid, 'usage'))
    from pg_proc p join pg_namespace n on n.oid = pronamespace
    where nspname = 'outbox' and proname in ('begin_handler', 'finish_handler', 'add_receipts', 'refuse_commit')
))::text;

-- name: open
-- On the relay's own connections. What the last handler has left must not reach this one.
begin isolation level read committed; reset role; reset all;

-- name: commit
-- A holdable cursor would run at COMMIT, and stay for the next handler.
close all; commit;

-- name: roll_back
rollback;
