-- The locks that keep the queue in order.
--
-- A row's address (ctid) is used only by a later statement than the one that locked the row. An
-- unlocked row can move, and a statement does not see where a row has moved since it began.

-- One at a time may add deliveries or prune. That keeps keys in order, makes backfill exact, and
-- never queues an event that is going.
create function outbox.lock_routing() returns void language sql
return pg_advisory_xact_lock(1869968482, 3);

-- Adding to lanes is exclusive and finishing is shared. Otherwise a successor could be queued
-- behind a predecessor that is just being settled, and never be promoted. Statements after a
-- lock must see what came before it, hence READ COMMITTED.
create function outbox.lock_lanes(exclusive boolean) returns void language plpgsql as $$
begin
    if exclusive then
        perform outbox.lock_routing(), pg_advisory_xact_lock(1869968482, 2);
    else
        perform pg_advisory_xact_lock_shared(1869968482, 2);
    end if;
end $$;

create function outbox.try_lock_lanes() returns boolean language sql
return pg_try_advisory_xact_lock_shared(1869968482, 2);

-- For upkeep and operations. Everyone waits for the holder of these locks, so it waits only briefly
-- for any other. Then it fails with lock_not_available, and its caller tries again later.
create function outbox.borrow_routing() returns void language plpgsql as $$
begin
    perform outbox.lock_routing();
    set local lock_timeout = '250ms';
end $$;

create function outbox.borrow_lanes() returns void language plpgsql as $$
begin
    perform outbox.borrow_routing(), outbox.lock_lanes(exclusive => true);
end $$;

-- Whatever takes those locks is a procedure that commits before it answers, so a frozen client
-- holds no lock. This starts its transaction, whatever the session's default isolation.
create procedure outbox.begin_read_committed() language plpgsql as $$
begin
    if current_setting('transaction_isolation') <> 'read committed' then
        commit;
        set transaction isolation level read committed;
    end if;
end $$;

create function outbox.ask_for_sweep() returns void language sql
return pg_notify('outbox', 'sweep');
