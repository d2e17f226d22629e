-- A relay's turn: route, claim, and look ahead.

create type outbox.prospect as (
    subscription integer,
    version integer, -- null if it was deleted
    -- Not floats, whose digits in JSON depend on a session's settings.
    wait numeric, -- seconds until this relay could claim; null if there is nothing for it
    floor numeric,
    is_held boolean
);

create function outbox.prospects(wants outbox.want[], request outbox.poll_request)
returns outbox.prospect[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    return array(
        select (
            w.subscription, s.version,
            case when next.due is not null then date_part('epoch', least(now() + '1 day', greatest(
                next.due, s.probe_at, s.held_until, now(),
                (select until + least(gap, make_interval(secs => coalesce(1 / s.rate_limit, 0))) from outbox.throttles t
                 where t.subscription = w.subscription and t.relay <> request.relay
                   and outbox.is_throttled(s.rate_limit, s.max_in_flight, s.held_until))
            )) - now()) end,
            -- The margin is for transactions that have chosen a due time and not yet committed.
            date_part('epoch', least(next.due, now() - interval '100 ms')) - 0.00001,
            (s.held_until > now()) is true
        )::outbox.prospect
        from unnest(wants) w
        left join lateral (
            select version, probe_at, held_until, rate_limit, max_in_flight,
                   active and needs <@ request.abilities and number <> all(array(select * from outbox.being_recovered())) as served
            from outbox.subscriptions, outbox.hold_of(number) where number = w.subscription offset 0
        ) s on true
        left join lateral (
            select due from outbox.pending
            where s.served and subscription = w.subscription and due >= to_timestamp(w.floor)
              and outbox.is_claimable(lease, lease_until, request)
            order by due limit 1
        ) next on true
    );
end $$;

-- Adds the subscriptions that routing has just given work to what the relay asked for.
create function outbox.widen_wants(request outbox.poll_request, routed integer[], since double precision)
returns outbox.want[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    return array(
        select (w.subscription, w.count, w.bytes, least(w.floor, since))::outbox.want
        from unnest(request.wants) w
    ) || array(
        select (
            fresh.number,
            case when fresh.number <> all(request.declined) and row_number() over () <= 32
                 then (request.first_want).count * (select coalesce(publish_size, batch_size) from outbox.subscriptions s where s.number = fresh.number)
                 else 0 end,
            (request.first_want).bytes, since
        )::outbox.want
        from (select unnest(routed) except select subscription from unnest(request.wants)) fresh (number)
    );
end $$;

-- Tells the other relays of work that this one has routed and not taken.
create function outbox.offer_left_over(relay_id uuid, routed integer[], since double precision)
returns void language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    perform pg_notify('outbox', json_build_array(relay_id, since::numeric, array_agg(number))::text)
    from unnest(routed) with ordinality r (number, place)
    where (select true from outbox.pending
           where subscription = number and due >= to_timestamp(since) and lease is null
           order by due limit 1)
    group by place / 500; -- a notification holds 8,000 bytes
end $$;

-- A relay's whole turn, in one round trip: route, claim, and learn when to come back.
-- A later release may add results, and fields at the end of the report.
create procedure outbox.poll(
    request_json json, inout report text = null, inout deliveries text = null, inout payloads bytea[] = null
) language plpgsql as $$
declare
    request constant outbox.poll_request := json_populate_record(null::outbox.poll_request, request_json);
    since constant double precision := date_part('epoch', now()) - 0.00001;
    wants outbox.want[] := request.wants;
    routed record;
    recovered_at timestamptz;
    picked tid[];
    prospects outbox.prospect[];
begin
    call outbox.begin_read_committed();
    routed := outbox.route(request.routing_floor);
    if routed.busy then
        set local synchronous_commit = off;
        commit;
        set transaction isolation level read committed;
        wants := outbox.widen_wants(request, routed.subscriptions, since);
    end if;

    if cardinality(wants) > 0 then
        set local synchronous_commit = off;
        select noticed_at into recovered_at from outbox.recovery;
        if not found then
            insert into outbox.recovery values (true, now()) on conflict do nothing;
        elsif recovered_at < now() - request.lease then
            picked := outbox.pick(wants, request);
        end if;
        if cardinality(picked) > 0 then
            select * into deliveries, payloads from outbox.lease(picked, request);
        end if;
        prospects := outbox.prospects(wants, request);
    end if;

    if routed.busy then
        perform outbox.offer_left_over(request.relay, routed.subscriptions, since);
    end if;
    commit;
    report := json_build_array(routed.busy, routed.unmatched, prospects);
end $$;

-- Settling a lane's head and claiming the next in one round trip, for a key that is waited for.
create procedure outbox.settle_and_poll(
    request_json json, outcomes json, health json, threshold integer, disable_after interval,
    inout report text = null, inout deliveries text = null, inout payloads bytea[] = null,
    inout changed integer[] = null, inout deferred integer[] = null
) language plpgsql as $$
begin
    call outbox.settle(outcomes, health, threshold, disable_after, changed, deferred);
    call outbox.poll(request_json, report, deliveries, payloads);
end $$;
