-- From events to pending deliveries.

-- Each match joins the back of its lane. Only a lane's head has a due time, so a claim never
-- has to think about order. The caller holds the routing lock.
create function outbox.enqueue(matches outbox.match[]) returns void language plpgsql as $$
declare
    -- Positions come in blocks: one nextval a row would cost more than the row.
    base constant bigint := nextval('outbox.positions') * 65536;
begin
    perform outbox.lock_lanes(exclusive => true) from unnest(matches) where lane is not null limit 1;
    insert into outbox.pending
        (event_seq, event_id, subscription, size, lane, position, unreadable, message_id, size_cap, due)
    select event_seq, event_id, subscription, size, lane, base + place, unreadable, message_id, size_cap,
           case when lane is null then greatest(deliver_at, clock_timestamp())
                when first_of_lane and (
                    select position from outbox.pending p
                    where p.subscription = m.subscription and p.lane = m.lane
                    order by position desc limit 1
                ) is null then clock_timestamp() end
    from (
        select *, dense_rank() over (order by event_seq) as place,
               row_number() over (partition by subscription, lane order by event_seq) = 1 as first_of_lane
        from unnest(matches)
    ) m order by event_seq;
end $$;

-- Deletes what earlier events with these numbers have left behind: events can be deleted by hand,
-- and their numbers drawn again or copied back. The caller holds the routing lock.
create function outbox.forget_namesakes(seqs bigint[]) returns void language plpgsql as $$
declare
    mark constant bigint := (select last_value from outbox.routed_mark);
    reused constant bigint[] := array(
        select seq from unnest(seqs) seq
        where (select true from outbox.pending where event_seq = seq limit 1) or (seq <= mark and coalesce(
            (select true from outbox.attempt_log where event_seq = seq limit 1),
            (select true from outbox.dead where event_seq = seq limit 1)
        ))
    );
begin
    if cardinality(reused) > 0 then
        perform outbox.lock_lanes(exclusive => true), outbox.withdraw(outbox.deliveries_of(reused));
        perform outbox.delete_history(reused);
    end if;
end $$;

-- Routes these events as they are listed, as far as is quick. The caller holds the routing lock.
create function outbox.route_events(
    seqs bigint[], sizes integer[], out matches outbox.match[], out unmatched integer, out cut_short boolean
) language plpgsql as $$
declare
    routed record := outbox.match_events(seqs, sizes, 'route', null);
begin
    matches := routed.matches;
    unmatched := routed.unmatched;
    cut_short := routed.through <> seqs[cardinality(seqs)];
    -- By number, not by range: more events may have committed within the range meanwhile.
    seqs := seqs[1 : array_position(seqs, routed.through)];
    perform outbox.forget_namesakes(seqs), outbox.enqueue(matches),
            setval('outbox.routed_mark', greatest((select max(seq) from unnest(seqs) seq), last_value))
    from outbox.routed_mark;
    if routed.missing is not null then
        -- Deleted by hand. Once these are locked, no new event can take their place unseen.
        perform from outbox.unrouted where event_seq = any(routed.missing) for update;
        delete from outbox.unrouted
        where event_seq = any(routed.missing) and (select true from outbox.events where seq = event_seq) is null;
        seqs := array(select unnest(seqs) except select unnest(routed.missing));
    end if;
    delete from outbox.unrouted where event_seq = any(seqs);
    if unmatched > 0 then
        insert into outbox.unsent (event_seq)
        select unnest(seqs) except select event_seq from unnest(matches)
        on conflict (event_seq) do update set finished_at = excluded.finished_at;
    end if;
end $$;

-- A slice of backfill, the oldest unrouted events, and, if more are waiting, some that overtake them.
-- It fails rather than keep a claim waiting for a lock. Settling has the lanes' lock until its
-- commit is on disk, so that one is given longer.
create function outbox.routing_pass(
    floor_seq bigint, backfilling boolean, out unmatched integer, out subscriptions integer[]
) language plpgsql set lock_timeout = '10ms' as $$
declare
    most constant integer := 1000;
    seqs bigint[];
    sizes integer[];
    routed record;
    added outbox.match[];
begin
    perform outbox.lock_routing();
    set local lock_timeout = '50ms';
    if backfilling then
        added := outbox.backfill();
    end if;
    unmatched := 0;
    select array_agg(event_seq), array_agg(size) into seqs, sizes
    from (select * from outbox.unrouted where event_seq >= floor_seq order by event_seq limit most) oldest;
    if seqs is not null then
        routed := outbox.route_events(seqs, sizes);
        added := added || routed.matches;
        unmatched := routed.unmatched;
        if routed.cut_short or cardinality(seqs) = most then
            select * into seqs, sizes from outbox.overtakers(floor_seq);
            if seqs is not null then
                routed := outbox.route_events(seqs, sizes);
                added := added || routed.matches;
                unmatched := unmatched + routed.unmatched;
            end if;
        end if;
    end if;
    subscriptions := array(select distinct subscription from unnest(added));
end $$;

-- One pass over the events from `floor_seq` on, if there is anything to do. A pass that is locked
-- out does nothing and is still `busy`: the relay stays awake, and the short wait paces its polls.
create function outbox.route(
    floor_seq bigint, out busy boolean, out unmatched integer, out subscriptions integer[]
) language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    backfilling boolean;
begin
    -- `backfills` first: that is where a migration stops a poll.
    select exists (select from outbox.backfills),
           (select event_seq from outbox.unrouted where event_seq >= floor_seq order by event_seq limit 1) is not null
    into backfilling, busy;
    busy := busy or backfilling;
    unmatched := 0;
    if busy then
        begin
            select * into unmatched, subscriptions from outbox.routing_pass(floor_seq, backfilling);
        exception when lock_not_available then
            subscriptions := '{}';
        end;
    end if;
end $$;
