-- What runs in a handler's transaction. It takes none of the queue's locks and changes no delivery,
-- so it suits any isolation level. It leaves a receipt, and the relay then settles as for any request.

-- Read by a holdable cursor, which Postgres runs at COMMIT unless it has been closed.
create function outbox.refuse_commit() returns void language plpgsql as $$
begin
    raise invalid_transaction_termination
    using message = 'a handler cannot commit: its changes commit with the acknowledgement';
end $$;

-- The server ends the transaction, and frees its locks, even if the relay's process freezes.
create function outbox.begin_handler(milliseconds integer) returns text language plpgsql as $$
begin
    execute 'declare outbox_guard cursor with hold for select outbox.refuse_commit()';
    return set_config('idle_in_transaction_session_timeout', milliseconds::text, true)
        || set_config('statement_timeout', milliseconds::text, true);
end $$;

-- Lets the transaction commit in the next `milliseconds_left`, or fails it.
create function outbox.finish_handler(
    target integer, seqs bigint[], leases bigint[], seconds real, milliseconds_left integer
) returns text language plpgsql as $$
declare
    guard refcursor := 'outbox_guard';
begin
    close guard; -- fails in any transaction but the one that `begin_handler` began
    set constraints all immediate; -- now, so that the commit has nothing left to wait for
    perform outbox.add_receipts(target, seqs, leases, seconds);
    return set_config('idle_in_transaction_session_timeout', milliseconds_left::text, true);
end $$;

-- A replay with new ids is another message. Rows of version 1 have no event id.
create function outbox.receipt_id(message_id uuid, event_id uuid) returns uuid language sql immutable
return coalesce(message_id, event_id, '00000000-0000-0000-0000-000000000000');

create function outbox.add_receipts(target integer, seqs bigint[], leases bigint[], seconds real) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    added integer;
begin
    insert into outbox.receipts
    select p.event_seq, target, outbox.receipt_id(p.message_id, p.event_id), add_receipts.seconds
    from unnest(seqs, leases) given (seq, lease),
    lateral (select event_seq, message_id, event_id from outbox.pending
             where event_seq = given.seq and subscription = target and lease = given.lease offset 0) p
    on conflict do nothing;
    get diagnostics added = row_count;
    if added < cardinality(seqs) then
        raise sqlstate 'OB001' using message = 'this delivery has been handled already, or its lease was lost';
    end if;
end $$;

-- How long its handler took, if that has committed.
create function outbox.seconds_on_receipt(seq bigint, target integer, message uuid, event uuid) returns real
language plpgsql stable as $$
begin
    return (select seconds from outbox.receipts
            where event_seq = seq and subscription = target and message_id = outbox.receipt_id(message, event));
end $$;

-- A relay may never hear that a commit went through. The receipt knows better.
create function outbox.in_view_of_receipt(given outbox.outcome, p outbox.pending) returns outbox.outcome
language plpgsql stable as $$
declare
    seconds constant real := outbox.seconds_on_receipt(p.event_seq, p.subscription, p.message_id, p.event_id);
begin
    if seconds is not null then
        select 'delivered', p.attempts + 1, seconds, null, null into given.verdict, given.attempt, given.seconds,
               given.error_code, given.error;
    end if;
    return given;
end $$;
