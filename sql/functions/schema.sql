-- The schema's version, and what migrations need.

-- This schema's version, and the oldest release that can use it. They are stated here as well as
-- in the table, which a restore without rows or a test's teardown leaves empty.
create function outbox.installed(out version integer, out oldest_release text) language sql stable as $$
    select version, oldest_release from outbox.migrations union all values (2, '0.2.0') order by 1 desc limit 1
$$;

-- Gives an object, such as 'table outbox.dead', exactly this owner and these privileges.
create function outbox.set_privileges(object text, present aclitem[], owner regrole, wanted aclitem[])
returns void language plpgsql as $$
declare
    statement text;
begin
    execute 'alter ' || object || ' owner to ' || owner;
    for statement in
        select case when step = 1 then 'revoke all on ' || object || ' from '
                    else 'grant ' || privilege_type || ' on ' || object || ' to ' end
               || case when grantee = 0 then 'public' else grantee::regrole::text end
               || case when step = 2 and is_grantable then ' with grant option' else '' end
        from (values (1, present), (2, wanted)) steps (step, acl), aclexplode(acl) with ordinality
        where present <> wanted order by step, ordinality
    loop
        execute statement;
    end loop;
end $$;

-- Gives each routine that a migration has just created the owner and privileges of its namesake in
-- `before`, or else those of a routine of its kind. So grants made for an older release still hold.
create function outbox.carry_privileges(before jsonb) returns void language plpgsql as $$
declare
    owner constant regrole := (select relowner from pg_class where oid = 'outbox.pending'::regclass);
    statement text;
begin
    perform outbox.set_privileges('routine ' || p.oid::regprocedure, coalesce(p.proacl, acldefault('f', p.proowner)),
                                  model.owner::oid, model.acl)
    from pg_proc p, lateral (
        select * from jsonb_to_recordset(before) b (id bigint, name name, owner bigint, acl aclitem[])
        where name in (p.proname, case when p.prosecdef then 'note_new_event' else 'poll' end)
        order by name = p.proname desc, id limit 1
    ) model
    where p.pronamespace = 'outbox'::regnamespace and not before @> jsonb_build_array(jsonb_build_object('id', p.oid::bigint));
    for statement in
        select 'alter type ' || reltype::regtype || ' owner to ' || owner from pg_class
        where relnamespace = 'outbox'::regnamespace and relkind = 'c' and relowner <> owner
    loop
        execute statement;
    end loop;
end $$;
