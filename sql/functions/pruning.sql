-- Deleting finished events.

create function outbox.delete_history(seqs bigint[]) returns void language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    delete from outbox.attempt_log where event_seq = any(seqs);
    delete from outbox.dead where event_seq = any(seqs);
    delete from outbox.unsent where event_seq = any(seqs);
    delete from outbox.receipts where event_seq = any(seqs);
end $$;

create function outbox.delete_events(seqs bigint[]) returns integer language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    ids uuid[];
begin
    perform outbox.require_full_view(), outbox.delete_history(seqs);
    with gone as (delete from outbox.events where seq = any(seqs) returning id)
    select array_agg(id) into ids from gone;
    delete from outbox.hidden where event_id = any(ids);
    return coalesce(cardinality(ids), 0);
end $$;

-- Those of the events that finished before `cutoff`. The caller holds the routing lock.
create function outbox.finished(seqs bigint[], cutoff timestamptz) returns bigint[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    -- By tenant, the first event that a backfill has yet to read.
    needed_from constant jsonb := (
        select jsonb_object_agg(tenant, next_seq) from (
            select tenant, min(next_seq) as next_seq from outbox.backfills,
            lateral (select coalesce(tenant, '') as tenant from outbox.subscriptions where number = subscription offset 0) s
            where next_seq <= (select max(seq) from unnest(seqs) seq) group by tenant
        ) by_tenant
    );
begin
    return array(
        select seq from unnest(seqs) given (seq)
        where coalesce(
            (select true from outbox.events e where needed_from is not null and e.seq = given.seq
             and given.seq >= least((needed_from -> '*')::bigint, (needed_from -> coalesce(e.tenant, ''))::bigint)),
            (select true from outbox.unrouted where event_seq = seq),
            (select true from outbox.pending where event_seq = seq limit 1),
            (select true from outbox.attempt_log where event_seq = seq and finished_at >= cutoff limit 1),
            (select true from outbox.unsent where event_seq = seq and finished_at >= cutoff),
            (select true from outbox.dead where event_seq = seq and (open or discarded_at >= cutoff) limit 1)
        ) is null
    );
end $$;

create function outbox.prune_slice(retention interval, inout after_seq bigint, out pruned integer)
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    cutoff constant timestamptz := now() - retention;
    old bigint[];
    any_old boolean;
begin
    -- An event whose time lies ahead can still be cancelled, and the row's lock would be in the way.
    select array_agg(seq) filter (where created_at < cutoff and (deliver_at is null or outbox.has_come(seq))), max(seq),
           bool_or(created_at < cutoff)
    into old, after_seq, any_old
    from (select seq, created_at, deliver_at from outbox.events where seq > after_seq order by seq limit 1000) slice;
    pruned := 0;
    if any_old is not true then
        after_seq := null;
        return;
    end if;
    perform outbox.borrow_routing();
    pruned := outbox.delete_events(outbox.finished(old, cutoff));
end $$;

-- Deletes the finished events among the next thousand. `after_seq` comes back null at the end.
create procedure outbox.prune(retention interval, inout after_seq bigint, inout pruned integer = null)
language plpgsql as $$
begin
    call outbox.begin_read_committed();
    delete from outbox.erased_keys where after_seq = 0 and erased_at < now() - retention;
    select * into after_seq, pruned from outbox.prune_slice(retention, after_seq);
    commit;
end $$;
