-- What `python -m sql.freeze` puts around the functions.

-- name: note_privileges
-- For the session, so that the printed statements also work outside a transaction.
select set_config('outbox.privileges', jsonb_agg(jsonb_build_object(
    'id', oid::bigint, 'name', proname, 'owner', proowner::bigint, 'acl', coalesce(proacl, acldefault('f', proowner))
))::text, false) is null
from pg_proc where pronamespace = 'outbox'::regnamespace;

-- name: drop_routines
do $$
begin
    execute coalesce('drop routine ' || (
        select string_agg(oid::regprocedure::text, ', ') from pg_proc
        where pronamespace = 'outbox'::regnamespace and proname = any('{{}}')
    ), '');
end $$;

-- name: drop_types
drop type if exists {};

-- name: carry_privileges
select outbox.carry_privileges(current_setting('outbox.privileges')::jsonb);

-- name: forget_privileges
reset outbox.privileges;
