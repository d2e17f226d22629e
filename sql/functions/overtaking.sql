-- Which unrouted events go ahead of a burst. A flow is the events of one type and tenant.
--
-- Rows are compared as pairs, and sorting is off, so that the primary key is no way to read them.

-- Up to `most` of the flows in a range that have events waiting, with one for all that differ only
-- in `ignored_bits`. It goes round from a random start, so none is left out for long; and
-- downwards, so that it meets a flow at its newest row and not at those already deleted.
create function outbox.sample_flows(low bigint, high bigint, ignored_bits bigint, from_seq bigint, most integer)
returns bigint[] language plpgsql stable as $$
declare
    start constant bigint := (low + floor(random() * (high - low))::bigint) & ~ignored_bits;
    flows bigint[] := '{}';
    bottom bigint := low;
    top bigint := start - 1;
    next bigint;
begin
    for half in 1 .. 2 loop
        while cardinality(flows) < most loop
            select flow & ~ignored_bits into next from outbox.unrouted
            where flow between bottom and top and event_seq >= from_seq order by flow desc, event_seq desc limit 1;
            exit when not found;
            flows := flows || next;
            top := next - 1;
        end loop;
        bottom := start;
        top := high;
    end loop;
    return flows;
end $$;

-- A few of the oldest events of each flow, taking turns. However early the list is cut, it holds
-- no event without the earlier ones of its lane. Stable, because that needs a single snapshot.
create function outbox.overtakers(floor_seq bigint, out seqs bigint[], out sizes integer[])
language plpgsql stable set enable_sort = off as $$
declare
    budget constant integer := 250;
    tenant_bits constant bigint := (1::bigint << 31) - 1;
    extent constant bigint := (1::bigint << 62) - 1;
    oldest outbox.unrouted;
    types bigint[];
    flows bigint[];
begin
    select * into oldest from outbox.unrouted where event_seq >= floor_seq order by event_seq limit 1;
    types := outbox.sample_flows(~extent, extent - 1, tenant_bits, oldest.event_seq, 2 * budget);
    flows := array(
        select unnest(outbox.sample_flows(
            type, type + tenant_bits, 0, oldest.event_seq, greatest(3, budget / cardinality(types))
        )) from unnest(types) type
    );
    if flows <@ array_remove(array[oldest.flow], null) then
        return;
    end if;
    with share as (
        -- Spreading over many tenants wins a type no more, nor over many types a tenant.
        select flow, greatest(
            1, budget / cardinality(types) / count(*) over (partition by flow & ~tenant_bits),
            budget / (select count(distinct f & tenant_bits) from unnest(flows) f)
                   / count(*) over (partition by flow & tenant_bits)
        ) as events
        from unnest(flows) flow
    ), picked as materialized (
        select u.*, share.events / count(*) over (partition by share.flow) as allowance from share, lateral (
            select event_seq, size, lane_hash, row_number() over (order by flow, event_seq rows current row) as turn
            from outbox.unrouted where (flow, event_seq) >= (share.flow, oldest.event_seq) and flow <= share.flow
            order by flow, event_seq limit share.events
        ) u
    ), lane as (
        -- What a flow leaves of its share goes to the earlier events of its lanes.
        select lane_hash, min(turn) as turn, max(event_seq) as last_seq, sum(allowance)::bigint as events
        -- Rows of version 1 do not say which lanes they are in.
        from picked where lane_hash is not null and oldest.flow is not null group by lane_hash
    ), chosen as (
        select event_seq, size, turn from picked where lane_hash is null
        union all
        select event_seq, size, lane.turn + place - 1 from lane, lateral (
            select event_seq, size, row_number() over (order by lane_hash, event_seq rows current row) as place
            from outbox.unrouted
            where (lane_hash, event_seq) >= (lane.lane_hash, oldest.event_seq) and lane_hash <= lane.lane_hash
            order by lane_hash, event_seq limit lane.events
        ) u where event_seq <= lane.last_seq
    )
    select array_agg(event_seq), array_agg(size) into seqs, sizes
    from (select * from chosen order by turn, random() limit 1000) in_turn;
end $$;
