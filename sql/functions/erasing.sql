-- Erasing events, one slice a call.

create function outbox.notices_about(seqs bigint[]) returns bigint[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    return array(
        select notice.seq from outbox.events e,
        lateral (select seq, type from outbox.events where key = e.id::text offset 0) notice
        where e.seq = any(seqs) and notice.type = 'outbox.delivery.dead' and notice.seq <> all(seqs)
    );
end $$;

-- Every trace of these events, the relay's own events about them included.
create procedure outbox.erase(seqs bigint[], inout done integer = null) language plpgsql as $$
declare
    notices bigint[];
begin
    call outbox.begin_read_committed();
    perform outbox.borrow_lanes();
    notices := outbox.notices_about(seqs);
    perform outbox.withdraw(outbox.deliveries_of(seqs || notices));
    delete from outbox.unrouted where event_seq = any(seqs || notices);
    perform outbox.delete_events(notices);
    done := outbox.delete_events(seqs);
    commit;
end $$;

-- Hides events from their tenant, and drops the deliveries and history of its own subscriptions.
create function outbox.mark_erased(seqs bigint[]) returns integer language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    own constant integer[] := array(
        select number from outbox.subscriptions
        where tenant = any(array(select distinct tenant::text collate "default" from outbox.events where seq = any(seqs)))
          and self_service
    );
    marked integer;
begin
    insert into outbox.hidden select id, seq, true from outbox.events where seq = any(seqs)
    on conflict (event_id) do update set erased = true;
    get diagnostics marked = row_count;
    perform outbox.borrow_lanes(), outbox.withdraw(array(
        select d from unnest(outbox.deliveries_of(seqs)) d where d.subscription = any(own)
    ));
    delete from outbox.attempt_log where event_seq = any(seqs) and subscription = any(own);
    delete from outbox.dead where event_seq = any(seqs) and subscription = any(own);
    return marked;
end $$;

create function outbox.key_digest(type text, tenant text, idempotency_key text) returns bytea language sql stable
return sha256(convert_to(json_build_array(type, tenant, idempotency_key)::text, 'UTF8'));

-- A tenant's erasure must not let a producer's repeat reach the operator's subscriptions again.
-- After the insert, which has waited for any erasure that was under way.
create function outbox.drop_erased_repeat() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off as $$
begin
    if exists (select from outbox.erased_keys where digest = outbox.key_digest(new.type, new.tenant, new.idempotency_key)) then
        delete from outbox.events where seq = new.seq;
    end if;
    return null;
end $$;

-- Deletes those of the erased events that have finished. The caller holds the routing lock.
create function outbox.delete_erased(seqs bigint[]) returns integer language plpgsql as $$
declare
    finished constant bigint[] := outbox.finished(seqs, 'infinity');
    notices constant bigint[] := outbox.notices_about(finished);
begin
    insert into outbox.erased_keys (digest)
    select outbox.key_digest(type, tenant, idempotency_key) from outbox.events
    where seq = any(finished) and idempotency_key is not null on conflict do nothing;
    perform outbox.mark_erased(notices); -- they may have deliveries of their own to finish
    return outbox.delete_events(finished || outbox.finished(notices, 'infinity'));
end $$;

-- A tenant's erasure. An event that the operator's subscriptions still wait for is left to them,
-- and `prune_erased` deletes it later.
create procedure outbox.erase_for_tenant(seqs bigint[], inout done integer = null) language plpgsql as $$
declare
    own_notices bigint[];
begin
    call outbox.begin_read_committed();
    perform outbox.borrow_lanes();
    own_notices := array(select seq from outbox.events
                         where seq in (select unnest(outbox.notices_about(seqs)))
                           and tenant is not null and not outbox.is_hidden(id));
    done := outbox.mark_erased(seqs);
    perform outbox.mark_erased(own_notices), outbox.delete_erased(seqs || own_notices);
    commit;
end $$;

-- Like `prune`, for the events that tenants have erased, which are not kept for any time.
create procedure outbox.prune_erased(inout after_seq bigint, inout pruned integer = null) language plpgsql as $$
declare
    seqs bigint[];
begin
    call outbox.begin_read_committed();
    select array_agg(seq) filter (where seq is not null), max(event_seq) into seqs, after_seq
    from (select event_seq, (select seq from outbox.events where id = event_id) from outbox.hidden
          where erased and event_seq > after_seq order by event_seq limit 1000) slice;
    pruned := 0;
    if seqs is not null then
        perform outbox.borrow_routing();
        pruned := outbox.delete_erased(seqs);
    end if;
    commit;
end $$;
