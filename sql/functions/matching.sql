-- Which subscriptions get an event.

-- The patterns that fit a type. "*" leaves out the relay's own events.
create function outbox.patterns(event_type text) returns text[] language plpgsql immutable strict as $$
declare
    patterns text[] := array[event_type];
    parts constant text[] := string_to_array(event_type, '.');
    prefix text := '';
begin
    for part in 1 .. cardinality(parts) - 1 loop
        prefix := prefix || parts[part] || '.';
        patterns := patterns || (prefix || '*');
    end loop;
    if not starts_with(event_type, 'outbox.') then
        patterns := patterns || '*'::text;
    end if;
    return patterns;
end $$;

-- For searches: `wanted` is a name, a pattern, or null for any. Postgres inlines this.
create function outbox.is_of_type(event_type text, wanted text) returns boolean language sql immutable
return wanted is null or wanted = '*' or event_type = wanted collate "C"
    or (right(wanted, 2) = '.*' and starts_with(event_type, left(wanted, -1) collate "C"));

-- The subscriptions whose tenant ('' for none) and patterns fit. Postgres inlines this.
create function outbox.candidates(event_tenant text, event_type text) returns setof integer
language sql stable as $$
    select r.subscription from unnest(array[event_tenant, '*']) t, unnest(outbox.patterns(event_type)) p,
    lateral (select subscription from outbox.routes
             where tenant = t collate "C" and pattern = p collate "C" offset 0) r
$$;

-- The same, narrowed to `target` if there is one. Those with filters may be very many, so they come
-- as one row for each path, with no subscription. Postgres inlines this.
create function outbox.fitting_routes(event_tenant text, event_type text, target integer)
returns table (tenant text, pattern text, path text, subscription integer) language sql stable as $$
    with recursive fit as (
        select r.* from unnest(array[event_tenant, '*']) t, unnest(outbox.patterns(event_type)) p,
        lateral (select tenant, pattern, path from outbox.routes
                 where tenant = t collate "C" and pattern = p collate "C" order by path limit 1) r
        where target is null
        union all
        select r.* from fit,
        lateral (select tenant, pattern, path from outbox.routes
                 where tenant = fit.tenant and pattern = fit.pattern and path > fit.path order by path limit 1) r
    )
    select fit.*, r.subscription from fit left join lateral (
        select subscription from outbox.routes
        where fit.path = '' and tenant = fit.tenant and pattern = fit.pattern and path = '' offset 0
    ) r on true
    union all
    select * from (select tenant, pattern, path, subscription from outbox.routes where subscription = target offset 0) r
    where target is not null and tenant in (event_tenant collate "C", '*')
      and pattern = any(outbox.patterns(event_type) collate "C")
$$;

-- When a step that starts now should stop. A pass has a few, and must fit in a statement's time.
create function outbox.step_deadline() returns timestamptz language sql volatile
return clock_timestamp() + least('100 ms', nullif(current_setting('statement_timeout'), '0')::interval / 10);

create function outbox.lane(tenant text, key text, deliver_at timestamptz) returns text
language sql immutable
return case when deliver_at is null then coalesce(length(tenant) || ' ' || tenant, ' ') || key end;

create type outbox.match as (
    event_seq bigint, event_id uuid, subscription integer, size integer, lane text collate "C",
    deliver_at timestamptz, unreadable boolean, message_id uuid, size_cap integer
);

-- The one place where events meet subscriptions. Works through `seqs` as they are listed, as far as
-- is quick, and names the last it did. `purpose` is 'route', 'backfill' or 'replay'; `target`
-- narrows it to one subscription. `unmatched` leaves out the relay's own events. `missing` are
-- the numbers that have no event.
create function outbox.match_events(
    seqs bigint[], sizes integer[], purpose text, target integer,
    out matches outbox.match[], out through bigint, out unmatched integer, out missing bigint[]
) language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
set enable_nestloop = off set enable_mergejoin = off
as $$
declare
    most_rows constant integer := 5000;
    most_bytes constant integer := 32 * 1024 * 1024;
