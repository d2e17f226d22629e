-- pg_dump of a populated database at schema version 1. Its secrets are sealed with the tests' key.
SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

CREATE SCHEMA outbox;

CREATE DOMAIN outbox.event_type AS text COLLATE pg_catalog."C"
	CONSTRAINT "type is 1 to 255 of A-Za-z0-9_.:/-" CHECK (((VALUE IS NOT NULL) AND ((octet_length(VALUE) >= 1) AND (octet_length(VALUE) <= 255)) AND (VALUE !~ '[^A-Za-z0-9_.:/-]'::text)));

CREATE TYPE outbox.health AS (
	subscription integer,
	succeeded boolean,
	failures integer,
	gone boolean
);

CREATE TYPE outbox.horizon AS (
	mark bigint,
	writers text[],
	floor bigint
);

CREATE DOMAIN outbox.label AS text COLLATE pg_catalog."C"
	CONSTRAINT "a key is 1 to 255 bytes" CHECK (((octet_length(VALUE) >= 1) AND (octet_length(VALUE) <= 255)));

CREATE TYPE outbox.match AS (
	event_seq bigint,
	subscription integer,
	size integer,
	lane text COLLATE pg_catalog."C",
	deliver_at timestamp with time zone,
	unreadable boolean,
	message_id uuid,
	size_cap integer
);

CREATE DOMAIN outbox.moment AS timestamp with time zone
	CONSTRAINT "a time lies in the years 1 to 9999" CHECK (((VALUE >= '0001-01-02 00:00:00+00'::timestamp with time zone) AND (VALUE <= '9999-12-31 00:00:00+00'::timestamp with time zone)));

CREATE TYPE outbox.new_event AS (
	type text,
	payload text,
	key text,
	tenant text,
	idempotency_key text,
	deliver_at timestamp with time zone
);

CREATE TYPE outbox.outcome AS (
	event_seq bigint,
	subscription integer,
	lease bigint,
	verdict text,
	attempt integer,
	seconds real,
	status smallint,
	error_code text,
	error text,
	response text,
	trace_id text,
	delay double precision,
	chunks_sent integer
);

CREATE DOMAIN outbox.payload AS json
	CONSTRAINT "payload is JSON of at most 8 MiB" CHECK (((VALUE IS NOT NULL) AND (octet_length((VALUE)::text) <= 8388608)));

CREATE TYPE outbox.want AS (
	subscription integer,
	count integer,
	bytes integer,
	floor double precision
);

CREATE TYPE outbox.poll_request AS (
	relay uuid,
	token bigint,
	lease interval,
	timeout interval,
	size_cap integer,
	handlers text[],
	routing_floor bigint,
	wants outbox.want[],
	large_bytes integer,
	first_want outbox.want,
	declined integer[]
);

CREATE TYPE outbox.prospect AS (
	subscription integer,
	version integer,
	wait double precision,
	floor double precision
);

CREATE DOMAIN outbox.tenant AS text COLLATE pg_catalog."C"
	CONSTRAINT "tenant is 1 to 255 bytes, and not *" CHECK ((((octet_length(VALUE) >= 1) AND (octet_length(VALUE) <= 255)) AND (VALUE <> '*'::text)));

CREATE FUNCTION outbox.acknowledge(outcome json) RETURNS void
    LANGUAGE plpgsql
    AS $$
begin
    if (outbox.apply_outcomes(json_build_array(outcome))).applied = 0 then
        raise lock_not_available using message = 'the lease on this delivery was lost';
    end if;
end $$;

CREATE FUNCTION outbox.advance_horizon(previous outbox.horizon) RETURNS outbox.horizon
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
declare
    latest outbox.horizon;
begin
    latest.mark := (select last_value - 1 + is_called::integer from outbox.events_seq_seq);
    latest.writers := array(
        select case when pid is null then 'prepared' else virtualtransaction end from pg_locks
        where relation = 'outbox.events'::regclass and mode = 'RowExclusiveLock'
          and database = (select oid from pg_database where datname = current_database())
    );
    if previous.mark is null or latest.mark < previous.mark then
        latest.floor := 0;
    elsif latest.writers && (previous.writers || 'prepared'::text) then
        return previous;
    else
        latest.floor := least(previous.mark + 1,
                            (select min(event_seq) from outbox.unrouted where event_seq >= previous.floor));
    end if;
    return latest;
end $$;

CREATE FUNCTION outbox.allow_reserved_type() RETURNS boolean
    LANGUAGE plpgsql
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
begin
    if current_setting('outbox.announcing', true) is distinct from 'on' then
        raise check_violation using message = 'event types under "outbox." are reserved';
    end if;
    return true;
end $$;

SET default_tablespace = '';

SET default_table_access_method = heap;

CREATE TABLE outbox.subscriptions (
    id uuid DEFAULT gen_random_uuid() NOT NULL,
    name text,
    url text NOT NULL,
    event_types text[],
    filter jsonb,
    tenant text,
    starting_seq bigint,
    active boolean DEFAULT true NOT NULL,
    secret text,
    envelope text DEFAULT 'standard'::text NOT NULL,
    body_signature text,
    header_prefix text,
    headers jsonb,
    ordered boolean DEFAULT true NOT NULL,
    hold_on_dead_letter boolean DEFAULT false NOT NULL,
    batch_size integer DEFAULT 1 NOT NULL,
    timeout interval,
    max_attempts integer,
    retry_schedule interval[],
    retry_client_errors boolean DEFAULT true NOT NULL,
    rate_limit double precision,
    max_in_flight integer,
    client_cert_pem text,
    client_key_ref text,
    client_key_ciphertext text,
    ca_pem text,
    pinned_cert_sha256 text[],
    created_at timestamp with time zone DEFAULT now() NOT NULL,
    consecutive_failures integer DEFAULT 0 NOT NULL,
    auto_disabled_at timestamp with time zone,
    auto_disabled_reason text,
    failing_since timestamp with time zone,
    probe_at timestamp with time zone,
    probes integer DEFAULT 0 NOT NULL,
    fault text,
    number integer NOT NULL,
    version integer DEFAULT 1 NOT NULL,
    needs_sealing boolean DEFAULT true NOT NULL,
    secret_is_text boolean DEFAULT false NOT NULL,
    old_secrets jsonb DEFAULT '[]'::jsonb NOT NULL,
    old_client jsonb
);

CREATE FUNCTION outbox.announce(event_type text, s outbox.subscriptions, event_key text, details jsonb) RETURNS void
    LANGUAGE plpgsql
    AS $$
begin
    set local outbox.announcing = 'on';
    insert into outbox.events (type, tenant, key, payload)
    values (event_type, nullif(s.tenant, '*'), event_key,
            (jsonb_build_object('subscription_id', s.id, 'subscription_name', s.name) || details)::json);
    set local outbox.announcing = 'off';
end $$;

CREATE FUNCTION outbox.apply_outcomes(outcomes json, OUT applied integer, OUT promoted integer[]) RETURNS record
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
declare
    owned outbox.outcome[];
    finished tid[];
    other_rows tid[];
    others outbox.outcome[];
    o outbox.outcome;
begin
    perform outbox.lock_lanes(exclusive => false);
    select count(*), array_agg(given),
           array_agg(p.ctid) filter (where verdict = 'delivered'),
           array_agg(p.ctid) filter (where verdict <> 'delivered'),
           array_agg(given) filter (where verdict <> 'delivered')
    into applied, owned, finished, other_rows, others
    from json_populate_recordset(null::outbox.outcome, outcomes) given,
    lateral (
        select ctid from outbox.pending
        where event_seq = given.event_seq and subscription = given.subscription and lease = given.lease
        for update
    ) p;

    insert into outbox.attempt_log
    select event_seq, clock_timestamp(), subscription, attempt, seconds, status, error_code, error,
           response, trace_id
    from unnest(owned) where seconds is not null;

    for place in 1 .. coalesce(cardinality(others), 0) loop
        o := others[place];
        if o.verdict <> 'dead' then
            update outbox.pending set
                lease = null, lease_until = null,
                attempts = case when o.verdict = 'retry' then o.attempt else attempts end,
                alone = alone or o.verdict = 'split',
                chunks_sent = coalesce(o.chunks_sent, 0),
                due = case when due is null or o.verdict = 'released' then due
                           else clock_timestamp() + make_interval(secs => coalesce(o.delay, 0)) end
            where ctid = other_rows[place];
        elsif not outbox.bury(other_rows[place], o) then
            finished := array_append(finished, other_rows[place]);
        end if;
    end loop;
    promoted := outbox.finish(finished);
end $$;

CREATE FUNCTION outbox.as_jsonb(payload json) RETURNS jsonb
    LANGUAGE plpgsql IMMUTABLE
    AS $$
begin
    return payload::jsonb;
exception when data_exception or program_limit_exceeded or statement_too_complex or feature_not_supported then
    return null;
end $$;

CREATE FUNCTION outbox.ask_for_sweep() RETURNS void
    LANGUAGE sql
    RETURN pg_notify('outbox'::text, 'sweep'::text);

CREATE FUNCTION outbox.backfill() RETURNS outbox.match[]
    LANGUAGE plpgsql
    AS $$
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

CREATE PROCEDURE outbox.begin_read_committed()
    LANGUAGE plpgsql
    AS $$
begin
    if current_setting('transaction_isolation') <> 'read committed' then
        commit;
        set transaction isolation level read committed;
    end if;
end $$;

