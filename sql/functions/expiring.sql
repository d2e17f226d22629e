-- Giving up on deliveries that have waited too long, or that an operator has chosen to skip.

-- One slice of a subscription's backlog, up to the event `through`. What is scheduled for later stays.
create procedure outbox.skip_backlog(target integer, through bigint, inout done integer = null, inout more boolean = null)
language plpgsql as $$
begin
    call outbox.begin_read_committed();
    if exists (select from outbox.unrouted where event_seq <= through)
        or exists (select from outbox.backfills where subscription = target)
    then
        perform outbox.route(0);
        select 0, true into done, more;
    else
        perform outbox.borrow_lanes();
        done := outbox.give_up(array(
            select q from outbox.queue_of(target) q where event_seq <= through
               and not (select held from outbox.pending where event_seq = q.event_seq and subscription = target)
               and (select deliver_at > now() from outbox.events where seq = q.event_seq) is not true
            limit 5000
        ), 'SKIPPED', 'skipped with the rest of the backlog');
        more := done > 0;
    end if;
    commit;
end $$;

-- `for_customers` stands in for the `expire_after` of a self-service subscription that has none.
create function outbox.expiry_cutoff(target integer, for_customers interval) returns timestamptz language sql stable
return (select now() - coalesce(expire_after, case when self_service then for_customers end)
        from outbox.subscriptions where number = target);

create function outbox.expired(after_seq bigint, last_seq bigint, for_customers interval) returns outbox.delivery_key[]
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    return array(
        select (event_seq, subscription)::outbox.delivery_key
        from outbox.pending, lateral (select outbox.expiry_cutoff(subscription, for_customers) offset 0) c (cutoff)
        where event_seq > after_seq and event_seq <= last_seq and queued_at < cutoff and not held and outbox.is_free(lease_until)
          and (select deliver_at >= cutoff from outbox.events where seq = event_seq) is not true
    );
end $$;

-- Expires what it should among the next 2,000 deliveries, and dead letters. `after_seq` comes back null at the end.
create procedure outbox.expire(for_customers interval, inout after_seq bigint) language plpgsql as $$
declare
    start constant bigint := after_seq;
    unjudged constant text := 'FILTER_UNREADABLE_PAYLOAD'; -- stays, so that no recovery sends it
    last_seq bigint;
    letters bigint[];
begin
    call outbox.begin_read_committed();
    after_seq := null;
    if start = 0 and for_customers is null and not exists (select from outbox.subscriptions where expire_after is not null) then
        return;
    end if;
    after_seq := least(
        (select event_seq from outbox.pending where event_seq > start order by event_seq offset 2000 limit 1),
        (select event_seq from outbox.dead where event_seq > start order by event_seq offset 2000 limit 1)
    );
    last_seq := coalesce(after_seq, outbox.next_event_seq());
    if cardinality(outbox.expired(start, last_seq, for_customers)) > 0 then
        perform outbox.borrow_lanes();
        perform outbox.give_up(array_agg(d), case when p.unreadable then unjudged else 'EXPIRED' end,
                               'expired before it could be delivered')
        from unnest(outbox.expired(start, last_seq, for_customers)) d,
        lateral (select unreadable from outbox.pending where event_seq = d.event_seq and subscription = d.subscription offset 0) p
        group by p.unreadable;
    end if;
    letters := array(select id from outbox.dead where event_seq > start and event_seq <= last_seq and open
                        and created_at < outbox.expiry_cutoff(subscription, for_customers));
    if cardinality(letters) > 0 then
        perform outbox.borrow_lanes();
        update outbox.dead
        set error_code = case when error_code = unjudged then unjudged else 'EXPIRED' end,
            error = concat('expired as a dead letter: ', error)
        where id = any(letters) and open;
        perform outbox.discard_letters(letters);
    end if;
    commit;
end $$;

-- The subscriptions that are not being sent to, and that keep events from being pruned.
create function outbox.abandoned(retention interval)
returns table (id uuid, name text, tenant text, is_disabled boolean, seconds double precision) language sql stable as $$
    select id, name, tenant, auto_disabled_at is not null, date_part('epoch', now() - oldest)
    from outbox.subscriptions,
    lateral (select least(
        (select min(due) from outbox.pending where subscription = number and due is not null),
        (select created_at from outbox.dead where subscription = number and open order by id limit 1)
    )) q (oldest)
    where not active and oldest < now() - retention order by oldest
$$;
