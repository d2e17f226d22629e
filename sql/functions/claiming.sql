-- From pending deliveries to a relay's hands.

-- `floor` is a due time, in seconds since 1970, below which the relay expects nothing. It keeps
-- scans off the dead rows that an old snapshot preserves. Sweeps lower it when it is wrong.
create type outbox.want as (subscription integer, count integer, bytes integer, floor double precision);

create type outbox.poll_request as (
    relay uuid,
    token bigint, -- of this claim; a relay counts them up
    live_since bigint, -- the relay may still have what it claimed from this token on,
    live_tokens bigint[], -- and with these older ones
    lease interval,
    timeout interval,
    size_cap integer,
    abilities text[],
    routing_floor bigint,
    wants outbox.want[],
    large_bytes integer, -- room for large payloads, over all subscriptions
    first_want outbox.want, -- in requests, for a subscription that routing has just given work
    declined integer[] -- subscriptions that get no such first claim
);

create function outbox.is_free(lease_until timestamptz) returns boolean language sql stable
return lease_until is null or lease_until < now();

-- A jump of the clock can end a lease early. Even then, a relay does not claim what it has.
create function outbox.is_claimable(lease bigint, lease_until timestamptz, request outbox.poll_request)
returns boolean language sql stable
return lease_until is null or (
    lease_until < now()
    and (lease between request.live_since and request.token or lease = any(request.live_tokens)) is not true
);

-- Such a subscription is served by one relay at a time, which counts in memory. So is one that has
-- lately been held, since several relays would each try for more, and each try would hold them all.
create function outbox.is_throttled(rate_limit double precision, max_in_flight integer, held_until timestamptz)
returns boolean language sql stable
return rate_limit is not null or max_in_flight is not null or (held_until > now() - interval '5 minutes') is true;

create function outbox.take_throttle(s outbox.subscriptions, request outbox.poll_request)
returns boolean language plpgsql as $$
begin
    if not pg_try_advisory_xact_lock(1869968483, s.number) then
        return false;
    end if;
    insert into outbox.throttles as t
    values (s.number, request.relay, clock_timestamp() + request.lease,
            make_interval(secs => coalesce(1 / s.rate_limit, 0)))
    on conflict (subscription) do update set relay = excluded.relay, until = excluded.until, gap = excluded.gap
    where t.relay = excluded.relay or t.until + least(t.gap, excluded.gap) < now();
    return found;
end $$;

-- The one delivery that may try an open circuit now. An untried one goes first, so that a few
-- bad events cannot keep the circuit open. It waits if it is over `largest` bytes.
create function outbox.pick_probe(
    s outbox.subscriptions, request outbox.poll_request, largest integer, out probe tid, out probe_size integer
) language plpgsql as $$
declare
    untried_only boolean;
begin
    perform from outbox.subscriptions where number = s.number and probe_at <= now()
    for no key update skip locked;
    if not found then
        return;
    end if;
    perform outbox.put_off_retimed(s.number); -- or one of those would use up the probe
    foreach untried_only in array array[true, false] loop
        select ctid, size into probe, probe_size from outbox.pending p
        where subscription = s.number and due <= now() and outbox.is_claimable(lease, lease_until, request)
          and (not untried_only or attempts = 0 and ( -- some failures spend no attempt
              select true from outbox.attempt_log a where a.event_seq = p.event_seq and a.subscription = s.number limit 1
          ) is null)
        order by due limit 1 for update skip locked;
        if probe_size > largest then
            probe := null;
            return;
        elsif found then
            update outbox.subscriptions
            set probes = probes + 1, probe_at = now() + coalesce(s.timeout, request.timeout) + '1 second'
            where number = s.number;
            return;
        end if;
    end loop;
end $$;