CREATE FUNCTION outbox.bury(row_id tid, o outbox.outcome) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
declare
    p outbox.pending;
    s outbox.subscriptions;
    event record;
begin
    select * into p from outbox.pending where ctid = row_id;
    select * into s from outbox.subscriptions where number = o.subscription;
    if not found then
        return false;
    end if;
    insert into outbox.dead (event_seq, subscription, attempts, error_code, error, size_cap, message_id)
    values (o.event_seq, o.subscription, o.attempt, o.error_code, o.error, p.size_cap, p.message_id);
    select id, type into event from outbox.events where seq = o.event_seq;
    if not starts_with(event.type, 'outbox.') then
        perform outbox.announce('outbox.delivery.dead', s, event.id::text, jsonb_build_object(
            'event_id', event.id, 'event_type', event.type, 'attempts', o.attempt, 'error_code', o.error_code
        ));
    end if;
    if s.hold_on_dead_letter and p.lane is not null then
        update outbox.pending set held = true, due = null, lease = null, lease_until = null where ctid = row_id;
        return true;
    end if;
    return false;
end $$;

CREATE FUNCTION outbox.can_serve(url text, handlers text[]) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (starts_with(url, 'http'::text) OR (substr(url, 9) = ANY (handlers)));

CREATE FUNCTION outbox.candidates(event_tenant text, event_type text) RETURNS integer[]
    LANGUAGE plpgsql STABLE
    AS $$
declare
    patterns text[] := array[event_type];
    parts constant text[] := string_to_array(event_type, '.');
    prefix text := '';
begin
    for part in 1 .. cardinality(parts) - 1 loop
        prefix := prefix || parts[part] || '.';
        patterns := patterns || (prefix || '*');
    end loop;
    if not starts_with(event_type, 'outbox.') then
        patterns := patterns || '*'::text;
    end if;
    return array(
        select distinct r.subscription
        from unnest(array[coalesce(event_tenant, ''), '*']) t, unnest(patterns) p,
        lateral (select subscription from outbox.routes
                 where tenant = t collate "C" and pattern = p collate "C" offset 0) r
    );
end $$;

CREATE FUNCTION outbox.check_subscription() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
declare
    problem text;
begin
    new := outbox.tidy_subscription(new);
    problem := outbox.subscription_problem(new);
    if problem is not null then
        raise check_violation using message = problem;
    elsif new.id <> old.id then
        raise check_violation using message = 'the id of a subscription cannot change';
    end if;

    new.secret := coalesce(new.secret,
        'whsec_' || encode(sha256(uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid())), 'base64'));
    if new.secret is distinct from old.secret then
        new.secret_is_text := not (starts_with(new.secret, 'whsec_') or outbox.is_sealed(new.secret));
        if new.secret_is_text then
            new.secret := 'whsec_' || translate(encode(convert_to(new.secret, 'UTF8'), 'base64'), E'\n', '');
        end if;
    end if;
    new.needs_sealing := not outbox.is_sealed(new.secret)
        or not coalesce(outbox.is_sealed(substring(new.url from '^https?://([^/?#@]+)@')), true)
        or exists (select from jsonb_each_text(new.headers) h where not outbox.is_sealed(h.value));

    if new.client_cert_pem is null then
        new.old_client := null;
    elsif new.client_cert_pem <> old.client_cert_pem and new.old_client is not distinct from old.old_client then
        new.old_client := outbox.retire_client(old, '24 hours');
    end if;
    new.starting_seq := coalesce(new.starting_seq, old.starting_seq,
        (select last_value + is_called::integer from outbox.events_seq_seq));
    new.version := coalesce(old.version + 1, 1);
    new.fault := null;
    return new;
end $$;

CREATE PROCEDURE outbox.clear_removed(INOUT more boolean DEFAULT NULL::boolean)
    LANGUAGE plpgsql
    AS $$
declare
    removed integer[];
    rows tid[];
    letters bigint[];
begin
    call outbox.begin_read_committed();
    removed := array(select subscription from outbox.removals limit 100);
    more := cardinality(removed) > 0;
    if not more then
        return;
    end if;
    perform outbox.lock_lanes(exclusive => true);
    rows := array(
        select ctid from outbox.pending where subscription = any(removed) and due is not null
        union all
        select ctid from outbox.pending where subscription = any(removed) and lane is not null
        limit 5000
    );
    letters := array(select id from outbox.dead where subscription = any(removed) and open limit 5000);
    delete from outbox.pending where ctid = any(rows);
    update outbox.dead set discarded_at = now() where id = any(letters);
    if cardinality(rows) + cardinality(letters) = 0 then
        delete from outbox.backfills where subscription = any(removed);
        delete from outbox.throttles where subscription = any(removed);
        delete from outbox.removals where subscription = any(removed);
    end if;
    commit;
end $$;

CREATE FUNCTION outbox.dead_matches(letters bigint[]) RETURNS outbox.match[]
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
begin
    return array(
        select (
            select (d.event_seq, d.subscription, octet_length(e.payload::text),
                    case when s.ordered then outbox.lane(e.tenant, e.key, e.deliver_at) end,
                    null, false, d.message_id, d.size_cap)::outbox.match
            from (select * from outbox.events where seq = d.event_seq offset 0) e,
                 (select ordered from outbox.subscriptions where number = d.subscription offset 0) s
        )
        from (select * from outbox.dead where id = any(letters) offset 0) d
        where d.open and (select true from outbox.subscriptions where number = d.subscription)
    );
end $$;

CREATE FUNCTION outbox.delete_events(seqs bigint[]) RETURNS integer
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
declare
    deleted integer;
begin
    delete from outbox.attempt_log where event_seq = any(seqs);
    delete from outbox.dead where event_seq = any(seqs);
    delete from outbox.events where seq = any(seqs);
    get diagnostics deleted = row_count;
    return deleted;
end $$;

CREATE PROCEDURE outbox.discard_dead(IN letters bigint[], INOUT done integer DEFAULT NULL::integer)
    LANGUAGE plpgsql
    AS $$
declare
    held_rows tid[];
begin
    call outbox.begin_read_committed();
    perform outbox.lock_lanes(exclusive => true);
    with discarded as (
        update outbox.dead set discarded_at = now() where id = any(letters) and open
        returning event_seq, subscription
    )
    select count(*), array_agg((
        select ctid from outbox.pending p
        where p.event_seq = d.event_seq and p.subscription = d.subscription and p.held
    )) into done, held_rows from discarded d;
    perform outbox.finish(held_rows), outbox.ask_for_sweep();
    commit;
end $$;

CREATE FUNCTION outbox.emit(type text, payload anycompatible, key text DEFAULT NULL::text, tenant text DEFAULT NULL::text, idempotency_key text DEFAULT NULL::text, deliver_at timestamp with time zone DEFAULT NULL::timestamp with time zone, traceparent text DEFAULT NULL::text, tracestate text DEFAULT NULL::text) RETURNS uuid
    LANGUAGE plpgsql
    AS $$
#variable_conflict use_column
declare
    event_id uuid := outbox.new_id();
begin
    if idempotency_key is null then
        insert into outbox.events (id, type, payload, key, tenant, deliver_at, traceparent, tracestate)
        values (event_id, emit.type, emit.payload::json, emit.key, emit.tenant, emit.deliver_at,
                emit.traceparent, emit.tracestate);
        return event_id;
    end if;
    loop
        insert into outbox.events
            (type, payload, key, tenant, idempotency_key, deliver_at, traceparent, tracestate)
        values (emit.type, emit.payload::json, emit.key, emit.tenant, emit.idempotency_key, emit.deliver_at,
                emit.traceparent, emit.tracestate)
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

CREATE FUNCTION outbox.emit_many(events json, traceparent text DEFAULT NULL::text, tracestate text DEFAULT NULL::text) RETURNS uuid[]
    LANGUAGE plpgsql
    AS $$
declare
    batch outbox.new_event[] := array(
        select e from json_populate_recordset(null::outbox.new_event, events) e
    );
    ids uuid[];
begin
    if exists (select from unnest(batch) e where e.idempotency_key is not null) then
        return array(
            select outbox.emit(e.type, e.payload, e.key, e.tenant, e.idempotency_key, e.deliver_at,
                               traceparent, tracestate)
            from unnest(batch) e
        );
    end if;
    with added as (
        insert into outbox.events (type, payload, key, tenant, deliver_at, traceparent, tracestate)
        select e.type, e.payload::json, e.key, e.tenant, e.deliver_at,
               emit_many.traceparent, emit_many.tracestate
        from unnest(batch) e
        returning id, seq
    )
    select coalesce(array_agg(id order by seq), '{}') into ids from added;
    return ids;
end $$;

CREATE FUNCTION outbox.enqueue(matches outbox.match[]) RETURNS void
    LANGUAGE plpgsql
    AS $$
declare
    base constant bigint := nextval('outbox.positions') * 65536;
begin
    insert into outbox.pending
        (event_seq, subscription, size, lane, position, unreadable, message_id, size_cap, due)
    select event_seq, subscription, size, lane, base + place, unreadable, message_id, size_cap,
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

CREATE PROCEDURE outbox.erase(IN seqs bigint[], INOUT done integer DEFAULT NULL::integer)
    LANGUAGE plpgsql
    AS $$
declare
    notices bigint[];
    in_flight outbox.pending[];
