-- What producers call, and the triggers on outbox.events.

-- A version 7 UUID: new ids land together in the index.
create function outbox.new_id() returns uuid language sql volatile
return encode(set_bit(set_bit(overlay(
    uuid_send(gen_random_uuid())
    placing substring(int8send((date_part('epoch', clock_timestamp()) * 1000)::bigint) from 3)
    from 1 for 6
), 52, 1), 53, 1), 'hex')::uuid;

create function outbox.refuse_reserved_type() returns trigger language plpgsql as $$
begin
    if current_setting('outbox.announcing', true) is distinct from 'on' then
        raise check_violation using message = 'event types under "outbox." are reserved';
    end if;
    return null;
end $$;

-- NOTIFY makes producers commit one by one, so it is sent only while a relay sleeps.
-- A sleeping relay holds this lock. If the producer gets it instead, no relay can fall asleep
-- before this commit ends, so no wake-up is lost. Deferred, so that it is held only that long.
-- Every name and operator is qualified: as safe as a search_path, and cheaper.
create function outbox.note_new_event() returns trigger language plpgsql security definer as $$
declare
    tenant_hash constant bigint := pg_catalog.int4and(pg_catalog.hashtext(coalesce(new.tenant, '')), 2147483647);
begin
    -- An event that was deleted by hand may have left this number behind.
    insert into outbox.unrouted (event_seq, size, flow, lane_hash) values (
        new.seq, pg_catalog.octet_length(new.payload::pg_catalog.text),
        pg_catalog.int8or(pg_catalog.int8shl(pg_catalog.hashtext(new.type), 31), tenant_hash),
        pg_catalog.hashtextextended(new.key, tenant_hash)
    ) on conflict (event_seq) do update set size = excluded.size, flow = excluded.flow, lane_hash = excluded.lane_hash;
    if not pg_catalog.pg_try_advisory_xact_lock_shared(1869968482, 1) then
        if pg_catalog.array_position('{off,false,no,0}'::pg_catalog.text[],
                pg_catalog.lower(pg_catalog.current_setting('outbox.notify', true))) is null
            and not exists (select from outbox.quiet_roles where role operator(pg_catalog.=) session_user)
        then
            notify outbox;
        end if;
    end if;
    return null;
end $$;

-- True if producers will notify from now on: this session holds the lock, or another relay does.
create function outbox.try_to_sleep() returns boolean language sql
return pg_try_advisory_lock(1869968482, 1) or not pg_try_advisory_xact_lock_shared(1869968482, 1);

-- `payload` may be json, jsonb or JSON text.
create function outbox.emit(
    type text, payload anycompatible, key text = null, tenant text = null,
    idempotency_key text = null, deliver_at timestamptz = null,
    traceparent text = null, tracestate text = null, metadata jsonb = null
) returns uuid language plpgsql as $$
#variable_conflict use_column
declare
    event_id uuid := outbox.new_id();
begin
    if current_setting('session_replication_role') = 'replica' then
        raise object_not_in_prerequisite_state
        using message = 'with session_replication_role = replica, no trigger would queue this event';
    end if;
    if idempotency_key is null then
        insert into outbox.events (id, type, payload, key, tenant, deliver_at, traceparent, tracestate, metadata)
        values (event_id, emit.type, emit.payload::json, emit.key, emit.tenant, emit.deliver_at,
                emit.traceparent, emit.tracestate, emit.metadata);
        return event_id;
    end if;
    -- Goes round again only if the first event is pruned between the two statements.
    loop
        insert into outbox.events
            (type, payload, key, tenant, idempotency_key, deliver_at, traceparent, tracestate, metadata)
        values (emit.type, emit.payload::json, emit.key, emit.tenant, emit.idempotency_key, emit.deliver_at,
                emit.traceparent, emit.tracestate, emit.metadata)
        on conflict (idempotency_key, type, coalesce(tenant, '')) where idempotency_key is not null
        do nothing returning id into event_id;
        exit when found;
        select e.id into event_id from outbox.events e
        where e.idempotency_key = emit.idempotency_key collate "C" and e.type = emit.type collate "C"
          and coalesce(e.tenant, '') = coalesce(emit.tenant, '') collate "C";
        exit when found;
    end loop;
    return event_id;