-- In a batch, each head brings the events that wait behind it. Holding the head holds the lane.
create function outbox.with_followers(heads tid[], wants outbox.want[], request outbox.poll_request)
returns tid[] language plpgsql as $$
begin
    return array(
        with head as materialized (
            select h.row, h.place, p.*, count(*) over (partition by p.subscription) as heads
            from unnest(heads) with ordinality h (row, place),
            lateral (select subscription, lane, position, alone from outbox.pending where ctid = h.row offset 0) p
        )
        select run.row from head join unnest(wants) w using (subscription),
        lateral (
            select head.row, head.position
            union all
            select row, position from (
                select row, position, bool_or(alone) over so_far as broken, sum(size) over so_far as bytes
                from (
                    select p.ctid as row, p.position, p.alone, p.size from outbox.pending p
                    where p.subscription = head.subscription and p.lane = head.lane
                      and p.position > head.position and head.lane is not null and not head.alone
                    order by p.position
                    limit greatest(0, least(w.count / head.heads, (
                        select coalesce(publish_size, batch_size) from outbox.subscriptions where number = head.subscription
                    )) - 1)
                    for update
                ) behind window so_far as (order by position)
            ) counted where not broken and bytes <= least(request.size_cap, w.bytes / head.heads)
        ) run
        order by head.place, run.position
    );
end $$;

-- Locks the rows to lease, in the order to send them.
create function outbox.pick(wants outbox.want[], request outbox.poll_request) returns tid[]
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    large constant integer := 16384;
    reserve constant integer := 48 * 1024 * 1024; -- more room, but only for a subscription's first row
    room bigint := request.large_bytes;
    want record;
    probe record;
    open_wants outbox.want[] := '{}';
    batching boolean := false;
    probes tid[] := '{}';
    picked tid[];
begin
    for want in
        select w, s.number, coalesce(s.publish_size, s.batch_size) as batch_size, s.probe_at is not null as probing,
               outbox.is_throttled(s.rate_limit, s.max_in_flight, held_until) as limited,
               case when num_nonnulls(s.probe_at, s.rate_limit, s.max_in_flight, held_until) > 0 then s.whole end as s
        from unnest(wants) w,
        lateral (select *, s as whole from outbox.subscriptions s, outbox.hold_of(number)
                 where number = w.subscription offset 0) s
        where w.count > 0 and s.active and s.needs <@ request.abilities and (held_until > now()) is not true
          and s.number <> all(array(select * from outbox.being_recovered()))
    loop
        if want.limited then
            continue when not outbox.take_throttle(want.s, request);
        end if;
        if want.probing then
            -- Probes leave the reserve to subscriptions that are well.
            probe := outbox.pick_probe(want.s, request, case when room > 0 then 2147483647 else large end);
            if probe.probe is not null then
                probes := probes || probe.probe;
                room := room - probe.probe_size;
            end if;
        else
            open_wants := array_append(open_wants, want.w);
            batching := batching or want.batch_size > 1;
        end if;
    end loop;

    picked := array(
        select row from (
            select row, size, p.bytes = size as is_first,
                   sum(size) filter (where size > large) over (rows unbounded preceding) as large_bytes
            from unnest(open_wants) w,
            lateral (
                select row, size, sum(size) over (rows unbounded preceding) as bytes from (
                    select ctid as row, size from outbox.pending
                    where subscription = w.subscription
                      and due >= to_timestamp(w.floor) and due <= now()
                      and outbox.is_claimable(lease, lease_until, request)
                    order by due limit w.count for update skip locked
                ) oldest
            ) p where p.bytes - p.size < w.bytes
        ) fitting where size <= large or large_bytes - size < room + reserve * is_first::integer
    );
    if batching then
        picked := outbox.with_followers(picked, open_wants, request);
    end if;
    return probes || picked;
end $$;

-- [traceparent, tracestate, trace id, sampled], or null if the producer's context is malformed.
create function outbox.read_trace(traceparent text, tracestate text) returns json language sql stable
return case when octet_length(traceparent) = 55 and translate(traceparent, '123456789abcdef', repeat('0', 15))
                     = '00-00000000000000000000000000000000-0000000000000000-00'
                 and starts_with(traceparent, '00') and substr(traceparent, 4, 32) <> repeat('0', 32)
                 and substr(traceparent, 37, 16) <> repeat('0', 16)
    then json_build_array(
        traceparent, case when length(tracestate) between 1 and 512 and tracestate !~ '[^ -~]' then tracestate end,
        substr(traceparent, 4, 32), strpos('13579bdf', right(traceparent, 1)) > 0
    ) end;

