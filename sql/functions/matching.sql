-- Which subscriptions get an event.

-- Postgres accepts as json some texts that it cannot hold as jsonb.
create function outbox.as_jsonb(payload json) returns jsonb language plpgsql immutable as $$
begin
    return payload::jsonb;
exception when data_exception or program_limit_exceeded or statement_too_complex or feature_not_supported then
    return null;
end $$;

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

-- The subscriptions whose tenant ('' for none) and patterns fit. Postgres inlines this.
create function outbox.candidates(event_tenant text, event_type text) returns setof integer
language sql stable as $$
    select r.subscription from unnest(array[event_tenant, '*']) t, unnest(outbox.patterns(event_type)) p,
    lateral (select subscription from outbox.routes
             where tenant = t collate "C" and pattern = p collate "C" offset 0) r
$$;

create function outbox.lane(tenant text, key text, deliver_at timestamptz) returns text
language sql immutable
return case when deliver_at is null then coalesce(length(tenant) || ' ' || tenant, ' ') || key end;

create type outbox.match as (
    event_seq bigint, event_id uuid, subscription integer, size integer, lane text collate "C",
    deliver_at timestamptz, unreadable boolean, message_id uuid, size_cap integer
);

-- The one place where events meet subscriptions. Works through `seqs` in order, as far as is
-- quick, and says how far that was. `purpose` is 'route', 'backfill' or 'replay'; `target`
-- narrows it to one subscription. `unmatched` leaves out the relay's own events. `missing` are
-- the numbers that have no event.
create function outbox.match_events(
    seqs bigint[], sizes integer[], purpose text, target integer,
    out matches outbox.match[], out through bigint, out unmatched integer, out missing bigint[]
) language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    most_rows constant integer := 5000;
    most_bytes constant integer := 32 * 1024 * 1024;
begin
    with event as materialized (
        select e.*, coalesce(given.size, octet_length(e.payload::text)) as size
        from unnest(seqs, sizes) given (seq, size),
        lateral (select seq, id, coalesce(tenant, '') as tenant, type, payload, deliver_at, created_at,
                        outbox.lane(tenant, key, deliver_at) as lane
                 from outbox.events where seq = given.seq offset 0) e
    ), kind as materialized (
        select tenant, type, min(seq) as oldest, array(
            select distinct candidate from outbox.candidates(tenant, type) candidate
            where (candidate = target) is not false
        ) as candidates
        from event group by tenant, type
    ), cut as materialized (
        -- Seldom needed, so the cheap bound is tried first.
        select case when cardinality(seqs) * (select max(cardinality(candidates)) from kind) > most_rows
                      or (select sum(size) from event) > most_bytes
        then (
            select max(seq) from (
                select seq, sum(cardinality(candidates)) over earlier as rows_before,
                       sum(size) over earlier as bytes_before
                from event join kind using (tenant, type)
                window earlier as (order by seq rows between unbounded preceding and 1 preceding)
            ) running where rows_before is null or (rows_before < most_rows and bytes_before < most_bytes)
        ) else seqs[cardinality(seqs)] end as through
    ), taker as materialized (
        select kind.tenant, kind.type, s.*
        from kind, unnest(candidates) candidate,
        lateral (select number, filter, ordered, self_service, started_at,
                        case when purpose = 'replay' and target is not null then 0 else starting_seq end as first_seq,
                        (select min(next_seq) from outbox.backfills
                         where subscription = number and purpose = 'route') as backfilled_from
                 from outbox.subscriptions where number = candidate offset 0) s
        where oldest <= (select cut.through from cut) and (not s.self_service or outbox.is_published(kind.type))
    ), parsed as materialized (
        select seq, id, tenant, type, size, lane, deliver_at, created_at,
               case when (tenant, type) in (select tenant, type from taker where filter is not null)
                    then outbox.as_jsonb(payload) end as document
        from event where seq <= (select cut.through from cut)
    )
    select array_agg(
               (e.seq, e.id, s.number, e.size, case when s.ordered then e.lane end, e.deliver_at,
                s.filter is not null and e.document is null, null, null)::outbox.match
           ),
           (select cut.through from cut),
           (select count(*) from parsed where not starts_with(type, 'outbox.'))
               - count(distinct e.seq) filter (where not starts_with(e.type, 'outbox.')),
           case when (select count(*) from event) < cardinality(seqs)
                then array(select unnest(seqs) except select seq from event) end
    into matches, through, unmatched, missing
    from parsed e join taker s using (tenant, type)
    -- By time too, since the numbering of events can be restarted.
    where (e.seq >= s.first_seq or e.created_at > s.started_at) and (e.seq >= s.backfilled_from) is not true
      and (e.document @> s.filter) is not false and not (s.self_service and outbox.is_hidden(e.id));
    perform outbox.require_full_view();
end $$;