begin
    call outbox.begin_read_committed();
    perform outbox.lock_lanes(exclusive => true);
    notices := array(
        select notice.seq from outbox.events e,
        lateral (select seq, type from outbox.events where key = e.id::text offset 0) notice
        where e.seq = any(seqs) and notice.type = 'outbox.delivery.dead' and notice.seq <> all(seqs)
    );
    in_flight := array(select p from outbox.pending p where event_seq = any(seqs || notices) for update);
    perform outbox.finish(array(select ctid from outbox.pending where event_seq = any(seqs || notices)));
    update outbox.pending p set due = gone.lease_until
    from (
        select f.lease_until, (select ctid from outbox.pending n
                               where n.subscription = f.subscription and n.lane = f.lane and n.position > f.position
                               order by n.position limit 1) as row
        from unnest(in_flight) f where f.lease_until > now() and f.due is not null offset 0
    ) gone where p.ctid = gone.row;
    delete from outbox.unrouted where event_seq = any(seqs || notices);
    perform outbox.delete_events(notices), outbox.ask_for_sweep();
    done := outbox.delete_events(seqs);
    commit;
end $$;

CREATE FUNCTION outbox.extend_leases(relay_id uuid, duration interval, leases json) RETURNS integer[]
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
declare
    rows tid[];
    places integer[];
    subscriptions integer[];
begin
    select array_agg(p.ctid), array_agg(l.place - 1), array_agg(distinct p.subscription)
    into rows, places, subscriptions
    from json_array_elements(leases) with ordinality l (lease, place),
    lateral (
        select ctid, subscription from outbox.pending
        where event_seq = (l.lease ->> 0)::bigint and subscription = (l.lease ->> 1)::integer
          and lease = (l.lease ->> 2)::bigint
        for update skip locked
    ) p;
    update outbox.pending set lease_until = clock_timestamp() + duration where ctid = any(rows);
    update outbox.throttles set until = clock_timestamp() + duration
    where subscription = any(subscriptions) and relay = relay_id;
    return coalesce(places, '{}');
end $$;

CREATE FUNCTION outbox.finish(rows tid[]) RETURNS integer[]
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
declare
    heads outbox.pending[];
    promoted integer[];
begin
    with gone as (delete from outbox.pending p where ctid = any(rows) returning p)
    select array_agg(p) into heads from gone where (p).lane is not null and ((p).due is not null or (p).held);
    if heads is null then
        return '{}';
    end if;
    with next as (
        update outbox.pending set due = clock_timestamp()
        where ctid = any(array(
            select (select ctid from outbox.pending p
                    where p.subscription = h.subscription and p.lane = h.lane and p.position > h.position
                    order by p.position limit 1)
            from unnest(heads) h
        ))
        returning subscription
    )
    select coalesce(array_agg(distinct subscription), '{}') into promoted from next;
    return promoted;
end $$;

CREATE FUNCTION outbox.hasten_retries(target integer) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
begin
    update outbox.pending set due = clock_timestamp() where ctid = any(array(
        select ctid from outbox.pending
        where subscription = target and due > now() and (attempts > 0 or alone) and lease is null
        for update skip locked
    ));
end $$;

CREATE FUNCTION outbox.is_free(lease_until timestamp with time zone) RETURNS boolean
    LANGUAGE sql STABLE
    RETURN ((lease_until IS NULL) OR (lease_until < now()));

CREATE FUNCTION outbox.is_sealed(value text) RETURNS boolean
    LANGUAGE sql IMMUTABLE
    RETURN (value ~ '^sealed\.v1\.[0-9a-f]{8}\.[A-Za-z0-9_-]+$'::text);

CREATE FUNCTION outbox.lane(tenant text, key text, deliver_at timestamp with time zone) RETURNS text
    LANGUAGE sql IMMUTABLE
    RETURN CASE WHEN (deliver_at IS NULL) THEN (COALESCE(((length(tenant) || ' '::text) || tenant), ' '::text) || key) ELSE NULL::text END;

