-- Cancelling and rescheduling.
--
-- The event's row decides every race. A change locks it, and then finds that its time has not come.
-- A claim finds that its time has come, and then must get that lock too. The change touches no
-- delivery, so its open transaction is in nobody's way; a relay has the deliveries follow.

-- Locks an event that can still be changed, notes that it will be, and returns its number.
create function outbox.take_scheduled(event_id uuid) returns bigint language plpgsql as $$
declare
    event record;
begin
    select seq, deliver_at into event from outbox.events where id = event_id and deliver_at > clock_timestamp() for update;
    -- The history counts too, since the clock may have been set back.
    if not found or event.deliver_at <= clock_timestamp() or coalesce(
        (select true from outbox.attempt_log where event_seq = event.seq limit 1),
        (select true from outbox.pending where event_seq = event.seq and (lease is not null or put_off) limit 1)
    ) then
        return null;
    end if;
    insert into outbox.retimed values (event.seq);
    return event.seq;
end $$;

create function outbox.cancel(event_id uuid) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    taken constant bigint := outbox.take_scheduled(event_id);
begin
    delete from outbox.events where seq = taken;
    return found;
end $$;

create function outbox.reschedule(event_id uuid, deliver_at timestamptz) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    taken bigint;
begin
    if deliver_at is null then
        raise null_value_not_allowed using message = 'deliver_at must be a time; now() sends the event at once';
    end if;
    taken := outbox.take_scheduled(event_id);
    set local outbox.rescheduling = 'on';
    update outbox.events set deliver_at = reschedule.deliver_at where seq = taken;
    set local outbox.rescheduling = 'off';
    -- NOTIFY slows commits, and relays look by themselves every few seconds.
    perform outbox.ask_for_sweep() where taken is not null and deliver_at < clock_timestamp() + '10 seconds';
    return taken is not null;
end $$;

-- For a claim: whether a scheduled event's time has come, and nobody is changing it.
create function outbox.has_come(event_seq bigint) returns boolean language plpgsql as $$
begin
    perform from outbox.events where seq = event_seq and deliver_at <= now() for share skip locked;
    return found;
end $$;

-- Moves the due deliveries that a claim would refuse out of the way of the others.
create function outbox.put_off_retimed(target integer) returns void language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    rows tid[];
    times timestamptz[];
begin
    -- The longer a change stays open, the less often it is looked at.
    select array_agg(p.ctid), array_agg(greatest(e.deliver_at, now() + least('5 s', greatest('100 ms', (now() - e.deliver_at) / 2))))
    into rows, times
    from (select ctid, event_seq from outbox.pending
          where subscription = target and due <= now() and lane is null and lease is null
          order by due limit 1000 for update skip locked) p
    left join lateral (select seq, deliver_at from outbox.events where seq = p.event_seq offset 0) e on true
    where case when e.seq is null then (select true from outbox.retimed where event_seq = p.event_seq limit 1)
               when e.deliver_at is not null then not outbox.has_come(e.seq) end;
    update outbox.pending p set due = later.due from unnest(rows, times) later (row, due) where p.ctid = later.row;
end $$;

create function outbox.follow_some_events() returns boolean language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    seqs bigint[];
    cancelled bigint[];
    rows tid[];
begin
    with taken as (
        delete from outbox.retimed
        where ctid = any(array(select ctid from outbox.retimed order by event_seq limit 500)) returning event_seq
    )
    select array_agg(event_seq), array_agg(event_seq) filter (where (select true from outbox.events where seq = event_seq) is null)
    into seqs, cancelled from taken;
    perform outbox.require_full_view(), outbox.withdraw(outbox.deliveries_of(cancelled)), outbox.delete_history(cancelled);
    rows := array(
        select ctid from outbox.pending
        where event_seq = any(seqs) and lane is null and lease is null and attempts = 0 and not (alone or put_off) for update
    );
    update outbox.pending p set due = greatest(clock_timestamp(), (select deliver_at from outbox.events where seq = p.event_seq))
    where ctid = any(rows);
    perform outbox.ask_for_sweep() where cardinality(rows) > 0;
    return seqs is not null;
end $$;

-- Has the deliveries of some changed events follow them. `more` is false when none was left.
create procedure outbox.follow_events(inout more boolean = null) language plpgsql as $$
begin
    call outbox.begin_read_committed();
    perform outbox.borrow_lanes(); -- so it sees what a routing pass has made of the old time
    more := outbox.follow_some_events();
    commit;
end $$;