-- Payloads travel beside the JSON, as bytes, so that nothing parses them. A later release may add
-- fields at the end of a row. This is the last check that each row goes to the right place.
create function outbox.lease(picked tid[], request outbox.poll_request, out deliveries text, out payloads bytea[])
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    refused outbox.delivery_key[];
begin
    with leased as (
        update outbox.pending p
        set lease = request.token, lease_until = clock_timestamp() + request.lease,
            size_cap = coalesce(p.size_cap, request.size_cap), watched = false,
            -- Many deliveries are lost together, so past two losses only one under watch is blamed.
            lost_leases = p.lost_leases + (p.lease is not null and (p.lost_leases < 2 or p.watched))::integer
        from unnest(picked) with ordinality chosen (row, place) where p.ctid = chosen.row
        returning p.*, chosen.place
    ), owners as materialized (
        -- As documents, since a join could take time in proportion to rows times subscriptions.
        select jsonb_object_agg(subscription, s.tenant) as tenants,
               jsonb_object_agg(subscription, true) filter (where s.self_service) as self_service
        from (select distinct subscription from leased) claimed
        left join lateral (select tenant, self_service from outbox.subscriptions where number = subscription offset 0) s on true
    )
    select json_agg(json_build_array(
               p.event_seq, p.subscription, coalesce(p.message_id, e.id), e.type, e.key, e.tenant,
               to_char(e.created_at at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'),
               greatest(0, date_part('epoch', now() - greatest(e.created_at, e.deliver_at))),
               outbox.read_trace(e.traceparent, e.tracestate), p.attempts, p.chunks_sent, p.size_cap,
               p.alone, p.unreadable, p.due is null, p.lost_leases,
               case when p.lost_leases > 0 or p.attempts > 0 or p.alone
                    then outbox.seconds_on_receipt(p.event_seq, p.subscription, p.message_id, p.event_id) is not null
                    else false end,
               case when not p.self_service then e.metadata::text end, p.position
           )) filter (where e.id is not null),
           array_agg(convert_to(e.payload::text, 'UTF8')) filter (where e.id is not null),
           array_agg((p.event_seq, p.subscription)::outbox.delivery_key) filter (where e.id is null)
    into deliveries, payloads, refused
    from (select leased.*, tenants ->> subscription::text as tenant,
                 self_service -> subscription::text is not null as self_service
          from leased, owners order by place) p
    left join lateral (
        select * from outbox.events where seq = p.event_seq and (id = p.event_id) is not false
           and outbox.may_receive(p.tenant, p.self_service, tenant, type, id)
           and (deliver_at is null or outbox.has_come(seq))
        offset 0
    ) e on true;

    if refused is not null then
        perform outbox.require_full_view();
        update outbox.pending p set lease = null, lease_until = null from unnest(refused) r
        where p.event_seq = r.event_seq and p.subscription = r.subscription;
        perform outbox.put_off_retimed(subscription) from (select distinct subscription from unnest(refused)) r;
        perform outbox.mend(array(
            select v::outbox.violation from unnest(refused) r,
            lateral (select * from outbox.violations()
                     where event_seq = r.event_seq and subscription = r.subscription offset 0) v
        )) where outbox.try_lock_lanes(); -- whoever has that lock may be waiting for these rows
    end if;
end $$;

-- Extends the leases that still stand, and returns their places in `leases`, counted from 0.
create procedure outbox.renew(relay_id uuid, duration interval, leases json, inout renewed integer[] = null)
language plpgsql as $$
begin
    call outbox.begin_read_committed();
    renewed := outbox.extend_leases(relay_id, duration, leases);
    commit;
end $$;

create function outbox.extend_leases(relay_id uuid, duration interval, leases json) returns integer[]
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    rows tid[];
    places integer[];
    subscriptions integer[];
begin
    select array_agg(p.ctid), array_agg(l.place - 1), array_agg(distinct p.subscription)
    into rows, places, subscriptions
    from json_array_elements(leases) with ordinality l (lease, place),
    lateral (
        select ctid, subscription from outbox.pending
        where event_seq = (l.lease ->> 0)::bigint and subscription = (l.lease ->> 1)::integer
          and lease = (l.lease ->> 2)::bigint
        for update skip locked
    ) p;
    update outbox.pending set lease_until = clock_timestamp() + duration where ctid = any(rows);
    update outbox.throttles set until = clock_timestamp() + duration
    where subscription = any(subscriptions) and relay = relay_id;
    return coalesce(places, '{}');
end $$;