CREATE FUNCTION outbox.lease(picked tid[], request outbox.poll_request, OUT deliveries text, OUT payloads bytea[]) RETURNS record
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
begin
    with leased as (
        update outbox.pending p
        set lease = request.token, lease_until = clock_timestamp() + request.lease,
            size_cap = coalesce(p.size_cap, request.size_cap)
        from unnest(picked) with ordinality chosen (row, place) where p.ctid = chosen.row
        returning p.*, chosen.place
    )
    select json_agg(json_build_array(
               p.event_seq, p.subscription, coalesce(p.message_id, e.id), e.type, e.key, e.tenant,
               to_char(e.created_at at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'),
               date_part('epoch', now() - greatest(e.created_at, e.deliver_at)),
               outbox.read_trace(e.traceparent, e.tracestate), p.attempts, p.chunks_sent, p.size_cap,
               p.alone, p.unreadable, p.due is null
           )),
           array_agg(convert_to(e.payload::text, 'UTF8'))
    into deliveries, payloads
    from (select * from leased order by place) p,
    lateral (select * from outbox.events where seq = p.event_seq offset 0) e;

    if coalesce(cardinality(payloads), 0) < cardinality(picked) then -- events were deleted by hand
        perform outbox.lock_lanes(exclusive => false), outbox.finish(array(
            select ctid from outbox.pending p where lease = request.token
               and not exists (select from outbox.events where seq = p.event_seq)
        ));
    end if;
end $$;

CREATE FUNCTION outbox.lock_lanes(exclusive boolean) RETURNS void
    LANGUAGE plpgsql
    AS $$
begin
    if exclusive then
        perform pg_advisory_xact_lock(1869968482, 2);
    else
        perform pg_advisory_xact_lock_shared(1869968482, 2);
    end if;
end $$;

CREATE FUNCTION outbox.match_events(seqs bigint[], sizes integer[], purpose text, target integer, OUT matches outbox.match[], OUT through bigint) RETURNS record
    LANGUAGE plpgsql STABLE
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
declare
    most_rows constant integer := 5000;
    most_bytes constant integer := 32 * 1024 * 1024;
begin
    with event as materialized (
        select e.*, coalesce(given.size, octet_length(e.payload::text)) as size
        from unnest(seqs, sizes) given (seq, size),
        lateral (select seq, coalesce(tenant, '') as tenant, type, payload, deliver_at,
                        outbox.lane(tenant, key, deliver_at) as lane
                 from outbox.events where seq = given.seq offset 0) e
    ), kind as materialized (
        select tenant, type, min(seq) as oldest,
               case when target is null then outbox.candidates(tenant, type)
                    when target = any(outbox.candidates(tenant, type)) then array[target]
                    else '{}' end as candidates
        from event group by tenant, type
    ), cut as materialized (
        select case when cardinality(seqs) * (select max(cardinality(candidates)) from kind) > most_rows
                      or (select sum(size) from event) > most_bytes
        then (
            select max(seq) from (
                select seq, sum(cardinality(candidates)) over earlier as rows_before,
                       sum(size) over earlier as bytes_before
                from event join kind using (tenant, type)
                window earlier as (order by seq rows between unbounded preceding and 1 preceding)
            ) running where rows_before is null or (rows_before < most_rows and bytes_before < most_bytes)
        ) else seqs[cardinality(seqs)] end as through
    ), taker as materialized (
        select kind.tenant, kind.type, s.*
        from kind, unnest(candidates) candidate,
        lateral (select number, filter, ordered,
                        case when purpose = 'replay' and target is not null then 0 else starting_seq end as first_seq,
                        (select min(next_seq) from outbox.backfills
                         where subscription = number and purpose = 'route') as backfilled_from
                 from outbox.subscriptions where number = candidate offset 0) s
        where oldest <= (select cut.through from cut)
    ), parsed as materialized (
        select seq, tenant, type, size, lane, deliver_at,
               case when (tenant, type) in (select tenant, type from taker where filter is not null)
                    then outbox.as_jsonb(payload) end as document
        from event where seq <= (select cut.through from cut)
    )
    select array_agg(
               (e.seq, s.number, e.size, case when s.ordered then e.lane end, e.deliver_at,
                s.filter is not null and e.document is null, null, null)::outbox.match
           ), (select cut.through from cut)
    into matches, through
    from parsed e join taker s using (tenant, type)
    where e.seq >= s.first_seq and (e.seq >= s.backfilled_from) is not true
      and (e.document @> s.filter) is not false;
end $$;

CREATE FUNCTION outbox.new_id() RETURNS uuid
    LANGUAGE sql
    RETURN (encode(set_bit(set_bit(OVERLAY(uuid_send(gen_random_uuid()) PLACING SUBSTRING(int8send(((date_part('epoch'::text, clock_timestamp()) * (1000)::double precision))::bigint) FROM 3) FROM 1 FOR 6), (52)::bigint, 1), (53)::bigint, 1), 'hex'::text))::uuid;

CREATE FUNCTION outbox.note_new_events() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET jit TO 'off'
    AS $$
begin
    insert into outbox.unrouted
    select seq, pg_catalog.octet_length(payload::pg_catalog.text) from added
    where not pg_catalog.starts_with(type, 'outbox.') or outbox.allow_reserved_type();
    return null;
end $$;

CREATE FUNCTION outbox.offer_left_over(relay_id uuid, routed integer[], since double precision) RETURNS void
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
declare
    most constant integer := 500; -- a notification holds 8,000 bytes
    left_over constant integer[] := array(
        select number from unnest(routed) number
        where (select true from outbox.pending
               where subscription = number and due >= to_timestamp(since) and lease is null
               order by due limit 1)
        limit most + 1
    );
begin
    if cardinality(left_over) > most then
        perform outbox.ask_for_sweep();
    elsif cardinality(left_over) > 0 then
        perform pg_notify('outbox', json_build_array(relay_id, since, left_over)::text);
    end if;
end $$;

CREATE FUNCTION outbox.pick(wants outbox.want[], request outbox.poll_request) RETURNS tid[]
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
declare
    large constant integer := 16384;
    reserve constant integer := 48 * 1024 * 1024; -- more room, but only for a subscription's first row
    want record;
    open_wants outbox.want[] := '{}';
    batching boolean := false;
    probes tid[] := '{}';
    picked tid[];
begin
    for want in
        select w, s.number, s.batch_size, s.probe_at is not null as probing,
               s.rate_limit is not null or s.max_in_flight is not null as limited,
               case when num_nonnulls(s.probe_at, s.rate_limit, s.max_in_flight) > 0 then s.whole end as s
        from unnest(wants) w,
        lateral (select *, s as whole from outbox.subscriptions s where number = w.subscription offset 0) s
        where s.active and outbox.can_serve(s.url, request.handlers)
    loop
        if want.limited then
            continue when not outbox.take_throttle(want.s, request);
        end if;
        if want.probing then
            probes := probes || outbox.pick_probe(want.s, request);
        else
            open_wants := array_append(open_wants, want.w);
            batching := batching or want.batch_size > 1;
        end if;
    end loop;

    picked := array(
        select row from (
            select row, size, p.bytes = size as is_first,
                   sum(size) filter (where size > large) over (rows unbounded preceding) as large_bytes
            from unnest(open_wants) w,
            lateral (
                select row, size, sum(size) over (rows unbounded preceding) as bytes from (
                    select ctid as row, size from outbox.pending
                    where subscription = w.subscription
                      and due >= to_timestamp(w.floor) and due <= now() and outbox.is_free(lease_until)
                    order by due limit w.count for update skip locked
                ) oldest
            ) p where p.bytes - p.size < w.bytes
        ) fitting where size <= large or large_bytes - size < request.large_bytes + reserve * is_first::integer
    );
    if batching then
        picked := outbox.with_followers(picked, open_wants, request);
    end if;
    return probes || picked;
end $$;

CREATE FUNCTION outbox.pick_probe(s outbox.subscriptions, request outbox.poll_request) RETURNS tid[]
    LANGUAGE plpgsql
    AS $$
declare
    probe tid;
    untried_only boolean;
begin
    perform from outbox.subscriptions where number = s.number and probe_at <= now()
    for no key update skip locked;
    if not found then
        return '{}';
    end if;
    foreach untried_only in array array[true, false] loop
        select ctid into probe from outbox.pending
        where subscription = s.number and due <= now() and outbox.is_free(lease_until)
          and (attempts = 0 or not untried_only)
        order by due limit 1 for update skip locked;
        if found then
            update outbox.subscriptions
            set probes = probes + 1, probe_at = now() + coalesce(s.timeout, request.timeout) + '1 second'
            where number = s.number;
            return array[probe];
        end if;
    end loop;
    return '{}';
end $$;

CREATE PROCEDURE outbox.poll(IN request_json json, INOUT report text DEFAULT NULL::text, INOUT deliveries text DEFAULT NULL::text, INOUT payloads bytea[] DEFAULT NULL::bytea[])
    LANGUAGE plpgsql
    AS $$
declare
    request constant outbox.poll_request := json_populate_record(null::outbox.poll_request, request_json);
    since constant double precision := date_part('epoch', now()) - 0.00001;
    wants outbox.want[] := request.wants;
    routed record;
    recovered_at timestamptz;
    picked tid[];
    prospects outbox.prospect[];
begin
    call outbox.begin_read_committed();
    routed := outbox.route(request.routing_floor);
    if routed.busy then
        set local synchronous_commit = off;
        commit;
        set transaction isolation level read committed;
        wants := outbox.widen_wants(request, routed.subscriptions, since);
    end if;

    if cardinality(wants) > 0 then
        set local synchronous_commit = off;
        select noticed_at into recovered_at from outbox.recovery;
        if not found then
            insert into outbox.recovery values (true, now()) on conflict do nothing;
        elsif recovered_at < now() - request.lease then
            picked := outbox.pick(array(select w from unnest(wants) w where w.count > 0), request);
        end if;
        if cardinality(picked) > 0 then
            select * into deliveries, payloads from outbox.lease(picked, request);
        end if;
        prospects := outbox.prospects(wants, request.relay, request.handlers);
    end if;

    if routed.busy then
        perform outbox.offer_left_over(request.relay, routed.subscriptions, since);
    end if;
    commit;
    report := json_build_array(routed.busy, routed.unmatched, prospects);
end $$;

CREATE FUNCTION outbox.prospects(wants outbox.want[], relay_id uuid, handlers text[]) RETURNS outbox.prospect[]
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
begin
    return array(
        select (
            w.subscription, s.version,
            case when next.due is not null then date_part('epoch', greatest(
                next.due, s.probe_at, now(),
                (select until + least(gap, make_interval(secs => coalesce(1 / s.rate_limit, 0))) from outbox.throttles t
                 where t.subscription = w.subscription and t.relay <> relay_id and s.limited)
            ) - now()) end,
            date_part('epoch', least(next.due, now() - interval '100 ms')) - 0.00001
        )::outbox.prospect
        from unnest(wants) w
        left join lateral (
            select version, probe_at, rate_limit, active and outbox.can_serve(url, handlers) as served,
                   rate_limit is not null or max_in_flight is not null as limited
            from outbox.subscriptions where number = w.subscription offset 0
        ) s on true
        left join lateral (
            select due from outbox.pending
            where s.served and subscription = w.subscription and due >= to_timestamp(w.floor)
              and outbox.is_free(lease_until)
            order by due limit 1
        ) next on true
    );
end $$;

CREATE PROCEDURE outbox.prune(IN retention interval, INOUT after_seq bigint, INOUT pruned integer DEFAULT NULL::integer)
    LANGUAGE plpgsql
    AS $$
begin
    call outbox.begin_read_committed();
    select * into after_seq, pruned from outbox.prune_slice(retention, after_seq);
    commit;
end $$;

CREATE FUNCTION outbox.prune_slice(retention interval, INOUT after_seq bigint, OUT pruned integer) RETURNS record
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
declare
    cutoff constant timestamptz := now() - retention;
    old bigint[];
begin
    select array_agg(seq) filter (where created_at < cutoff), max(seq) into old, after_seq
    from (select seq, created_at from outbox.events where seq > after_seq order by seq limit 1000) slice;
    pruned := 0;
    if old is null then
        after_seq := null;
        return;
    end if;
    perform outbox.lock_lanes(exclusive => false), pg_advisory_xact_lock(1869968482, 3);
    pruned := outbox.delete_events(array(
        select seq from unnest(old) seq
        where (seq >= (select min(next_seq) from outbox.backfills)) is not true and coalesce(
            (select true from outbox.unrouted where event_seq = seq),
            (select true from outbox.pending where event_seq = seq limit 1),
            (select true from outbox.attempt_log where event_seq = seq and finished_at >= cutoff limit 1),
            (select true from outbox.dead where event_seq = seq and (open or discarded_at >= cutoff) limit 1)
        ) is null
    ));
end $$;

CREATE FUNCTION outbox.publish_subscription() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
begin
    if tg_op = 'DELETE' then
        insert into outbox.removals values (old.number) on conflict do nothing;
    elsif new.version = old.version then
        return null;
    elsif tg_op = 'INSERT' or (new.tenant, new.event_types) is distinct from (old.tenant, old.event_types) then
        delete from outbox.routes where subscription = new.number;
        insert into outbox.routes
        select distinct coalesce(new.tenant, ''), pattern, new.number
        from unnest(coalesce(new.event_types, '{*}')) pattern;
    end if;
    if tg_op = 'INSERT' or new.starting_seq < old.starting_seq then
        insert into outbox.backfills (subscription, next_seq) values (new.number, new.starting_seq);
    end if;
    perform outbox.ask_for_sweep();
    return null;
end $$;

CREATE PROCEDURE outbox.raise_routing_floor(INOUT horizon json)
    LANGUAGE plpgsql
    AS $$
begin
    call outbox.begin_read_committed();
    horizon := to_json(outbox.advance_horizon(json_populate_record(null::outbox.horizon, horizon)));
end $$;

CREATE FUNCTION outbox.read_trace(traceparent text, tracestate text) RETURNS json
    LANGUAGE sql STABLE
    RETURN CASE WHEN ((octet_length(traceparent) = 55) AND (translate(traceparent, '123456789abcdef'::text, repeat('0'::text, 15)) = '00-00000000000000000000000000000000-0000000000000000-00'::text) AND starts_with(traceparent, '00'::text) AND (substr(traceparent, 4, 32) <> repeat('0'::text, 32)) AND (substr(traceparent, 37, 16) <> repeat('0'::text, 16))) THEN json_build_array(traceparent, CASE WHEN (((length(tracestate) >= 1) AND (length(tracestate) <= 512)) AND (tracestate !~ '[^ -~]'::text)) THEN tracestate ELSE NULL::text END, substr(traceparent, 4, 32), (strpos('13579bdf'::text, "right"(traceparent, 1)) > 0)) ELSE NULL::json END;

CREATE FUNCTION outbox.record_health(h outbox.health, threshold integer, disable_after interval) RETURNS boolean
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
declare
    s outbox.subscriptions;
    reason text;
begin
    select * into s from outbox.subscriptions where number = h.subscription for no key update skip locked;
    if not found then
        return false;
    end if;
    if h.succeeded then
        if s.probe_at is not null then
            perform outbox.hasten_retries(s.number), outbox.ask_for_sweep();
        end if;
        s.consecutive_failures := 0;
        s.probes := 0;
        s.failing_since := null;
        s.probe_at := null;
    end if;
    if h.failures > 0 then
        s.consecutive_failures := s.consecutive_failures + h.failures;
        s.failing_since := coalesce(s.failing_since, now());
        if s.consecutive_failures >= threshold then
            s.probe_at := now() + make_interval(secs => least(60, 2 ^ least(s.probes, 6)));
            if s.failing_since <= now() - disable_after then
                reason := s.consecutive_failures || ' failures in a row';
            end if;
        end if;
    end if;
    update outbox.subscriptions
    set consecutive_failures = s.consecutive_failures, probes = s.probes,
        failing_since = s.failing_since, probe_at = s.probe_at
    where number = s.number;

    if h.gone then
        reason := 'the endpoint answered 410 Gone';
    end if;
    if reason is not null and s.active then
        update outbox.subscriptions set active = false, auto_disabled_at = now(), auto_disabled_reason = reason
        where number = s.number;
        perform outbox.announce('outbox.subscription.disabled', s, s.id::text, jsonb_build_object('reason', reason));
    end if;
    return true;
end $$;

CREATE FUNCTION outbox.refuse_commit() RETURNS void
    LANGUAGE plpgsql
    AS $$
begin
    raise invalid_transaction_termination
    using message = 'a handler cannot commit: its changes commit with the acknowledgement';
end $$;

CREATE PROCEDURE outbox.renew(IN relay_id uuid, IN duration interval, IN leases json, INOUT renewed integer[] DEFAULT NULL::integer[])
    LANGUAGE plpgsql
    AS $$
begin
    call outbox.begin_read_committed();
    renewed := outbox.extend_leases(relay_id, duration, leases);
    commit;
end $$;

CREATE PROCEDURE outbox.replay_dead(IN letters bigint[], INOUT done integer DEFAULT NULL::integer)
    LANGUAGE plpgsql
    AS $$
begin
    call outbox.begin_read_committed();
    perform outbox.lock_lanes(exclusive => true);
    done := outbox.requeue(outbox.dead_matches(letters));
    commit;
end $$;

CREATE PROCEDURE outbox.replay_events(IN seqs bigint[], IN target integer, IN new_ids boolean, INOUT done integer DEFAULT NULL::integer)
    LANGUAGE plpgsql
    AS $$
declare
    slice record;
begin
    done := 0;
    while cardinality(seqs) > 0 loop
        call outbox.begin_read_committed();
        perform outbox.lock_lanes(exclusive => true);
        slice := outbox.match_events(array(
            select seq from unnest(seqs) seq
            where (select true from outbox.unrouted where event_seq = seq) is null order by seq
        ), null, 'replay', target);
        done := done + outbox.requeue(array(
            select (m.event_seq, m.subscription, m.size, m.lane, m.deliver_at, m.unreadable,
                    case when new_ids then outbox.new_id() end, null)::outbox.match
            from unnest(slice.matches) m
        ));
        commit;
        seqs := array(select seq from unnest(seqs) seq where seq > slice.through);
    end loop;
end $$;

CREATE FUNCTION outbox.requeue(matches outbox.match[]) RETURNS integer
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
declare
    unheld integer;
    fresh outbox.match[];
begin
    update outbox.dead set replayed_at = now() where id = any(array(
        select d.id from unnest(matches) m,
        lateral (select id, open from outbox.dead
                 where event_seq = m.event_seq and subscription = m.subscription offset 0) d
        where d.open
    ));
    fresh := array(
        select m from unnest(matches) m
        where (select true from outbox.pending where event_seq = m.event_seq and subscription = m.subscription) is null
    );
    update outbox.pending p
    set held = false, due = clock_timestamp(), attempts = 0, chunks_sent = 0, unreadable = false,
        message_id = coalesce(m.message_id, p.message_id)
    from (
        select m.message_id, (select ctid from outbox.pending
                              where event_seq = m.event_seq and subscription = m.subscription and held) as row
        from unnest(matches) m offset 0
    ) m where p.ctid = m.row;
    get diagnostics unheld = row_count;
    perform outbox.enqueue(fresh), outbox.ask_for_sweep();
    return unheld + cardinality(fresh);
end $$;

CREATE FUNCTION outbox.resume_subscription() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
begin
    new.consecutive_failures := 0;
    new.probes := 0;
    new.auto_disabled_at := null;
    new.auto_disabled_reason := null;
    new.failing_since := null;
    new.probe_at := null;
    perform outbox.hasten_retries(new.number);
    return new;
end $$;

CREATE FUNCTION outbox.retire_client(s outbox.subscriptions, grace interval) RETURNS jsonb
    LANGUAGE sql
    RETURN jsonb_build_object('cert_pem', (s).client_cert_pem, 'key_ref', (s).client_key_ref, 'key_ciphertext', (s).client_key_ciphertext, 'until', (now() + grace));

CREATE FUNCTION outbox.route(floor_seq bigint, OUT busy boolean, OUT unmatched integer, OUT subscriptions integer[]) RETURNS record
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
declare
    backfilling constant boolean := exists (select from outbox.backfills);
    seqs bigint[];
    sizes integer[];
    routed record;
    added outbox.match[];
begin
    unmatched := 0;
    busy := backfilling or (select min(event_seq) from outbox.unrouted where event_seq >= floor_seq) is not null;
    if not busy then
        return;
    end if;
    perform outbox.lock_lanes(exclusive => true);
    if backfilling then
        added := outbox.backfill();
    end if;
    select array_agg(event_seq), array_agg(size) into seqs, sizes
    from (select * from outbox.unrouted where event_seq >= floor_seq order by event_seq limit 1000) oldest;
    if seqs is not null then
        routed := outbox.match_events(seqs, sizes, 'route', null);
        perform outbox.enqueue(routed.matches);
        delete from outbox.unrouted
        where event_seq = any(seqs[1 : array_position(seqs, routed.through)]);
        get diagnostics unmatched = row_count;
        unmatched := unmatched - (select count(distinct event_seq) from unnest(routed.matches));
        perform setval('outbox.routed_mark', greatest(routed.through, last_value)) from outbox.routed_mark;
        added := added || routed.matches;
    end if;
    subscriptions := array(select distinct subscription from unnest(added));
end $$;

CREATE PROCEDURE outbox.settle(IN outcomes json, IN health json, IN threshold integer, IN disable_after interval, INOUT changed integer[] DEFAULT NULL::integer[], INOUT deferred integer[] DEFAULT NULL::integer[])
    LANGUAGE plpgsql
    AS $$
declare
    h outbox.health;
begin
    call outbox.begin_read_committed();
    changed := (outbox.apply_outcomes(outcomes)).promoted;
    deferred := '{}';
    for h in
        select given.* from json_populate_recordset(null::outbox.health, health) given
        where (select given.failures > 0 or consecutive_failures > 0 or probe_at is not null
               from outbox.subscriptions where number = given.subscription)
    loop
        if outbox.record_health(h, threshold, disable_after) then
            changed := changed || h.subscription;
        else
            deferred := deferred || h.subscription;
        end if;
    end loop;
    commit;
end $$;

CREATE FUNCTION outbox.subscription_problem(s outbox.subscriptions) RETURNS text
    LANGUAGE plpgsql
    AS $_$
declare
    header_name constant text := '^[A-Za-z0-9!#$&''*+.^_`|~-]+$';
    prefix constant text := lower(coalesce(s.header_prefix, case when s.body_signature is not null then 'X-Webhook' end));
    empty_column constant text := (
        select min(key) from jsonb_each(to_jsonb(s)) where value = 'null' and key in (
            'id', 'url', 'active', 'envelope', 'ordered', 'hold_on_dead_letter', 'batch_size',
            'retry_client_errors', 'created_at', 'consecutive_failures', 'probes', 'version',
            'secret_is_text', 'old_secrets'
        )
    );
begin
    return case
    when empty_column is not null then empty_column || ' is required'
    when s.url !~ '^(https?://([^/?#@\s]*@)?([^][/?#@:\s]+|\[[0-9A-Fa-f:.]+\])([:]\d{1,5})?([/?#]\S*)?|handler[:][A-Za-z0-9_.-]+)$'
        or s.url ~ '[\x01-\x1f\x7f]' or length(regexp_replace(s.url, '^(https?://)[^/?#]*@', '\1')) > 4096
        then 'url must be https://HOST/…, http://HOST/… or handler:NAME, with no spaces'
    when substring(s.url from '^https?://[^/?#]*[:](\d+)($|[/?#])')::integer not between 1 and 65535
        then 'the port of url must be 1 to 65535'
    when octet_length(s.name) not between 1 and 255 then 'name must be 1 to 255 bytes'
    when octet_length(s.tenant) not between 1 and 255 then 'tenant must be 1 to 255 bytes'
    when cardinality(s.event_types) = 0 then 'event_types must not be empty; leave it out to get all types'
    when exists (select from unnest(s.event_types) t
                 where t is null or length(t) > 255 or t !~ '^([A-Za-z0-9_.:/-]+(\.\*)?|\*)$')
        then 'event_types must be exact names, or patterns like order.*'
    when s.starting_seq < 0 then 'starting_seq must be 0 or more'
    when s.secret = '' then 'secret must not be empty'
    when starts_with(s.secret, 'whsec_') and (s.secret !~ '^whsec_[A-Za-z0-9+/]{2,}={0,2}$' or mod(length(s.secret) - 6, 4) <> 0)
        then 'a secret that starts with whsec_ must go on in padded base64'
    when s.envelope not in ('standard', 'event', 'raw') then 'envelope must be standard, event or raw'
    when s.body_signature not in ('hex', 'sha256') then 'body_signature must be hex or sha256'
    when s.header_prefix !~ header_name or prefix = 'webhook'
        then 'header_prefix must be a header name such as X-Webhook, other than webhook'
    when jsonb_typeof(s.headers) <> 'object' then 'headers must be a JSON object'
    when exists (select from jsonb_each(s.headers) h where h.key !~ header_name)
        then 'headers has a name that HTTP does not allow'
    when exists (select from jsonb_each(s.headers) h
                 where jsonb_typeof(h.value) <> 'string' or h.value #>> '{}' ~ '[\x01-\x08\x0a-\x1f\x7f]')
        then 'the values of headers must be strings with no line breaks or control characters'
    when exists (select from jsonb_object_keys(s.headers) h where lower(h) in (
            'webhook-id', 'webhook-timestamp', 'webhook-signature', 'webhook-attempt',
            prefix || '-signature', prefix || '-delivery-id', prefix || '-timestamp',
            prefix || '-attempt', prefix || '-event', 'traceparent', 'tracestate',
            'content-type', 'content-length', 'content-encoding', 'transfer-encoding', 'connection', 'host'))
        then 'headers must not replace a signature or another header that the relay sets, except User-Agent'
    when s.batch_size not between 1 and 1000 then 'batch_size must be 1 to 1000'
    when s.batch_size > 1 and (s.envelope <> 'standard' or starts_with(s.url, 'handler'))
        then 'batch_size over 1 needs an HTTP url and the standard envelope'
    when s.timeout not between '1 ms' and '1 day' then 'timeout must be between 1 ms and a day'
    when s.max_attempts < 1 then 'max_attempts must be 1 or more'
    when cardinality(s.retry_schedule) = 0
        or exists (select from unnest(s.retry_schedule) step where step is null or step not between '0' and '1 year')
        then 'retry_schedule must list one or more waits, each between 0 and a year'
    when s.rate_limit not between 0.0001 and 1000000 then 'rate_limit must be between 0.0001 and 1000000 a second'
    when s.max_in_flight < 1 then 'max_in_flight must be 1 or more'
    when num_nonnulls(s.client_cert_pem, s.ca_pem, s.pinned_cert_sha256) > 0 and not starts_with(s.url, 'https')
        then 'client_cert_pem, ca_pem and pinned_cert_sha256 need an https:// url'
    when concat(s.client_cert_pem, s.ca_pem, s.client_key_ref, s.client_key_ciphertext) ~ 'PRIVATE KEY'
        then 'a private key is never stored; point client_key_ref at it'
    when s.client_cert_pem !~ '-----BEGIN CERTIFICATE-----' then 'client_cert_pem must be a PEM certificate'
    when s.ca_pem !~ '-----BEGIN CERTIFICATE-----' then 'ca_pem must be a PEM certificate'
    when (s.client_cert_pem is null) <> (s.client_key_ref is null) then 'client_cert_pem and client_key_ref go together'
    when s.client_key_ref !~ '^(file:///|kms://).' then 'client_key_ref must be file:///PATH or kms://ARN'
    when coalesce(starts_with(s.client_key_ref, 'kms'), false) <> (s.client_key_ciphertext is not null)
        then 'client_key_ciphertext goes with a kms:// client_key_ref'
    when exists (select from unnest(s.pinned_cert_sha256) pin where pin is null or pin !~ '^[0-9a-f]{64}$')
        then 'pinned_cert_sha256 must hold SHA-256 digests of 64 hex digits'
    end;
end $_$;

CREATE FUNCTION outbox.survey(relay_id uuid, handlers text[], open_lines integer[]) RETURNS outbox.prospect[]
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
begin
    return array(
        select p from unnest(outbox.prospects(array(
            with recursive queued (number) as (
                (select subscription from outbox.pending where due is not null order by subscription, due limit 1)
                union all
                select (select subscription from outbox.pending where due is not null and subscription > number
                        order by subscription, due limit 1)
                from queued where number is not null
            )
            select (number, 0, 0, 0)::outbox.want
            from (select number from queued where number is not null union select unnest(open_lines)) known
        ), relay_id, handlers)) p
    );
end $$;

CREATE FUNCTION outbox.take_throttle(s outbox.subscriptions, request outbox.poll_request) RETURNS boolean
    LANGUAGE plpgsql
    AS $$
begin
    if not pg_try_advisory_xact_lock(1869968483, s.number) then
        return false;
    end if;
    insert into outbox.throttles as t
    values (s.number, request.relay, clock_timestamp() + request.lease,
            make_interval(secs => coalesce(1 / s.rate_limit, 0)))
    on conflict (subscription) do update set relay = excluded.relay, until = excluded.until, gap = excluded.gap
    where t.relay = excluded.relay or t.until + least(t.gap, excluded.gap) < now();
    return found;
end $$;

CREATE FUNCTION outbox.tidy_subscription(s outbox.subscriptions) RETURNS outbox.subscriptions
    LANGUAGE plpgsql
    AS $_$
begin
    s.url := btrim(s.url, E' \t\r\n');
    s.url := coalesce(lower(substring(s.url from '^[A-Za-z]+[:]')) || substring(s.url from '^[A-Za-z]+[:](.*)$'), s.url);
    s.envelope := lower(btrim(s.envelope));
    s.body_signature := nullif(lower(btrim(s.body_signature)), 'none');
    if s.event_types is not null then
        s.event_types := array(select btrim(t) from unnest(s.event_types) t);
    end if;
    if s.pinned_cert_sha256 is not null then
        s.pinned_cert_sha256 := nullif(
            array(select lower(translate(p, E': \t\r\n', '')) from unnest(s.pinned_cert_sha256) p), '{}'
        );
    end if;
    return s;
end $_$;

CREATE FUNCTION outbox.try_to_sleep() RETURNS boolean
    LANGUAGE sql
    RETURN (pg_try_advisory_lock(1869968482, 1) OR (NOT pg_try_advisory_xact_lock_shared(1869968482, 1)));

CREATE FUNCTION outbox.wake_relay() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
begin
    if lower(coalesce(current_setting('outbox.notify', true), '')) not in ('off', 'false', 'no', '0') then
        if not pg_try_advisory_xact_lock_shared(1869968482, 1) then
            notify outbox;
        end if;
    end if;
    return null;
end $$;

CREATE FUNCTION outbox.widen_wants(request outbox.poll_request, routed integer[], since double precision) RETURNS outbox.want[]
    LANGUAGE plpgsql
    SET enable_seqscan TO 'off'
    SET enable_bitmapscan TO 'off'
    SET jit TO 'off'
    SET plan_cache_mode TO 'force_generic_plan'
    AS $$
begin
    return array(
        select (w.subscription, w.count, w.bytes, least(w.floor, since))::outbox.want
        from unnest(request.wants) w
    ) || array(
        select (
            fresh.number,
            case when fresh.number <> all(request.declined) and row_number() over () <= 32
                 then (request.first_want).count * (select batch_size from outbox.subscriptions s where s.number = fresh.number)
                 else 0 end,
            (request.first_want).bytes, since
        )::outbox.want
        from (select unnest(routed) except select subscription from unnest(request.wants)) fresh (number)
    );
end $$;

CREATE FUNCTION outbox.with_followers(heads tid[], wants outbox.want[], request outbox.poll_request) RETURNS tid[]
    LANGUAGE plpgsql
    AS $$
begin
    return array(
        with head as materialized (
            select h.row, h.place, p.*, count(*) over (partition by p.subscription) as heads
            from unnest(heads) with ordinality h (row, place),
            lateral (select subscription, lane, position, alone from outbox.pending where ctid = h.row offset 0) p
        )
        select run.row from head join unnest(wants) w using (subscription),
        lateral (
            select head.row, head.position
            union all
            select row, position from (
                select row, position, bool_or(alone) over so_far as broken, sum(size) over so_far as bytes
                from (
                    select p.ctid as row, p.position, p.alone, p.size from outbox.pending p
                    where p.subscription = head.subscription and p.lane = head.lane
                      and p.position > head.position and head.lane is not null and not head.alone
                    order by p.position
                    limit greatest(0, least(w.count / head.heads, (
                        select batch_size from outbox.subscriptions where number = head.subscription
                    )) - 1)
                    for update
                ) behind window so_far as (order by position)
            ) counted where not broken and bytes <= least(request.size_cap, w.bytes / head.heads)
        ) run
        order by head.place, run.position
    );
end $$;

CREATE TABLE outbox.attempt_log (
    event_seq bigint NOT NULL,
    finished_at timestamp with time zone NOT NULL,
    subscription integer NOT NULL,
    attempt integer NOT NULL,
    seconds real NOT NULL,
    status smallint,
    error_code text,
    error text,
    response text,
    trace_id text
);

CREATE TABLE outbox.events (
    id uuid DEFAULT outbox.new_id() NOT NULL,
    seq bigint NOT NULL,
    type outbox.event_type,
    payload outbox.payload,
    key outbox.label,
    tenant outbox.tenant,
    idempotency_key outbox.label,
    deliver_at outbox.moment,
    traceparent text,
    tracestate text,
    created_at outbox.moment DEFAULT clock_timestamp() NOT NULL
);

CREATE VIEW outbox.attempts AS
 SELECT e.id AS event_id,
    s.id AS subscription_id,
    a.attempt,
    (a.finished_at - make_interval(secs => (a.seconds)::double precision)) AS started_at,
    make_interval(secs => (a.seconds)::double precision) AS duration,
    a.status,
    a.error_code,
    a.error,
    a.response,
    a.trace_id
   FROM ((outbox.attempt_log a
     JOIN outbox.events e ON ((e.seq = a.event_seq)))
     LEFT JOIN outbox.subscriptions s ON ((s.number = a.subscription)));

CREATE TABLE outbox.backfills (
    id bigint NOT NULL,
    subscription integer NOT NULL,
    next_seq bigint NOT NULL
);

ALTER TABLE outbox.backfills ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME outbox.backfills_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);

CREATE TABLE outbox.dead (
    id bigint NOT NULL,
    event_seq bigint NOT NULL,
    subscription integer NOT NULL,
    attempts integer NOT NULL,
    error_code text NOT NULL,
    error text,
    size_cap integer,
    message_id uuid,
    created_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL,
    replayed_at timestamp with time zone,
    discarded_at timestamp with time zone,
    open boolean GENERATED ALWAYS AS (((replayed_at IS NULL) AND (discarded_at IS NULL))) STORED NOT NULL
);

ALTER TABLE outbox.dead ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME outbox.dead_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);