end $$;

-- For a key that is not text, such as an integer or a UUID.
create function outbox.emit(
    type text, payload anycompatible, key anyelement, tenant text = null,
    idempotency_key text = null, deliver_at timestamptz = null,
    traceparent text = null, tracestate text = null, metadata jsonb = null
) returns uuid language plpgsql as $$
begin
    return outbox.emit(type, payload, key::text, tenant, idempotency_key, deliver_at, traceparent, tracestate, metadata);
end $$;

-- Where the calls end that were under way during the migration, and users' own functions that Postgres
-- has bound to the old `emit`.
create function outbox.emit_of_version_1(
    type text, payload anycompatible, key text = null, tenant text = null,
    idempotency_key text = null, deliver_at timestamptz = null,
    traceparent text = null, tracestate text = null
) returns uuid language plpgsql as $$
begin
    return outbox.emit(type, payload, key, tenant, idempotency_key, deliver_at, traceparent, tracestate);
end $$;

create type outbox.new_event as (
    type text, payload text, key text, tenant text, idempotency_key text, deliver_at timestamptz
);

-- `events` is a JSON array of outbox.new_event, each perhaps with `metadata`. Returns their ids, in order.
create function outbox.emit_many(events json, traceparent text = null, tracestate text = null)
returns uuid[] language plpgsql as $$
declare
    batch outbox.new_event[] := array(
        select e from json_populate_recordset(null::outbox.new_event, events) e
    );
    notes constant jsonb[] := array(select metadata::jsonb from json_to_recordset(events) e (metadata text));
    ids uuid[];
begin
    if exists (select from unnest(batch) e where e.idempotency_key is not null)
        or current_setting('session_replication_role') = 'replica'
    then
        return array(
            select outbox.emit(e.type, e.payload, e.key, e.tenant, e.idempotency_key, e.deliver_at,
                               traceparent, tracestate, e.metadata)
            from unnest(batch, notes) e (type, payload, key, tenant, idempotency_key, deliver_at, metadata)
        );
    end if;
    with added as (
        insert into outbox.events (type, payload, key, tenant, deliver_at, traceparent, tracestate, metadata)
        select e.type, e.payload::json, e.key, e.tenant, e.deliver_at,
               emit_many.traceparent, emit_many.tracestate, e.metadata
        from unnest(batch, notes) e (type, payload, key, tenant, idempotency_key, deliver_at, metadata)
        returning id, seq
    )
    select coalesce(array_agg(id order by seq), '{}') into ids from added;
    return ids;
end $$;

-- Deliveries are made from these columns once, so a later change would have no effect on them.
create function outbox.refuse_changed_event() returns trigger language plpgsql as $$
begin
    if new.deliver_at is distinct from old.deliver_at then
        if current_setting('outbox.rescheduling', true) = 'on' then
            return new;
        end if;
        raise check_violation using message = 'the deliver_at of an event cannot change by an update; use outbox.reschedule';
    end if;
    raise check_violation using message = 'the ' || case
        when new.tenant is distinct from old.tenant then 'tenant'
        when new.key is distinct from old.key then 'key'
        when new.type <> old.type then 'type'
        when new.id <> old.id then 'id'
        else 'seq'
    end || ' of an event cannot change; erase the event and emit another';
end $$;

-- Rows that a relay has locked are skipped, since it may be waiting for this very TRUNCATE.
-- They name their event's id, so they are never taken for another's, and the sweep clears them.
create function outbox.forget_all_events() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    delete from outbox.pending where (event_seq, subscription) in (
        select event_seq, subscription from outbox.pending for update skip locked
    );
    delete from outbox.unrouted;
    delete from outbox.attempt_log;
    delete from outbox.dead;
    delete from outbox.unsent;
    delete from outbox.hidden;
    delete from outbox.erased_keys;
    delete from outbox.receipts;
    update outbox.subscriptions set starting_seq = 1 where outbox.next_event_seq() = 1 and number in (
        select number from outbox.subscriptions where starting_seq > 1 for no key update skip locked
    );
    return null;
end $$;
