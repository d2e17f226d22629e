-- name: list
select name, description, schema, example, published_at from outbox.event_types order by name;

-- name: is_pattern
select outbox.is_pattern(%(name)s) and not starts_with(%(name)s, 'outbox.') as valid;

-- name: publish
insert into outbox.event_types as t (name, description, schema, example)
values (%(name)s, %(description)s, %(schema)s, %(example)s)
on conflict (name) do update
set description = coalesce(excluded.description, case when not %(replace)s then t.description end),
    schema = coalesce(excluded.schema, case when not %(replace)s then t.schema end),
    example = coalesce(excluded.example, case when not %(replace)s then t.example end), provisional = false
returning name, description, schema, example, published_at;

-- name: unpublish
delete from outbox.event_types where name = %(name)s returning name;

-- name: unpublished_letters
select d.id, d.subscription from outbox.subscriptions s
join outbox.dead d on d.subscription = s.number and d.open
join outbox.events e on e.seq = d.event_seq
where s.self_service and not outbox.is_published(e.type);

-- name: cut_off
-- Once the name is gone: the subscriptions that asked for it, or that have work of its types.
select id, name, tenant from outbox.subscriptions where self_service and number in (
    select subscription from outbox.routes
    where outbox.overlap(pattern, %(name)s) is not null and not outbox.is_published(outbox.overlap(pattern, %(name)s))
    union select subscription from outbox.violations() where rule = 'not for the tenant'
    union select unnest(%(with_letters)s::integer[])
) order by number;

-- name: work_to_discard
-- Once the name is gone: how many deliveries and dead letters there are of each type that is not published.
select type, count(*) from outbox.events join (
    select event_seq from outbox.violations() where rule = 'not for the tenant'
    union all select event_seq from outbox.dead where id = any(%(letters)s::bigint[])
) work on event_seq = seq group by type order by count(*) desc, type;

-- name: wait_for_routing
select outbox.lock_routing();

-- name: covering
select max(name) as name from outbox.event_types where name = any(outbox.patterns(%(name)s) collate "C");