CREATE VIEW outbox.dead_letters AS
 SELECT d.id,
    e.id AS event_id,
    s.id AS subscription_id,
    d.attempts,
    d.error_code,
    d.error,
    d.created_at,
    d.replayed_at
   FROM ((outbox.dead d
     JOIN outbox.events e ON ((e.seq = d.event_seq)))
     JOIN outbox.subscriptions s ON ((s.number = d.subscription)))
  WHERE (d.discarded_at IS NULL);

CREATE TABLE outbox.pending (
    event_seq bigint NOT NULL,
    due timestamp with time zone,
    "position" bigint,
    lease bigint,
    lease_until timestamp with time zone,
    subscription integer NOT NULL,
    size integer NOT NULL,
    attempts integer DEFAULT 0 NOT NULL,
    chunks_sent integer DEFAULT 0 NOT NULL,
    size_cap integer,
    alone boolean DEFAULT false NOT NULL,
    held boolean DEFAULT false NOT NULL,
    unreadable boolean DEFAULT false NOT NULL,
    message_id uuid,
    lane text COLLATE pg_catalog."C"
)
WITH (fillfactor='45', autovacuum_vacuum_scale_factor='0.02', autovacuum_vacuum_threshold='20000', vacuum_truncate=off);

CREATE VIEW outbox.deliveries AS
 SELECT e.id AS event_id,
    s.id AS subscription_id,
    state.status,
    state.attempts,
    COALESCE(state.error, ( SELECT a.error
           FROM outbox.attempt_log a
          WHERE ((a.event_seq = e.seq) AND (a.subscription = s.number) AND (state.status = 'pending'::text))
          ORDER BY a.finished_at DESC
         LIMIT 1)) AS last_error,
    state.due AS next_attempt_at,
        CASE
            WHEN (state.status = 'delivered'::text) THEN state.at
            ELSE NULL::timestamp with time zone
        END AS delivered_at
   FROM ((outbox.events e
     CROSS JOIN LATERAL ( SELECT DISTINCT ON (states.subscription) states.subscription,
            states.status,
            states.attempts,
            states.error,
            states.due,
            states.at
           FROM ( SELECT pending.subscription,
                    'pending'::text AS status,
                    pending.attempts,
                    NULL::text AS error,
                    pending.due,
                    'infinity'::timestamp with time zone AS at
                   FROM outbox.pending
                  WHERE ((pending.event_seq = e.seq) AND (NOT pending.held))
                UNION ALL
                 SELECT attempt_log.subscription,
                    'delivered'::text,
                    attempt_log.attempt,
                    NULL::text,
                    NULL::timestamp with time zone,
                    attempt_log.finished_at
                   FROM outbox.attempt_log
                  WHERE ((attempt_log.event_seq = e.seq) AND (attempt_log.error_code IS NULL))
                UNION ALL
                 SELECT dead.subscription,
                        CASE
                            WHEN dead.open THEN 'failed'::text
                            ELSE 'discarded'::text
                        END AS "case",
                    dead.attempts,
                    dead.error,
                    NULL::timestamp with time zone,
                    dead.created_at
                   FROM outbox.dead
                  WHERE ((dead.event_seq = e.seq) AND (dead.replayed_at IS NULL))) states
          ORDER BY states.subscription, states.at DESC) state)
     JOIN outbox.subscriptions s ON ((s.number = state.subscription)));

