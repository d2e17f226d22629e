-- What surrounds an operation in the caller's transaction.

-- name: read_settings
select json_object_agg(name, coalesce(current_setting(name, true), ''))::text
from unnest('{intervalstyle, datestyle, extra_float_digits, idle_in_transaction_session_timeout, jit, enable_mergejoin, outbox.for_tenant}'::text[]) name;

-- name: write_settings
select count(set_config(key, value, true))::text from json_each_text($1::text::json);

-- name: for_searching
-- Compiling would take longer than the search. A merge join reads every event on its way to a rare one.
select set_config('jit', 'off', true), set_config('enable_mergejoin', 'off', true);

-- name: savepoint
savepoint outbox_admin;

-- name: release
release savepoint outbox_admin;

-- name: undo
rollback to savepoint outbox_admin; release savepoint outbox_admin;

-- name: add_errand
with added as (
    insert into outbox.errands (operation, slice, subscription, new_ids)
    values (%(operation)s, %(slice)s::bigint[], %(number)s::integer, %(new_ids)s::boolean)
)
select cardinality(%(slice)s::bigint[]) as done from outbox.ask_for_sweep();
