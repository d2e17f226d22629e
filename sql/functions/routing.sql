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

-- One slice of the oldest backfills. Unrouted events are left to routing.
create function outbox.backfill() returns outbox.match[] language plpgsql as $$
declare
    mark constant bigint := (select last_value from outbox.routed_mark);
    budget integer := 2000;
    job outbox.backfills;
    seqs bigint[];
    wanted bigint[];
    slice record;
    added outbox.match[];
begin
    delete from outbox.backfills where next_seq > mark;
    for job in select * from outbox.backfills order by next_seq desc limit 100 loop
        seqs := array(select seq from outbox.events where seq between job.next_seq and mark
                      order by seq limit 1000);
        wanted := array(
            select seq from unnest(seqs) seq where coalesce(
                (select true from outbox.unrouted where event_seq = seq),
                (select true from outbox.pending where event_seq = seq and subscription = job.subscription),
                (select true from outbox.attempt_log where event_seq = seq and subscription = job.subscription limit 1),
                (select true from outbox.dead where event_seq = seq and subscription = job.subscription limit 1)
            ) is null
        );
        slice := outbox.match_events(wanted, null, 'backfill', job.subscription);
        perform outbox.enqueue(slice.matches);
        added := added || slice.matches;
        if slice.through < wanted[cardinality(wanted)] then
            update outbox.backfills set next_seq = slice.through + 1 where id = job.id;
        elsif cardinality(seqs) = 1000 then
            update outbox.backfills set next_seq = seqs[1000] + 1 where id = job.id;
        else
            delete from outbox.backfills where id = job.id;
        end if;
        budget := budget - cardinality(seqs);
        exit when budget <= 0;
    end loop;
    return added;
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

-- One pass: the oldest unrouted events from `floor_seq` on, and a slice of backfill.
create function outbox.route(
    floor_seq bigint, out busy boolean, out unmatched integer, out subscriptions integer[]
) language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    backfilling boolean;
    seqs bigint[];
    sizes integer[];
    routed record;
    added outbox.match[];
begin
    select exists (select from outbox.backfills),
           (select event_seq from outbox.unrouted where event_seq >= floor_seq order by event_seq limit 1) is not null
    into backfilling, busy;
    busy := busy or backfilling;
    unmatched := 0;
    if not busy then
        return;
    end if;
    perform outbox.lock_routing();
    if backfilling then
        added := outbox.backfill();
    end if;
    select array_agg(event_seq), array_agg(size) into seqs, sizes
    from (select * from outbox.unrouted where event_seq >= floor_seq order by event_seq limit 1000) oldest;
    if seqs is not null then
        routed := outbox.match_events(seqs, sizes, 'route', null);
        -- By number, not by range: more events may have committed within the range meanwhile.
        seqs := seqs[1 : array_position(seqs, routed.through)];
        perform outbox.forget_namesakes(seqs), outbox.enqueue(routed.matches),
                setval('outbox.routed_mark', greatest(routed.through, last_value))
        from outbox.routed_mark;
        if routed.missing is not null then
            -- Deleted by hand. Once these are locked, no new event can take their place unseen.
            perform from outbox.unrouted where event_seq = any(routed.missing) for update;
            delete from outbox.unrouted
            where event_seq = any(routed.missing) and (select true from outbox.events where seq = event_seq) is null;
            seqs := array(select unnest(seqs) except select unnest(routed.missing));
        end if;
        delete from outbox.unrouted where event_seq = any(seqs);
        unmatched := routed.unmatched;
        if unmatched > 0 then
            insert into outbox.unsent (event_seq)
            select unnest(seqs) except select event_seq from unnest(routed.matches)
            on conflict (event_seq) do update set finished_at = excluded.finished_at;
        end if;
        added := added || routed.matches;
    end if;
    subscriptions := array(select distinct subscription from unnest(added));
end $$;