ALTER TABLE outbox.events ALTER COLUMN seq ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME outbox.events_seq_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);

CREATE TABLE outbox.inbox (
    consumer text NOT NULL,
    message_id text NOT NULL,
    received_at timestamp with time zone DEFAULT now() NOT NULL
);

CREATE TABLE outbox.known_keys (
    fingerprint text NOT NULL
);

CREATE TABLE outbox.relays (
    id uuid NOT NULL,
    host text NOT NULL,
    pid integer NOT NULL,
    version text NOT NULL,
    handlers text[] NOT NULL,
    listening boolean NOT NULL,
    started_at timestamp with time zone DEFAULT now() NOT NULL,
    seen_at timestamp with time zone DEFAULT now() NOT NULL
);

CREATE VIEW outbox.live_relays AS
 SELECT relays.id,
    relays.host,
    relays.pid,
    relays.version,
    relays.handlers,
    relays.listening,
    relays.started_at,
    relays.seen_at
   FROM outbox.relays
  WHERE (relays.seen_at > (now() - '00:00:10'::interval));

CREATE TABLE outbox.migrations (
    version integer NOT NULL,
    applied_at timestamp with time zone DEFAULT now() NOT NULL
);

CREATE SEQUENCE outbox.positions
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;

CREATE UNLOGGED TABLE outbox.recovery (
    one boolean DEFAULT true NOT NULL,
    noticed_at timestamp with time zone NOT NULL
);