begin
    with event as materialized (
        select e.*, place
        from unnest(seqs, sizes) with ordinality given (seq, size, place),
        lateral (select seq, id, coalesce(tenant, '') as tenant, type, deliver_at, created_at,
                        outbox.lane(tenant, key, deliver_at) as lane,
                        coalesce(given.size, octet_length(payload::text)) as size
                 from outbox.events where seq = given.seq offset 0) e
    ), any_kind as materialized (
        -- Postgres computes these rows only as far as they are read.
        select tenant, type, routes.*, row_number() over so_far as kinds, sum(work) over so_far as total_work
        from (select tenant, type from event group by tenant, type order by min(place)) k,
        lateral (select array_agg(distinct subscription) filter (where path = '') as unfiltered,
                        array_agg((r.tenant, pattern, path)::outbox.filter_path) filter (where path <> '') as paths,
                        count(*) as work
                 from outbox.fitting_routes(k.tenant, k.type, target) r) routes
        window so_far as (rows unbounded preceding)
    ), kind as materialized (
        select * from any_kind limit (select kinds from any_kind where total_work >= most_rows limit 1)
    ), affordable as materialized (
        -- Seldom needed, so the cheap bound is tried first.
        select case when cardinality(seqs) * (select max(work) from kind) > most_rows
                      or (select sum(size) from event) > most_bytes
        then (
            select max(place) from (
                select place, sum(work) over earlier as rows_before, sum(size) over earlier as bytes_before
                from event join kind using (tenant, type)
                window earlier as (order by place rows between unbounded preceding and 1 preceding)
            ) running where rows_before is null or (rows_before < most_rows and bytes_before < most_bytes)
        ) else cardinality(seqs) end as places
    ), tried as materialized (
        select * from outbox.try_filters(array(
            select (place, seq, paths)::outbox.filter_trial from event join kind using (tenant, type)
            where paths is not null and place <= (select places from affordable) order by place
        ), target, most_rows) where exists (select from kind where paths is not null)
    ), cut as materialized (
        select coalesce((select stopped_after from tried), places) as places from affordable
    ), pair as materialized (
        select e.*, unnest(unfiltered) as subscription, false as unreadable
        from event e join kind using (tenant, type) where place <= (select places from cut)
        union all
        select e.*, subscription, unreadable
        from (select distinct * from unnest((select passes from tried))) passed join event e using (place)
    ), taker as materialized (
        select p.*, s.* from (select distinct subscription, type from pair) p,
        lateral (select ordered, self_service, started_at,
                        case when purpose = 'replay' and target is not null then 0 else starting_seq end as first_seq,
                        (select min(next_seq) from (select next_seq from outbox.backfills
                         where subscription = number and purpose = 'route' offset 0) own) as backfilled_from
                 from outbox.subscriptions where number = p.subscription offset 0) s
        where not s.self_service or outbox.is_published(p.type)
    )
    select array_agg(
               (e.seq, e.id, subscription, e.size, case when s.ordered then e.lane end, e.deliver_at,
                e.unreadable, null, null)::outbox.match
           ),
           seqs[(select places from cut)],
           (select count(*) from event where place <= (select places from cut) and not starts_with(type, 'outbox.'))
               - count(distinct e.seq) filter (where not starts_with(e.type, 'outbox.')),
           case when (select count(*) from event) < cardinality(seqs)
                then array(select unnest(seqs) except select seq from event) end
    into matches, through, unmatched, missing
    from pair e join taker s using (subscription, type)
    -- By time too, since the numbering of events can be restarted.
    where (e.seq >= s.first_seq or e.created_at > s.started_at) and (e.seq >= s.backfilled_from) is not true
      and not (s.self_service and outbox.is_hidden(e.id));
    perform outbox.require_full_view();
end $$;
