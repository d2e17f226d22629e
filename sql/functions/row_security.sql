-- Row-level security, which must not hide rows from a relay.

-- The roles that could run a relay, and the tables of which row-level security may hide rows from
-- them. Only a policy that is plainly `using (true)` is known to hide nothing.
create function outbox.hiding_policies() returns table (role name, problem text, mend text) language sql stable as $$
    select r.rolname,
           'row-level security on outbox.' || c.relname || ' may hide rows from the role ' || r.rolname || ' (' || coalesce(
               (select 'policies: ' || string_agg(polname, ', ' order by polname) from pg_policy where polrelid = c.oid),
               'it has no policy'
           ) || ')',
           'create policy ' || quote_ident('all_for_' || r.rolname) || ' on outbox.' || c.relname || ' to '
               || quote_ident(r.rolname) || ' using (true), and leave that role out of restrictive policies'
    from pg_class c, pg_roles r
    where c.relnamespace = 'outbox'::regnamespace and c.relrowsecurity and not (r.rolsuper or r.rolbypassrls)
      and (c.relforcerowsecurity or not pg_has_role(r.oid, c.relowner, 'usage'))
      and (r.rolname = current_user or (r.rolcanlogin and has_table_privilege(r.oid, 'outbox.pending', 'delete')))
      and exists (
          select from unnest('{r,w,d}'::"char"[]) command where (
              select bool_or(polpermissive and is_open) and bool_and(polpermissive or is_open)
              from pg_policy, lateral (select pg_get_expr(polqual, polrelid) is not distinct from 'true') q (is_open)
              where polrelid = c.oid and polcmd in (command, '*')
                and exists (select from unnest(polroles) member where member = 0 or pg_has_role(r.oid, member, 'usage'))
          ) is not true
      )
$$;

-- A hidden row looks like a deleted one. Whatever concludes from a row's absence calls this before
-- it commits; by then it holds locks that keep a policy from changing.
create function outbox.require_full_view() returns void language plpgsql stable as $$
declare
    found_one record;
begin
    if row_security_active('outbox.events'::regclass) or row_security_active('outbox.subscriptions'::regclass)
        or row_security_active('outbox.unrouted'::regclass) or row_security_active('outbox.pending'::regclass)
        or row_security_active('outbox.routes'::regclass) or row_security_active('outbox.backfills'::regclass)
        or row_security_active('outbox.dead'::regclass) or row_security_active('outbox.attempt_log'::regclass)
        or row_security_active('outbox.event_types'::regclass) or row_security_active('outbox.hidden'::regclass)
    then
        for found_one in select * from outbox.hiding_policies() where role = current_user loop
            raise insufficient_privilege using message = found_one.problem || '; ' || found_one.mend;
        end loop;
    end if;
end $$;
