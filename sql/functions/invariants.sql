-- The queue's invariants, and their repair.

create type outbox.violation as (rule text, event_seq bigint, subscription integer);

-- Everything that breaks an invariant, which is nothing after any commit of this package's.
-- Postgres inlines this, so a condition on event_seq narrows the search.
create function outbox.violations() returns setof outbox.violation language sql stable as $$
    select broken.rule, p.event_seq, p.subscription
    from outbox.pending p
    left join lateral (select number, tenant, self_service from outbox.subscriptions
                       where number = p.subscription offset 0) s on true
    left join lateral (select id, tenant, type from outbox.events where seq = p.event_seq offset 0) e on true,
    lateral (select case
        when s.number is null then
            case when (select true from outbox.removals where subscription = p.subscription) is null
                 then 'no subscription' end
        when e.id is null or e.id <> p.event_id then
            case when e.id is not null or (select true from outbox.retimed where event_seq = p.event_seq limit 1) is null
                 then 'no event' end
        when not outbox.fits_tenant(s.tenant, e.tenant) then 'wrong tenant'
        when not outbox.may_receive(s.tenant, s.self_service, e.tenant, e.type, e.id) then 'not for the tenant'
        when p.lane is not null and (p.due is not null or p.held) <> ((
            select position from outbox.pending ahead
            where ahead.subscription = p.subscription and ahead.lane = p.lane and ahead.position < p.position
            order by ahead.position desc limit 1
        ) is null) then case when p.due is null and not p.held then 'no head' else 'second head' end
    end as rule offset 0) broken
    where broken.rule is not null
    union all
    select 'dead letter with no event', event_seq, subscription from outbox.dead d
    where open and (select true from outbox.events where seq = d.event_seq) is null
    union all
    select 'below a floor', event_seq, null from outbox.unrouted
    where event_seq < (select max(routing_floor) from outbox.live_relays)
$$;

-- Repairs what it safely can, and returns that. A second head that is being sent, or is a held
-- dead letter, is left, and each relay lowers its own floor. The caller holds the lanes' lock.
create function outbox.mend(broken outbox.violation[]) returns outbox.violation[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    v outbox.violation;
    mended outbox.violation[] := '{}';
    strays outbox.delivery_key[];
begin
    foreach v in array broken loop
        if v.rule in ('no head', 'second head') then
            update outbox.pending set due = case when v.rule = 'no head' then clock_timestamp() end
            where event_seq = v.event_seq and subscription = v.subscription
              and (v.rule = 'no head' or (not held and outbox.is_free(lease_until)));
            continue when not found;
        elsif v.rule = 'dead letter with no event' then
            perform outbox.delete_history(array[v.event_seq]);
        elsif v.rule = 'below a floor' then
            continue;
        else
            -- Another tenant's event is kept as a dead letter; one that is not for tenants, as discarded.
            insert into outbox.dead (event_seq, subscription, attempts, error_code, error, size_cap, message_id, discarded_at)
            select event_seq, subscription, attempts, code, error, size_cap, message_id, discarded_at
            from outbox.pending, (values
                ('wrong tenant', 'WRONG_TENANT', 'the event is not of the subscription''s tenant', null),
                ('not for the tenant', 'NOT_PUBLISHED', 'the event is no longer published to its tenant', now())
            ) reason (rule, code, error, discarded_at)
            where event_seq = v.event_seq and subscription = v.subscription and rule = v.rule and not held;
            strays := strays || (v.event_seq, v.subscription)::outbox.delivery_key;
        end if;
        mended := mended || v;
    end loop;
    perform outbox.withdraw(strays);
    return mended;
end $$;

-- After the clock has been set back, times that it gave out lie too far ahead. Returns how many
-- deliveries that held up. A retry's wait is lost, so it is made due.
create function outbox.follow_clock(first_seq bigint, last_seq bigint) returns integer language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    horizon constant timestamptz := clock_timestamp() + (select max(lease) from outbox.relays) + '1 second';
    rows tid[];
begin
    update outbox.recovery set noticed_at = now() where noticed_at > horizon;
    update outbox.relays set seen_at = now() where seen_at > horizon;
    update outbox.throttles set until = horizon where until > horizon + '1 second';
    update outbox.subscriptions set probe_at = now() where number = any(array(
        select number from outbox.subscriptions
        where probe_at > horizon + greatest('1 minute', timeout, (select max(timeout) from outbox.relays))
        for no key update skip locked
    ));
    rows := array(
        select ctid from outbox.pending p
        where event_seq between first_seq and last_seq and (lease_until > horizon + '1 second' or (due > horizon and case
            when put_off then false
            when attempts = 0 and not alone then (select deliver_at > now() from outbox.events where seq = p.event_seq) is not true
            else (select min(finished_at) > horizon from outbox.attempt_log a
                  where a.event_seq = p.event_seq and a.subscription = p.subscription and a.attempt = greatest(p.attempts, 1))
        end))
        for update skip locked
    );
    update outbox.pending
    set due = case when due > now() then clock_timestamp() else due end,
        lease_until = case when lease_until > horizon then horizon else lease_until end
    where ctid = any(rows);
    return cardinality(rows);
end $$;

create function outbox.repair_slice(inout from_seq bigint, out repairs json) language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    first_seq constant bigint := coalesce(from_seq, -9223372036854775807 - 1);
    last_seq bigint;
    mended outbox.violation[];
    delayed integer;
begin
    from_seq := least(
        (select event_seq from outbox.pending where event_seq > first_seq order by event_seq offset 2000 limit 1),
        (select event_seq from outbox.dead where event_seq > first_seq order by event_seq offset 2000 limit 1)
    );
    last_seq := coalesce(from_seq - 1, 9223372036854775807);
    if exists (select from outbox.violations() where event_seq between first_seq and last_seq and subscription is not null) then
        perform outbox.borrow_lanes();
        mended := outbox.mend(array(
            select v from outbox.violations() v where event_seq between first_seq and last_seq and subscription is not null
        ));
    end if;
    delayed := outbox.follow_clock(first_seq, last_seq);
    perform outbox.require_full_view();
    select coalesce(json_object_agg(rule, count), '{}') into repairs
    from (select rule, count(*) from unnest(mended) group by rule
          union all select 'clock set back', delayed where delayed > 0) counts;
    perform outbox.ask_for_sweep() where cardinality(mended) > 0 or delayed > 0;
end $$;

-- Checks and repairs the next 2,000 deliveries. `from_seq` is null at the start, and comes back
-- null at the end. `repairs` counts them by rule.
create procedure outbox.repair(inout from_seq bigint, inout repairs json = null) language plpgsql as $$
begin
    call outbox.begin_read_committed();
    select * into from_seq, repairs from outbox.repair_slice(from_seq);
    commit;
end $$;