CREATE TABLE outbox.removals (
    subscription integer NOT NULL
);

CREATE SEQUENCE outbox.routed_mark
    START WITH 0
    INCREMENT BY 1
    MINVALUE 0
    NO MAXVALUE
    CACHE 1;

CREATE TABLE outbox.routes (
    tenant text NOT NULL COLLATE pg_catalog."C",
    pattern text NOT NULL COLLATE pg_catalog."C",
    subscription integer NOT NULL
);

ALTER TABLE outbox.subscriptions ALTER COLUMN number ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME outbox.subscriptions_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);

CREATE TABLE outbox.tallies (
    at timestamp with time zone NOT NULL,
    delivered bigint NOT NULL,
    failed bigint NOT NULL,
    latency_sum double precision NOT NULL
);

CREATE TABLE outbox.throttles (
    subscription integer NOT NULL,
    relay uuid NOT NULL,
    until timestamp with time zone NOT NULL,
    gap interval NOT NULL
);

CREATE TABLE outbox.unrouted (
    event_seq bigint NOT NULL,
    size integer NOT NULL
)
WITH (autovacuum_vacuum_scale_factor='0', autovacuum_vacuum_threshold='20000', vacuum_truncate=off);

COPY outbox.attempt_log (event_seq, finished_at, subscription, attempt, seconds, status, error_code, error, response, trace_id) FROM stdin;
1	2027-01-03 03:20:50.98953+00	1	1	0.00516425	200	\N	\N	\N	\N
2	2027-01-03 03:20:50.999023+00	1	1	0.00107916	500	WEBHOOK_HTTP_ERROR	HTTP 500 Internal Server Error	\N	\N
\.

COPY outbox.backfills (id, subscription, next_seq) FROM stdin;
\.

COPY outbox.dead (id, event_seq, subscription, attempts, error_code, error, size_cap, message_id, created_at, replayed_at, discarded_at) FROM stdin;
1	2	1	1	WEBHOOK_HTTP_ERROR	HTTP 500 Internal Server Error	262144	\N	2027-01-03 03:20:51.000158+00	\N	\N
\.

COPY outbox.events (id, seq, type, payload, key, tenant, idempotency_key, deliver_at, traceparent, tracestate, created_at) FROM stdin;
01a2d990-6df3-7e0f-b12d-faa231b6cdbc	1	order.paid	"delivered"	k	t	\N	\N	\N	\N	2027-01-03 03:20:50.931749+00
01a2d990-6df4-77b9-87ac-e1c44edc9296	2	order.paid	"held"	k	t	\N	\N	\N	\N	2027-01-03 03:20:50.932319+00
01a2d990-6df4-71f2-919d-2f31dfca9cb1	3	order.paid	"behind it"	k	t	\N	\N	\N	\N	2027-01-03 03:20:50.932334+00
01a2d990-6e3a-7250-aef1-3906defab41e	4	outbox.delivery.dead	{"attempts": 1, "event_id": "01a2d990-6df4-77b9-87ac-e1c44edc9296", "error_code": "WEBHOOK_HTTP_ERROR", "event_type": "order.paid", "subscription_id": "da8c03cc-7998-44db-a67c-2424c754f058", "subscription_name": "shop"}	01a2d990-6df4-77b9-87ac-e1c44edc9296	t	\N	\N	\N	\N	2027-01-03 03:20:51.001665+00
01a2d990-6e61-7bce-bc77-5e026f05017e	5	order.paid	"unrouted"	k	t	once	\N	\N	\N	2027-01-03 03:20:51.040782+00
\.

