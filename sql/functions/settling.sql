-- From a relay's hands to history, a retry or a dead letter.

create type outbox.outcome as (
    event_seq bigint,
    subscription integer,
    lease bigint,
    verdict text, -- delivered, retry, split or regrouped (out of a failed batch), later, dead or released
    attempt integer,
    seconds real, -- null if no request was made
    status smallint,
    error_code text,
    error text,
    response text,
    trace_id text,
    delay double precision,
    chunks_sent integer,
    version integer -- of the subscription, for a dead letter
);

-- The relay's own events. Their key lets erasure find them.
create function outbox.announce(event_type text, s outbox.subscriptions, event_key text, details jsonb)
returns void language plpgsql as $$
begin
    set local outbox.announcing = 'on';
    with notice as (
        insert into outbox.events (type, tenant, key, payload)
        values (event_type, nullif(s.tenant, '*'), event_key,
                (jsonb_build_object('subscription_id', s.id, 'subscription_name', s.name) || details)::json)
        returning id, seq, tenant
    )
    insert into outbox.hidden (event_id, event_seq)
    select id, seq from notice where tenant is not null and not s.self_service;
    set local outbox.announcing = 'off';
end $$;

-- Deletes pending rows that the caller has locked, and gives each lane that lost its head a new
-- one. Returns the subscriptions that have new heads.
create function outbox.finish(rows tid[]) returns integer[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    heads outbox.pending[];
    successors tid[];
    promoted integer[];
begin
    with gone as (delete from outbox.pending p where ctid = any(rows) returning p)
    select array_agg(p) into heads from gone where (p).lane is not null and ((p).due is not null or (p).held);
    if heads is null then
        return '{}';
    end if;
    successors := array(
        select next.ctid from unnest(heads) h,
        lateral (select ctid from outbox.pending p
                 where p.subscription = h.subscription and p.lane = h.lane and p.position > h.position
                 order by p.position limit 1 for update) next
    );
    with next as (
        update outbox.pending set due = clock_timestamp() where ctid = any(successors) and due is null and not held
        returning subscription
    )
    select coalesce(array_agg(distinct subscription), '{}') into promoted from next;
    return promoted;
end $$;

-- Makes a dead letter. Returns whether its pending row stays, to hold the lane.
create function outbox.bury(row_id tid, o outbox.outcome) returns boolean language plpgsql as $$
declare
    p outbox.pending;
    s outbox.subscriptions;
    event record;
begin
    select * into p from outbox.pending where ctid = row_id;
    select * into s from outbox.subscriptions where number = o.subscription;
    if not found then
        return false;
    end if;
    insert into outbox.dead (event_seq, subscription, attempts, error_code, error, size_cap, message_id)
    values (o.event_seq, o.subscription, o.attempt, o.error_code, o.error, p.size_cap, p.message_id);
    select id, type into event from outbox.events where seq = o.event_seq;
    if not starts_with(event.type, 'outbox.') then
        perform outbox.announce('outbox.delivery.dead', s, event.id::text, jsonb_build_object(
            'event_id', event.id, 'event_type', event.type, 'attempts', o.attempt, 'error_code', o.error_code
        ));
    end if;
    if s.hold_on_dead_letter and p.lane is not null and p.due is not null then
        update outbox.pending set held = true, due = null, lease = null, lease_until = null where ctid = row_id;
        return true;
    end if;
    return false;
end $$;

-- Applies the outcomes whose lease still stands; a stale one changes nothing. Returns the
-- subscriptions whose lanes have new heads.
create function outbox.apply_outcomes(outcomes json) returns integer[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    finished tid[];
    other_rows tid[];
    others outbox.outcome[];
    o outbox.outcome;
    settled_at timestamptz;
begin
    -- Only a lane needs the lock, and a dead letter, whose notice an erasure must find. Looking for
    -- those costs more than a lock that is free.
    if not outbox.try_lock_lanes() then
        perform outbox.lock_lanes(exclusive => false) where exists (
            select from json_populate_recordset(null::outbox.outcome, outcomes) given
            where given.verdict = 'dead' or (select lane is not null from outbox.pending
                                             where event_seq = given.event_seq and subscription = given.subscription)
        );
    end if;
    set local lock_timeout = '2s'; -- routing waits for this transaction
    with owned as materialized (
        select case when given.verdict = 'delivered' then given else outbox.in_view_of_receipt(given, whole) end as given,
               row, (whole).size_cap
        from json_populate_recordset(null::outbox.outcome, outcomes) given,
        lateral (
            select ctid as row, p as whole from outbox.pending p
            where event_seq = given.event_seq and subscription = given.subscription and lease = given.lease
            for update
        ) p
    ), logged as (
        insert into outbox.attempt_log
        select event_seq, clock_timestamp(), subscription, attempt, seconds, size_cap, status, error_code,
               error, response, trace_id
        from (select (given).*, size_cap from owned) attempts where seconds is not null
    )
    select array_agg(row) filter (where (given).verdict = 'delivered'),
           array_agg(row) filter (where (given).verdict <> 'delivered'),
           array_agg(given) filter (where (given).verdict <> 'delivered')
    into finished, other_rows, others from owned;

    settled_at := clock_timestamp(); -- once, so that a batch is due again all together
    for place in 1 .. coalesce(cardinality(others), 0) loop
        o := others[place];
        if o.version <> (select version from outbox.subscriptions where number = o.subscription) then
            o.verdict := 'retry'; -- what has changed meanwhile may be its mend
            o.delay := 0;
        end if;
        if o.verdict <> 'dead' then
            update outbox.pending set
                lease = null, lease_until = null, watched = false,
                lost_leases = case when o.verdict = 'released' then lost_leases else 0 end,
                attempts = case when o.verdict = 'retry' then o.attempt else attempts end,
                alone = alone or o.verdict = 'split',
                put_off = o.verdict = 'later' or (put_off and o.verdict = 'released'),
                chunks_sent = coalesce(o.chunks_sent, 0),
                due = case when due is null or o.verdict = 'released' then due
                           else settled_at + make_interval(secs => coalesce(o.delay, 0)) end
            where ctid = other_rows[place];
        elsif not outbox.bury(other_rows[place], o) then
            finished := array_append(finished, other_rows[place]);
        end if;
    end loop;
    return outbox.finish(finished);
end $$;

-- `changed`: subscriptions worth a claim now. `deferred`: those whose health must be sent again.
create procedure outbox.settle(
    outcomes json, health json, threshold integer, disable_after interval,
    inout changed integer[] = null, inout deferred integer[] = null
) language plpgsql as $$
declare
    reports outbox.health[];
    h outbox.health;
begin
    call outbox.begin_read_committed();
    reports := outbox.health_that_counts(health);
    changed := outbox.apply_outcomes(outcomes);
    deferred := '{}';
    foreach h in array reports loop
        if h.hold > 0 then
            perform outbox.record_hold(h.subscription, make_interval(secs => h.hold));
        end if;
        if outbox.record_health(h, threshold, disable_after) then
            changed := changed || h.subscription;
        else
            deferred := deferred || h.subscription;
        end if;
    end loop;
    commit;
end $$;
