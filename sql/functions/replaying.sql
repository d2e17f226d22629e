-- Sending events and dead letters again, one slice a call.

-- Sends finished deliveries again. A held dead letter keeps its place; others join the back.
create function outbox.requeue(matches outbox.match[]) returns integer language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    held_rows tid[];
    message_ids uuid[];
    fresh outbox.match[];
begin
    update outbox.dead set replayed_at = now() where id = any(array(
        select d.id from unnest(matches) m,
        lateral (select id, open from outbox.dead
                 where event_seq = m.event_seq and subscription = m.subscription offset 0) d
        where d.open
    ));
    fresh := array(
        select m from unnest(matches) m
        where (select true from outbox.pending where event_seq = m.event_seq and subscription = m.subscription) is null
    );
    select array_agg(p.ctid), array_agg(m.message_id) into held_rows, message_ids from unnest(matches) m,
    lateral (select ctid from outbox.pending
             where event_seq = m.event_seq and subscription = m.subscription and held for update) p;
    update outbox.pending p
    set held = false, due = clock_timestamp(), attempts = 0, chunks_sent = 0, unreadable = false, hastened = false,
        lost_leases = 0, watched = false, queued_at = now(), message_id = coalesce(m.message_id, p.message_id)
    from unnest(held_rows, message_ids) m (row, message_id) where p.ctid = m.row;
    perform outbox.enqueue(fresh), outbox.ask_for_sweep();
    return coalesce(cardinality(held_rows), 0) + cardinality(fresh);
end $$;

create function outbox.dead_matches(letters bigint[]) returns outbox.match[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    return array(
        select (d.event_seq, e.id, d.subscription, octet_length(e.payload::text),
                case when s.ordered then outbox.lane(e.tenant, e.key, e.deliver_at) end,
                null, false, d.message_id, d.size_cap)::outbox.match
        from (select * from outbox.dead where id = any(letters) offset 0) d,
        lateral (select * from outbox.events where seq = d.event_seq offset 0) e,
        lateral (select * from outbox.subscriptions where number = d.subscription offset 0) s
        where d.open and outbox.may_receive(s.tenant, s.self_service, e.tenant, e.type, e.id)
    );
end $$;

create procedure outbox.replay_dead(letters bigint[], inout done integer = null) language plpgsql as $$
begin
    call outbox.begin_read_committed();
    perform outbox.borrow_lanes();
    done := outbox.requeue(outbox.dead_matches(letters));
    commit;
end $$;

-- With its old id, a replay must be one that an inbox would know: it has the same chunks, and
-- a handler that has taken the event does not run again.
create function outbox.as_replays(matches outbox.match[], new_ids boolean) returns outbox.match[]
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    return array(
        select (m.event_seq, m.event_id, m.subscription, m.size, m.lane, m.deliver_at, m.unreadable,
                case when new_ids then outbox.new_id() end, earlier.size_cap)::outbox.match
        from unnest(matches) m,
        lateral (select min(size_cap) as size_cap, bool_or(error_code is null and status is null) as handled
                 from outbox.attempt_log
                 where event_seq = m.event_seq and subscription = m.subscription and not new_ids) earlier
        where (earlier.handled and (select outbox.kind(url) = 'handler' from outbox.subscriptions
                                    where number = m.subscription)) is not true
    );
end $$;

-- Kept events go to the subscriptions that match them now, or to `target` alone. It does as many as
-- is quick, and gives back the rest. The caller holds the lanes' lock.
create function outbox.replay_some(seqs bigint[], target integer, new_ids boolean, out done integer, out rest bigint[])
language plpgsql as $$
declare
    slice record := outbox.match_events(array(
        select seq from unnest(seqs) seq
        where (select true from outbox.unrouted where event_seq = seq) is null order by seq
    ), null, 'replay', target);
begin
    done := outbox.requeue(outbox.as_replays(slice.matches, new_ids));
    rest := array(select seq from unnest(seqs) seq where seq > slice.through);
end $$;

create procedure outbox.replay_events(
    seqs bigint[], target integer, new_ids boolean, inout done integer = null, inout rest bigint[] = null
) language plpgsql as $$
begin
    call outbox.begin_read_committed();
    perform outbox.borrow_lanes();
    select * into done, rest from outbox.replay_some(seqs, target, new_ids);
    commit;
end $$;

-- Makes these events' deliveries to one subscription due now, whatever has become of them. A delivery
-- keeps its id and its chunks, unless `new_ids`. The caller holds the lanes' lock.
create function outbox.resend_some(seqs bigint[], target integer, new_ids boolean) returns integer language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    waiting constant tid[] := array(
        select ctid from outbox.pending p
        where event_seq = any(seqs) and subscription = target and due > now() and outbox.is_free(lease_until)
          and (select deliver_at > now() from outbox.events where seq = p.event_seq) is not true
        for update
    );
begin
    update outbox.pending set due = clock_timestamp() where ctid = any(waiting);
    update outbox.pending set message_id = outbox.new_id(), chunks_sent = 0
    where new_ids and event_seq = any(seqs) and subscription = target and lease is null;
    update outbox.subscriptions set probe_at = now(), probes = 0 where number = (
        select number from outbox.subscriptions where number = target and probe_at > now() for no key update skip locked
    );
    return cardinality(waiting) + outbox.requeue(array(
        select (e.seq, e.id, target, octet_length(e.payload::text),
                case when s.ordered then outbox.lane(e.tenant, e.key, e.deliver_at) end, e.deliver_at, false,
                case when new_ids then outbox.new_id() else letter.message_id end,
                (select min(size_cap) from outbox.attempt_log where event_seq = e.seq and subscription = target and not new_ids)
               )::outbox.match
        from outbox.subscriptions s, outbox.events e
        left join lateral (select message_id from outbox.dead where event_seq = e.seq and subscription = target
                           order by id desc limit 1) letter on true
        where s.number = target and e.seq = any(seqs) and outbox.may_receive(s.tenant, s.self_service, e.tenant, e.type, e.id)
    ));
end $$;

create procedure outbox.resend(seqs bigint[], target integer, new_ids boolean, inout done integer = null)
language plpgsql as $$
begin
    call outbox.begin_read_committed();
    perform outbox.borrow_lanes();
    done := outbox.resend_some(seqs, target, new_ids);
    commit;
end $$;

-- Sends again what was given up on, ahead of the later events that wait in its lane. Otherwise a
-- receiver would end on its oldest news. A head that is being sent, or is held, stays the head.
create function outbox.recover_some(seqs bigint[], target integer) returns integer language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    front constant bigint := -(2 ^ 62); -- below every position that `enqueue` gives
    done constant integer := outbox.resend_some(seqs, target, false);
    moved record;
    head outbox.pending;
begin
    for moved in select lane, array_agg(event_seq) as seqs, min(event_seq) as first from outbox.pending
                 where event_seq = any(seqs) and subscription = target and lane is not null and lease is null group by lane
    loop
        select * into head from outbox.pending where subscription = target and lane = moved.lane
        order by position limit 1 for update;
        update outbox.pending set position = front + event_seq where event_seq = any(moved.seqs) and subscription = target;
        if head.held or not outbox.is_free(head.lease_until) or head.position < front then
            update outbox.pending set position = front - 1 where event_seq = head.event_seq and subscription = target;
        elsif head.event_seq <> moved.first and head.position > front + moved.first then
            update outbox.pending set due = case when event_seq = moved.first then clock_timestamp() end
            where event_seq in (head.event_seq, moved.first) and subscription = target;
        end if;
    end loop;
    return done;
end $$;
