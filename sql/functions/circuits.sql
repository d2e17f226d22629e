-- An endpoint's health: its failures, its circuit, and disabling it.

-- What some answers say about one version of a subscription.
create type outbox.health as (
    subscription integer,
    version integer,
    succeeded boolean,
    failures integer, -- since the last success
    several_failed boolean, -- those were of more than one event
    gone text, -- why the destination wants no more
    hold double precision, -- seconds for which it wants nothing
    -- Of the last answer. Without a lease, it has been found to stand already.
    event_seq bigint,
    lease bigint,
    seconds real,
    url text, -- that asked for the hold, which counts for any version with that URL
    error text -- of the last failure
);

-- The reports that would change something, and that come from the present version and lease.
create function outbox.health_that_counts(reports json) returns outbox.health[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    return array(
        select h from json_populate_recordset(null::outbox.health, reports) h
        where (select url = h.url or version = h.version and (
                   h.failures > 0 or consecutive_failures > 0 or h.gone is not null or h.hold > 0 or probe_at is not null
               )
               from outbox.subscriptions where number = h.subscription)
          and (h.lease is null or (select lease = h.lease from outbox.pending
                                   where event_seq = h.event_seq and subscription = h.subscription))
    );
end $$;

create function outbox.without_failures(s outbox.subscriptions) returns outbox.subscriptions
language plpgsql as $$
begin
    s.consecutive_failures := 0;
    s.probes := 0;
    s.probe_at := null;
    s.last_error := null;
    s.failing_since := null;
    s.failing_event := null;
    s.outage_since := null;
    s.outage_until := null;
    return s;
end $$;

-- An outage begins when a second event fails, since one alone may be a bad event. It lasts until
-- the next attempt that is planned. Any time after that is idle, and moves its start forward.
create function outbox.with_failures(s outbox.subscriptions, h outbox.health, threshold integer)
returns outbox.subscriptions language plpgsql as $$
begin
    s.failing_event := case
        when not h.several_failed and (s.failing_since is null or s.failing_event = h.event_seq) then h.event_seq
    end;
    s.failing_since := coalesce(s.failing_since, now());
    s.last_error := h.error;
    s.consecutive_failures := least(greatest(s.consecutive_failures, 0), 2000000000) + h.failures;
    if s.consecutive_failures >= threshold then
        s.probe_at := now() + make_interval(secs => least(60, 2 ^ least(s.probes, 6)));
    end if;
    if s.failing_event is null then
        s.outage_since := coalesce(
            s.outage_since + greatest('0', now() - make_interval(secs => h.seconds) - s.outage_until), now()
        );
        s.outage_until := greatest(now(), (
            select greatest(due, s.probe_at) from outbox.pending
            where subscription = s.number and due is not null and (attempts > 0 or alone or due <= now())
            order by due limit 1
        ));
    end if;
    return s;
end $$;

-- Counts failures, opens and closes the circuit, and disables. False if the row is locked.
create function outbox.record_health(h outbox.health, threshold integer, disable_after interval)
returns boolean language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    s outbox.subscriptions;
    reason text;
begin
    select * into s from outbox.subscriptions where number = h.subscription and version = h.version
    for no key update skip locked;
    if not found then
        return not exists (select from outbox.subscriptions where number = h.subscription and version = h.version);
    end if;
    if h.succeeded then
        if s.probe_at is not null then
            perform outbox.hasten_retries(s.number, asked => false), outbox.ask_for_sweep();
        end if;
        s := outbox.without_failures(s);
    end if;
    if h.failures > 0 then
        s := outbox.with_failures(s, h, threshold);
        if s.consecutive_failures >= threshold and (disable_after = '0' or s.outage_since <= now() - disable_after) then
            reason := s.consecutive_failures || ' failures in a row';
        end if;
    end if;
    update outbox.subscriptions t
    set consecutive_failures = s.consecutive_failures, probes = s.probes, probe_at = s.probe_at,
        failing_since = s.failing_since, failing_event = s.failing_event, last_error = s.last_error,
        outage_since = s.outage_since, outage_until = s.outage_until
    where number = s.number and t is distinct from s;

    reason := coalesce(h.gone, reason);
    if reason is not null and s.active then
        update outbox.subscriptions set active = false, auto_disabled_at = now(), auto_disabled_reason = reason
        where number = s.number;
        perform outbox.announce('outbox.subscription.disabled', s, s.id::text, jsonb_build_object('reason', reason));
    end if;
    return true;
end $$;

-- Always one row. Its time may have passed, or be null.
create function outbox.hold_of(target integer) returns table (held_until timestamptz) language sql stable as $$
    select (select until from outbox.holds where subscription = target order by until desc limit 1)
$$;

create function outbox.record_hold(target integer, wait interval) returns void language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    superseded constant tid[] := array(
        select ctid from outbox.holds where subscription = target and until < now() + wait for update skip locked
    );
begin
    -- To stop the other relays.
    perform outbox.ask_for_sweep() from outbox.hold_of(target) where (held_until > now()) is not true;
    delete from outbox.holds where ctid = any(superseded);
    insert into outbox.holds values (target, now() + wait);
end $$;

-- Only an operator ends a Retry-After early.
create function outbox.end_hold() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    delete from outbox.holds where subscription = new.number and not outbox.is_tenants_change();
    return null;
end $$;
