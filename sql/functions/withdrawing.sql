-- Taking deliveries out of the queue unsent.

create type outbox.delivery_key as (event_seq bigint, subscription integer);

-- A subscription's pending deliveries. Each has a due time or a lane, and each of those an index.
create function outbox.queue_of(target integer) returns setof outbox.delivery_key language sql stable as $$
    select event_seq, subscription from outbox.pending where subscription = target and due is not null
    union all
    select event_seq, subscription from outbox.pending where subscription = target and lane is not null and due is null
$$;

create function outbox.deliveries_of(seqs bigint[]) returns outbox.delivery_key[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    return array(select (event_seq, subscription)::outbox.delivery_key from outbox.pending where event_seq = any(seqs));
end $$;

-- Takes deliveries out of the queue, even from a relay's hands. The caller holds the lanes' lock.
create function outbox.withdraw(deliveries outbox.delivery_key[]) returns void language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    rows tid[];
    leased outbox.pending[];
begin
    select array_agg(locked.ctid), array_agg(p) filter (where (p).lease_until > now()) into rows, leased
    from unnest(deliveries) d,
    lateral (select ctid, p from outbox.pending p
             where event_seq = d.event_seq and subscription = d.subscription for update) locked;
    if rows is null then
        return;
    end if;
    perform outbox.finish(rows), outbox.ask_for_sweep();
    -- A request may be under way. Its lane goes on only when that lease would have ended.
    update outbox.pending p set due = gone.lease_until from unnest(leased) gone
    where gone.due is not null and p.subscription = gone.subscription and p.event_seq = (
        select event_seq from outbox.pending next
        where next.subscription = gone.subscription and next.lane = gone.lane and next.position > gone.position
        order by next.position limit 1
    );
    -- A new version makes relays give back what they have claimed and not yet sent.
    update outbox.subscriptions set version = outbox.new_version() where number = any(array(
        select number from outbox.subscriptions where number = any(array(select subscription from unnest(leased)))
        for no key update skip locked
    ));
end $$;

-- Withdraws deliveries, and records each as discarded for this reason. The caller holds the lanes' lock.
create function outbox.give_up(deliveries outbox.delivery_key[], code text, reason text) returns integer language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    recorded integer;
begin
    insert into outbox.dead (event_seq, subscription, attempts, error_code, error, size_cap, message_id, discarded_at)
    select p.event_seq, p.subscription, attempts, code, reason, size_cap, message_id, now() from unnest(deliveries) d,
    lateral (select * from outbox.pending where event_seq = d.event_seq and subscription = d.subscription for update) p
    where not held;
    get diagnostics recorded = row_count;
    perform outbox.withdraw(deliveries);
    return recorded;
end $$;

-- Also frees the keys that they hold. The caller holds the lanes' lock.
create function outbox.discard_letters(letters bigint[], out done integer) language plpgsql as $$
declare
    held outbox.delivery_key[];
begin
    with discarded as (
        update outbox.dead set discarded_at = now() where id = any(letters) and open
        returning event_seq, subscription
    )
    select count(*), array_agg((d.event_seq, d.subscription)::outbox.delivery_key) filter (where (
        select p.held from outbox.pending p where p.event_seq = d.event_seq and p.subscription = d.subscription
    )) into done, held from discarded d;
    perform outbox.withdraw(held);
end $$;

create procedure outbox.discard_dead(letters bigint[], inout done integer = null) language plpgsql as $$
begin
    call outbox.begin_read_committed();
    perform outbox.borrow_lanes();
    done := outbox.discard_letters(letters);
    commit;
end $$;

-- One slice of what deleted subscriptions left behind. `more` is false when nothing is left.
create procedure outbox.clear_removed(inout more boolean = null) language plpgsql as $$
declare
    removed integer[];
    queued outbox.delivery_key[];
    letters bigint[];
begin
    call outbox.begin_read_committed();
    removed := array(select subscription from outbox.removals limit 100);
    more := cardinality(removed) > 0;
    if not more then
        return;
    end if;
    perform outbox.borrow_lanes();
    queued := array(select q from unnest(removed) number, outbox.queue_of(number) q limit 5000);
    letters := array(select id from outbox.dead where subscription = any(removed) and open limit 5000);
    perform outbox.give_up(queued, 'SUBSCRIPTION_REMOVED', 'its subscription was removed');
    update outbox.dead set discarded_at = now() where id = any(letters);
    if cardinality(queued) + cardinality(letters) = 0 then
        delete from outbox.backfills where subscription = any(removed);
        delete from outbox.throttles where subscription = any(removed);
        delete from outbox.removals where subscription = any(removed);
    end if;
    commit;
end $$;
