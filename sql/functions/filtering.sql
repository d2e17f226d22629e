-- Which filters an event passes.
--
-- A payload that contains a filter has each of its scalar leaves. So a route names one leaf, and
-- an event is tried only against the filters whose leaf it has.

-- Postgres accepts as json some texts that it cannot hold as jsonb.
create function outbox.as_jsonb(payload json) returns jsonb language plpgsql immutable as $$
begin
    return payload::jsonb;
exception when data_exception or program_limit_exceeded or statement_too_complex or feature_not_supported then
    return null;
end $$;

-- The leaves that a filter could be indexed by. The lower `commonness`, the fewer payloads are
-- likely to have one. A filter with no leaf is tried on every payload of its own JSON type.
create function outbox.filter_leaves(filter jsonb)
returns table (path text, value_hash integer, commonness integer) language sql immutable as $$
    with recursive node (path, value) as (
        select '$', filter
        union all
        select node.path || child.step, child.value from node, lateral (
            select '.' || to_json(key), value from jsonb_each(node.value) where jsonb_typeof(node.value) = 'object'
            union all
            select '[*]', value from jsonb_array_elements(node.value) where jsonb_typeof(node.value) = 'array'
        ) child (step, value)
        where octet_length(node.path || child.step) <= 500 -- it must fit in an index
    ), leaf as (
        select case path when '$' then '$[*]' else path end as path, value -- an array contains a bare scalar
        from node where jsonb_typeof(value) not in ('object', 'array') limit 32
    )
    select path, jsonb_hash(value), (jsonb_typeof(value) in ('boolean', 'null'))::integer from leaf
    union all
    select '$.type()', jsonb_hash(to_jsonb(jsonb_typeof(filter))), 2 where not exists (select from leaf)
$$;

-- The leaf that the fewest other filters are indexed by.
create function outbox.rarest_leaf(
    filter jsonb, route_tenant text, route_pattern text, out path text, out value_hash integer
) language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    select leaf.path, leaf.value_hash into path, value_hash from outbox.filter_leaves(filter) leaf
    order by (select count(*) from (
        select from outbox.routes r
        where r.tenant = route_tenant collate "C" and r.pattern = route_pattern collate "C"
          and r.path = leaf.path collate "C" and r.value_hash = leaf.value_hash limit 100
    ) sharers), leaf.commonness limit 1;
end $$;

-- Where some filters for a tenant and pattern have their leaves.
create type outbox.filter_path as (tenant text collate "C", pattern text collate "C", path text collate "C");

create type outbox.filter_trial as (place bigint, seq bigint, paths outbox.filter_path[]);

create type outbox.filter_pass as (place bigint, subscription integer, unreadable boolean);

-- Works through `trials` until there are `most` passes or its time is up, and then says in
-- `stopped_after` how far it came. A payload that cannot be read passes every filter, marked so.
-- The settings keep the document out of any stored row, where it would be copied for each filter.
create function outbox.try_filters(
    trials outbox.filter_trial[], target integer, most integer,
    out passes outbox.filter_pass[], out stopped_after bigint
) language plpgsql stable set enable_nestloop = on set enable_memoize = off set enable_material = off as $$
declare
    deadline constant timestamptz := outbox.step_deadline();
    -- A named cursor, since a loop over a query would work ahead.
    results no scroll cursor for
        select t.place, e.document is null as unreadable, array(
            select r.subscription from (select (unnest(t.paths)).*) p, lateral (
                select subscription from (
                    -- Not jsonb_path_query, which copies the document.
                    select distinct jsonb_hash(jsonb_array_elements(jsonb_path_query_array(e.document, p.path::jsonpath)))
                ) found (hash), lateral (
                    select subscription from outbox.routes
                    where tenant = p.tenant and pattern = p.pattern and path = p.path and value_hash = hash offset 0
                ) r
                union all
                select subscription from outbox.routes
                where tenant = p.tenant and pattern = p.pattern and path = p.path and e.document is null
                offset 0
            ) r
            where (r.subscription = target) is not false
              and (select e.document @> filter from outbox.subscriptions where number = r.subscription) is not false
        ) as subscriptions
        from unnest(trials) t,
        lateral (select outbox.as_jsonb(payload) as document from outbox.events where seq = t.seq offset 0) e;
    passer integer;
begin
    for result in results loop
        foreach passer in array result.subscriptions loop
            passes := array_append(passes, (result.place, passer, result.unreadable)::outbox.filter_pass);
        end loop;
        if cardinality(passes) >= most or clock_timestamp() > deadline then
            stopped_after := result.place;
            exit;
        end if;
    end loop;
end $$;