COPY outbox.inbox (consumer, message_id, received_at) FROM stdin;
\.

COPY outbox.known_keys (fingerprint) FROM stdin;
fdadad15
\.

COPY outbox.migrations (version, applied_at) FROM stdin;
1	2027-01-03 03:20:50.822221+00
\.

COPY outbox.pending (event_seq, due, "position", lease, lease_until, subscription, size, attempts, chunks_sent, size_cap, alone, held, unreadable, message_id, lane) FROM stdin;
3	\N	65539	\N	\N	1	11	0	0	\N	f	f	f	\N	1 tk
2	\N	65538	\N	\N	1	6	0	0	262144	f	t	f	\N	1 tk
\.

COPY outbox.recovery (one, noticed_at) FROM stdin;
t	-infinity
\.

COPY outbox.relays (id, host, pid, version, handlers, listening, started_at, seen_at) FROM stdin;
\.

COPY outbox.removals (subscription) FROM stdin;
\.

COPY outbox.routes (tenant, pattern, subscription) FROM stdin;
t	order.*	1
\.

COPY outbox.subscriptions (id, name, url, event_types, filter, tenant, starting_seq, active, secret, envelope, body_signature, header_prefix, headers, ordered, hold_on_dead_letter, batch_size, timeout, max_attempts, retry_schedule, retry_client_errors, rate_limit, max_in_flight, client_cert_pem, client_key_ref, client_key_ciphertext, ca_pem, pinned_cert_sha256, created_at, consecutive_failures, auto_disabled_at, auto_disabled_reason, failing_since, probe_at, probes, fault, number, version, needs_sealing, secret_is_text, old_secrets, old_client) FROM stdin;
da8c03cc-7998-44db-a67c-2424c754f058	shop	https://shop.test/webhooks	{order.*}	\N	t	1	f	sealed.v1.fdadad15.PDc-ZqOcRwT3x_BIHDKFtZ9q07rpda5Ok8j4hVpMPADEmAux3D3Vmtk	standard	\N	\N	{"X-Token": "sealed.v1.fdadad15.BhZUuschoH6N7kk6WvQHOL6NeU1NO1rU0ABH5yyVJJp4PcyfHeHHp2c"}	t	t	1	\N	1	\N	t	\N	\N	\N	\N	\N	\N	\N	2027-01-03 03:20:50.903842+00	1	\N	\N	2027-01-03 03:20:50.997844+00	\N	0	\N	1	4	f	f	[{"until": "2027-01-04T03:20:50.920333+00:00", "secret": "sealed.v1.fdadad15.CkkTdI1E0m_XnHb4Zaz4s8CISpzkFdCC34WSHl6ST1UmGmCLQ1nQWw"}]	\N
\.

COPY outbox.tallies (at, delivered, failed, latency_sum) FROM stdin;
2027-01-03 03:20:50+00	1	1	0.08652340000026015
\.

COPY outbox.throttles (subscription, relay, until, gap) FROM stdin;
\.

COPY outbox.unrouted (event_seq, size) FROM stdin;
5	10
\.

SELECT pg_catalog.setval('outbox.backfills_id_seq', 1, true);

SELECT pg_catalog.setval('outbox.dead_id_seq', 1, true);

SELECT pg_catalog.setval('outbox.events_seq_seq', 5, true);

SELECT pg_catalog.setval('outbox.positions', 2, true);

SELECT pg_catalog.setval('outbox.routed_mark', 4, true);

SELECT pg_catalog.setval('outbox.subscriptions_number_seq', 1, true);

ALTER TABLE ONLY outbox.backfills
    ADD CONSTRAINT backfills_pkey PRIMARY KEY (id);

ALTER TABLE ONLY outbox.dead
    ADD CONSTRAINT dead_pkey PRIMARY KEY (id);

ALTER TABLE ONLY outbox.events
    ADD CONSTRAINT events_id_key UNIQUE (id);

ALTER TABLE ONLY outbox.events
    ADD CONSTRAINT events_pkey PRIMARY KEY (seq);

ALTER TABLE ONLY outbox.inbox
    ADD CONSTRAINT inbox_pkey PRIMARY KEY (consumer, message_id);

ALTER TABLE ONLY outbox.known_keys
    ADD CONSTRAINT known_keys_pkey PRIMARY KEY (fingerprint);

ALTER TABLE ONLY outbox.migrations
    ADD CONSTRAINT migrations_pkey PRIMARY KEY (version);

ALTER TABLE ONLY outbox.pending
    ADD CONSTRAINT pending_pkey PRIMARY KEY (event_seq, subscription);

ALTER TABLE ONLY outbox.recovery
    ADD CONSTRAINT recovery_pkey PRIMARY KEY (one);

ALTER TABLE ONLY outbox.relays
    ADD CONSTRAINT relays_pkey PRIMARY KEY (id);

ALTER TABLE ONLY outbox.removals
    ADD CONSTRAINT removals_pkey PRIMARY KEY (subscription);

ALTER TABLE ONLY outbox.routes
    ADD CONSTRAINT routes_pkey PRIMARY KEY (tenant, pattern, subscription);

ALTER TABLE ONLY outbox.subscriptions
    ADD CONSTRAINT subscriptions_number_key UNIQUE (number);

ALTER TABLE ONLY outbox.subscriptions
    ADD CONSTRAINT subscriptions_pkey PRIMARY KEY (id);

ALTER TABLE ONLY outbox.tallies
    ADD CONSTRAINT tallies_pkey PRIMARY KEY (at);

ALTER TABLE ONLY outbox.throttles
    ADD CONSTRAINT throttles_pkey PRIMARY KEY (subscription);

ALTER TABLE ONLY outbox.unrouted
    ADD CONSTRAINT unrouted_pkey PRIMARY KEY (event_seq);

CREATE INDEX attempt_log_by_event ON outbox.attempt_log USING btree (event_seq, subscription);

CREATE INDEX backfills_by_subscription ON outbox.backfills USING btree (subscription, next_seq);

CREATE INDEX dead_by_event ON outbox.dead USING btree (event_seq, subscription);

CREATE INDEX dead_open ON outbox.dead USING btree (subscription, id) WHERE open;

CREATE INDEX events_by_key ON outbox.events USING btree (key, seq) WHERE (key IS NOT NULL);

CREATE INDEX events_by_tenant ON outbox.events USING btree (tenant, seq) WHERE (tenant IS NOT NULL);

CREATE INDEX events_by_type ON outbox.events USING btree (type, seq);

CREATE UNIQUE INDEX events_idempotency ON outbox.events USING btree (idempotency_key, type, COALESCE((tenant)::text, ''::text)) WHERE (idempotency_key IS NOT NULL);

CREATE INDEX inbox_by_age ON outbox.inbox USING btree (received_at);

CREATE INDEX pending_due ON outbox.pending USING btree (subscription, due) WHERE (due IS NOT NULL);

CREATE INDEX pending_lanes ON outbox.pending USING btree (subscription, lane, "position") WHERE (lane IS NOT NULL);

CREATE INDEX routes_by_subscription ON outbox.routes USING btree (subscription);

CREATE INDEX subscriptions_by_tenant ON outbox.subscriptions USING btree (tenant, number);

CREATE UNIQUE INDEX subscriptions_name ON outbox.subscriptions USING btree (name, COALESCE(tenant, ''::text));

CREATE INDEX subscriptions_to_seal ON outbox.subscriptions USING btree (number) WHERE needs_sealing;

CREATE TRIGGER check_subscription BEFORE INSERT OR UPDATE OF id, name, url, event_types, filter, tenant, starting_seq, active, secret, envelope, body_signature, header_prefix, headers, ordered, hold_on_dead_letter, batch_size, timeout, max_attempts, retry_schedule, retry_client_errors, rate_limit, max_in_flight, client_cert_pem, client_key_ref, client_key_ciphertext, ca_pem, pinned_cert_sha256, created_at, old_secrets ON outbox.subscriptions FOR EACH ROW EXECUTE FUNCTION outbox.check_subscription();

CREATE TRIGGER note_new_events AFTER INSERT ON outbox.events REFERENCING NEW TABLE AS added FOR EACH STATEMENT EXECUTE FUNCTION outbox.note_new_events();

CREATE TRIGGER publish_subscription AFTER INSERT OR DELETE OR UPDATE ON outbox.subscriptions FOR EACH ROW EXECUTE FUNCTION outbox.publish_subscription();

CREATE TRIGGER resume_subscription BEFORE UPDATE OF active ON outbox.subscriptions FOR EACH ROW WHEN (new.active) EXECUTE FUNCTION outbox.resume_subscription();

CREATE CONSTRAINT TRIGGER wake_relay AFTER INSERT ON outbox.unrouted DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION outbox.wake_relay();

ALTER TABLE ONLY outbox.routes
    ADD CONSTRAINT routes_subscription_fkey FOREIGN KEY (subscription) REFERENCES outbox.subscriptions(number) ON DELETE CASCADE;

REVOKE ALL ON FUNCTION outbox.check_subscription() FROM PUBLIC;

REVOKE ALL ON FUNCTION outbox.note_new_events() FROM PUBLIC;

REVOKE ALL ON FUNCTION outbox.publish_subscription() FROM PUBLIC;

REVOKE ALL ON FUNCTION outbox.resume_subscription() FROM PUBLIC;

