-- Queueing kept events for a subscription that starts in the past.

-- The next of the events that a subscription's tenant allows it. None, if it was deleted.
create function outbox.events_to_backfill(job outbox.backfills, most integer) returns bigint[]
language plpgsql stable set enable_sort = off as $$
declare
    own constant text := (select coalesce(tenant, '') from outbox.subscriptions where number = job.subscription);
begin
    if own in ('', '*') then
        return array(select seq from outbox.events where seq >= job.next_seq order by seq limit most);
    end if;
    -- As a pair, so that the primary key is no way to read them.
    return array(
        select seq from outbox.events
        where (tenant, seq) >= (own collate "C", job.next_seq) and tenant <= own collate "C"
        order by tenant, seq limit most
    );
end $$;

-- A subscription's backfill that is furthest behind covers its others, so those are deleted. Done
-- here, since an operator's open transaction must lock no row that a relay writes.
create function outbox.merge_backfills(target integer, out job outbox.backfills) language plpgsql as $$
declare
    jobs constant outbox.backfills[] := array(
        select b from (select b from outbox.backfills b where subscription = target offset 0) own
        order by (b).next_seq
    );
begin
    job := jobs[1];
    delete from outbox.backfills where id = any(array(select id from unnest(jobs[2 :])));
end $$;

-- One slice of the backfills that are nearest their end. Unrouted events are left to routing.
create function outbox.backfill() returns outbox.match[] language plpgsql as $$
declare
    most constant integer := 1000;
    mark constant bigint := (select last_value from outbox.routed_mark);
    deadline constant timestamptz := outbox.step_deadline();
    budget integer := 2 * most;
    target integer;
    job outbox.backfills;
    seqs bigint[];
    wanted bigint[];
    slice record;
    next bigint;
    added outbox.match[];
begin
    delete from outbox.backfills where next_seq > mark;
    for target in select subscription from outbox.backfills order by next_seq desc limit 100 loop
        job := outbox.merge_backfills(target);
        continue when job.id is null;
        seqs := outbox.events_to_backfill(job, most);
        wanted := array(
            select seq from unnest(seqs) seq where seq <= mark and coalesce(
                (select true from outbox.unrouted where event_seq = seq),
                (select true from outbox.pending where event_seq = seq and subscription = target),
                (select true from outbox.attempt_log where event_seq = seq and subscription = target limit 1),
                (select true from outbox.dead where event_seq = seq and subscription = target limit 1)
            ) is null
        );
        next := case when seqs[most] < mark then seqs[most] + 1 end;
        if cardinality(wanted) > 0 then
            slice := outbox.match_events(wanted, null, 'backfill', target);
            perform outbox.enqueue(slice.matches);
            added := added || slice.matches;
            if slice.through <> wanted[cardinality(wanted)] then
                next := slice.through + 1;
            end if;
        end if;
        if next is null then
            delete from outbox.backfills where id = job.id;
        else
            update outbox.backfills set next_seq = next where id = job.id;
        end if;
        budget := budget - cardinality(seqs);
        exit when budget <= 0 or clock_timestamp() > deadline;
    end loop;
    perform outbox.require_full_view();
    return added;
end $$;
