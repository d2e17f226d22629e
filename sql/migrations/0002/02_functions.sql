-- Generated from sql/functions/ by `python -m sql.freeze`. Do not edit.

select set_config('outbox.privileges', jsonb_agg(jsonb_build_object(
    'id', oid::bigint, 'name', proname, 'owner', proowner::bigint, 'acl', coalesce(proacl, acldefault('f', proowner))
))::text, false) is null
from pg_proc where pronamespace = 'outbox'::regnamespace;

do $$
begin
    execute coalesce('drop routine ' || (
        select string_agg(oid::regprocedure::text, ', ') from pg_proc
        where pronamespace = 'outbox'::regnamespace and proname = any('{emit, is_visible, retire_client, can_serve, acknowledge, replay_events, match_events, enqueue, backfill, requeue, dead_matches, as_replays, prospects, survey, bury, apply_outcomes, record_health, take_throttle, pick_probe, with_followers, pick, lease, widen_wants}')
    ), '');
end $$;

drop type if exists outbox.match, outbox.prospect, outbox.outcome, outbox.health, outbox.poll_request;

create or replace function outbox.events_to_backfill(job outbox.backfills, most integer) returns bigint[]
language plpgsql stable set enable_sort = off as $$
declare
    own constant text := (select coalesce(tenant, '') from outbox.subscriptions where number = job.subscription);
begin
    if own in ('', '*') then
        return array(select seq from outbox.events where seq >= job.next_seq order by seq limit most);
    end if;
    return array(
        select seq from outbox.events
        where (tenant, seq) >= (own collate "C", job.next_seq) and tenant <= own collate "C"
        order by tenant, seq limit most
    );
end $$;

create or replace function outbox.merge_backfills(target integer, out job outbox.backfills) language plpgsql as $$
declare
    jobs constant outbox.backfills[] := array(
        select b from (select b from outbox.backfills b where subscription = target offset 0) own
        order by (b).next_seq
    );
begin
    job := jobs[1];
    delete from outbox.backfills where id = any(array(select id from unnest(jobs[2 :])));
end $$;

create type outbox.match as (
    event_seq bigint, event_id uuid, subscription integer, size integer, lane text collate "C",
    deliver_at timestamptz, unreadable boolean, message_id uuid, size_cap integer
);

create type outbox.health as (
    subscription integer,
    version integer,
    succeeded boolean,
    failures integer, -- since the last success
    several_failed boolean, -- those were of more than one event
    gone text, -- why the destination wants no more
    hold double precision, -- seconds for which it wants nothing
    event_seq bigint,
    lease bigint,
    seconds real,
    url text, -- that asked for the hold, which counts for any version with that URL
    error text -- of the last failure
);

create or replace function outbox.without_failures(s outbox.subscriptions) returns outbox.subscriptions
language plpgsql as $$
begin
    s.consecutive_failures := 0;
    s.probes := 0;
    s.probe_at := null;
    s.last_error := null;
    s.failing_since := null;
    s.failing_event := null;
    s.outage_since := null;
    s.outage_until := null;
    return s;
end $$;

create or replace function outbox.hold_of(target integer) returns table (held_until timestamptz) language sql stable as $$
    select (select until from outbox.holds where subscription = target order by until desc limit 1)
$$;

create or replace function outbox.record_hold(target integer, wait interval) returns void language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    superseded constant tid[] := array(
        select ctid from outbox.holds where subscription = target and until < now() + wait for update skip locked
    );
begin
    perform outbox.ask_for_sweep() from outbox.hold_of(target) where (held_until > now()) is not true;
    delete from outbox.holds where ctid = any(superseded);
    insert into outbox.holds values (target, now() + wait);
end $$;

create or replace function outbox.end_hold() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    delete from outbox.holds where subscription = new.number and not outbox.is_tenants_change();
    return null;
end $$;

create or replace function outbox.is_free(lease_until timestamptz) returns boolean language sql stable
return lease_until is null or lease_until < now();

create or replace function outbox.is_throttled(rate_limit double precision, max_in_flight integer, held_until timestamptz)
returns boolean language sql stable
return rate_limit is not null or max_in_flight is not null or (held_until > now() - interval '5 minutes') is true;

create or replace function outbox.read_trace(traceparent text, tracestate text) returns json language sql stable
return case when octet_length(traceparent) = 55 and translate(traceparent, '123456789abcdef', repeat('0', 15))
                     = '00-00000000000000000000000000000000-0000000000000000-00'
                 and starts_with(traceparent, '00') and substr(traceparent, 4, 32) <> repeat('0', 32)
                 and substr(traceparent, 37, 16) <> repeat('0', 16)
    then json_build_array(
        traceparent, case when length(tracestate) between 1 and 512 and tracestate !~ '[^ -~]' then tracestate end,
        substr(traceparent, 4, 32), strpos('13579bdf', right(traceparent, 1)) > 0
    ) end;

create type outbox.delivery_key as (event_seq bigint, subscription integer);

create type outbox.violation as (rule text, event_seq bigint, subscription integer);

create or replace procedure outbox.renew(relay_id uuid, duration interval, leases json, inout renewed integer[] = null)
language plpgsql as $$
begin
    call outbox.begin_read_committed();
    renewed := outbox.extend_leases(relay_id, duration, leases);
    commit;
end $$;

create or replace function outbox.extend_leases(relay_id uuid, duration interval, leases json) returns integer[]
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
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

create or replace function outbox.kind(url text) returns text language sql immutable
return case split_part(url, ':', 1)
    when 'http' then 'webhook' when 'https' then 'webhook' when 'amqp' then 'rabbitmq' when 'amqps' then 'rabbitmq'
    when 'rediss' then 'redis' else split_part(url, ':', 1)
end;

create or replace function outbox.is_broker(kind text) returns boolean language sql immutable
return kind in ('kafka', 'rabbitmq', 'nats', 'redis', 'sqs');

create or replace function outbox.broker_problem(s outbox.subscriptions) returns text language plpgsql as $$
declare
    kind constant text := outbox.kind(s.url);
    host constant text := E'([^][/?#@:,\\s]+|\\[[0-9A-Fa-f:.]+\\])([:]\\d{1,5})?';
    login constant text := E'([^/?#@\\s]*@)?';
    form record;
begin
    select * into form from (values
        ('kafka', 'kafka://HOST:9092[,HOST:9092…]', login || host || '(,' || host || ')*/?', '[A-Za-z0-9._-]{1,249}'),
        ('rabbitmq', 'amqp://HOST/VHOST', login || host || E'(/[^/?#\\s]*)?', E'[^*#\\s]{1,255}'),
        ('nats', 'nats://HOST:4222[,HOST:4222…]', login || host || '(,' || host || ')*/?', E'[^*>.\\s]+([.][^*>.\\s]+)*'),
        ('redis', 'redis://HOST:6379/DATABASE', login || host || E'(/\\d*)?', E'\\S+'),
        ('sqs', 'sqs://REGION', '[a-z0-9-]+/?', '[A-Za-z0-9_-]{1,80}([.]fifo)?')
    ) forms (name, example, address, topic) where name = kind;
    return case
    when s.url !~ ('^[a-z]+://' || form.address || '$') or length(outbox.without_credentials(s.url)) > 4096
        then 'url must be like ' || form.example || '; other settings go in options'
    when exists (select from regexp_matches(outbox.without_credentials(s.url), '[:]([0-9]+)(,|/|$)', 'g') port
                 where port[1]::integer not between 1 and 65535)
        then 'the port of url must be 1 to 65535'
    when s.topic is null and kind = 'sqs' then 'SQS needs a topic, which is the name of the queue'
    when regexp_replace(s.topic, '[{](type|tenant)[}]', 'x', 'g') !~ ('^' || form.topic || '$') or length(s.topic) > 255
        or regexp_replace(s.topic, '[{](type|tenant)[}]', '', 'g') ~ '[{}]'
        then 'topic is not a name that ' || kind || ' can publish to; it may hold {type} and {tenant}'
    when jsonb_typeof(s.options) <> 'object' then 'options must be a JSON object'
    when num_nonnulls(s.headers, s.body_signature, s.header_prefix) > 0
        then 'headers, body_signature and header_prefix need an HTTP url'
    end;
end $$;

create or replace function outbox.is_http_url(url text) returns boolean language sql immutable
return url ~ E'^https?://([^/?#@\\s]*@)?([^][/?#@:\\s]+|\\[[0-9A-Fa-f:.]+\\])([:]\\d{1,5})?([/?#]\\S*)?$';

create or replace function outbox.has_bad_port(http_url text) returns boolean language sql immutable
return substring(http_url from '^https?://[^/?#]*[:]([0-9]{1,5})($|[/?#])')::integer not between 1 and 65535;

create or replace function outbox.oauth2_problem(s outbox.subscriptions) returns text language plpgsql as $$
declare
    token_url constant text := lower(s.oauth2 ->> 'token_url');
begin
    return case
    when jsonb_typeof(s.oauth2) <> 'object' then 'oauth2 must be a JSON object'
    when not s.oauth2 ?& '{token_url, client_id, client_secret}' then 'oauth2 needs token_url, client_id and client_secret'
    when s.oauth2 - '{token_url, client_id, client_secret, scope, audience}'::text[] <> '{}'
        then 'oauth2 takes only token_url, client_id, client_secret, scope and audience'
    when exists (select from jsonb_each(s.oauth2) where jsonb_typeof(value) <> 'string' or length(value #>> '{}') not between 1 and 8192)
        then 'the values of oauth2 must be text of 1 to 8192 characters'
    when not outbox.is_http_url(token_url) or outbox.has_bad_port(token_url) or token_url <> outbox.without_credentials(token_url)
        then 'oauth2: token_url must be https://HOST/… or http://HOST/…, with a valid port, and no credentials or spaces'
    when s.url <> outbox.without_credentials(s.url) or exists (select from jsonb_object_keys(s.headers) h where lower(h) = 'authorization')
        then 'oauth2 sets the Authorization header, so url and headers cannot also give credentials'
    end;
end $$;

create or replace function outbox.destination_problem(s outbox.subscriptions) returns text language plpgsql as $$
declare
    header_name constant text := '^[A-Za-z0-9!#$&''*+.^_`|~-]+$';
    prefix constant text := lower(coalesce(s.header_prefix, case when s.body_signature is not null then 'X-Webhook' end));
    is_webhook constant boolean := outbox.kind(s.url) = 'webhook';
    is_broker constant boolean := outbox.is_broker(outbox.kind(s.url));
begin
    return case
    when s.self_service and not is_webhook then 'url must be HTTP for self_service: a tenant cannot have a handler or a broker'
    when is_broker and outbox.broker_problem(s) is not null then outbox.broker_problem(s)
    when not (is_broker or outbox.is_http_url(s.url) or s.url ~ '^handler[:][A-Za-z0-9_.-]+$')
        or s.url ~ E'[\\x01-\\x1f\\x7f]' or length(outbox.without_credentials(s.url)) > 4096
        then 'url must be https://HOST/…, http://HOST/…, handler:NAME, or begin with kafka://, amqp://, nats://, '
             || 'redis:// or sqs://, with no spaces'
    when outbox.has_bad_port(s.url) then 'the port of url must be 1 to 65535'
    when not is_broker and num_nonnulls(s.topic, s.options) > 0 then 'topic and options need a broker''s url'
    when s.batch_size > 1 and is_webhook and s.envelope in ('event', 'raw')
        then 'batch_size over 1 needs the standard or the cloudevents envelope'
    when not is_webhook and (s.oauth2 is not null or s.signing <> 'hmac') then 'oauth2 and signing need an HTTP url'
    when not (is_webhook or is_broker) and s.transform is not null then 'transform does not apply to a handler'
    when s.header_prefix !~ header_name or prefix = 'webhook'
        then 'header_prefix must be a header name such as X-Webhook, other than webhook'
    when jsonb_typeof(s.headers) <> 'object' then 'headers must be a JSON object'
    when exists (select from jsonb_each(s.headers) h where h.key !~ header_name)
        then 'headers has a name that HTTP does not allow'
    when exists (select from jsonb_each(s.headers) h
                 where jsonb_typeof(h.value) <> 'string' or h.value #>> '{}' ~ E'[\\x01-\\x08\\x0a-\\x1f\\x7f]')
        then 'the values of headers must be strings with no line breaks or control characters'
    when exists (select from jsonb_object_keys(s.headers) h where lower(h) in (
            'webhook-id', 'webhook-timestamp', 'webhook-signature', 'webhook-attempt',
            prefix || '-signature', prefix || '-delivery-id', prefix || '-timestamp',
            prefix || '-attempt', prefix || '-event', 'traceparent', 'tracestate',
            'content-type', 'content-length', 'content-encoding', 'transfer-encoding', 'connection', 'host'))
        then 'headers must not replace a signature or another header that the relay sets, except User-Agent'
    when num_nonnulls(s.client_cert_pem, s.ca_pem, s.pinned_cert_sha256) > 0 and not starts_with(s.url, 'https')
        then 'client_cert_pem, ca_pem and pinned_cert_sha256 need an https:// url; a broker''s TLS goes in options'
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
    when s.oauth2 is not null then outbox.oauth2_problem(s)
    end;
end $$;

create or replace function outbox.new_id() returns uuid language sql volatile
return encode(set_bit(set_bit(overlay(
    uuid_send(gen_random_uuid())
    placing substring(int8send((date_part('epoch', clock_timestamp()) * 1000)::bigint) from 3)
    from 1 for 6
), 52, 1), 53, 1), 'hex')::uuid;

create or replace function outbox.refuse_reserved_type() returns trigger language plpgsql as $$
begin
    if current_setting('outbox.announcing', true) is distinct from 'on' then
        raise check_violation using message = 'event types under "outbox." are reserved';
    end if;
    return null;
end $$;

create or replace function outbox.note_new_event() returns trigger language plpgsql security definer as $$
declare
    tenant_hash constant bigint := pg_catalog.int4and(pg_catalog.hashtext(coalesce(new.tenant, '')), 2147483647);
begin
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

create or replace function outbox.try_to_sleep() returns boolean language sql
return pg_try_advisory_lock(1869968482, 1) or not pg_try_advisory_xact_lock_shared(1869968482, 1);

create or replace function outbox.emit(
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

create or replace function outbox.emit(
    type text, payload anycompatible, key anyelement, tenant text = null,
    idempotency_key text = null, deliver_at timestamptz = null,
    traceparent text = null, tracestate text = null, metadata jsonb = null
) returns uuid language plpgsql as $$
begin
    return outbox.emit(type, payload, key::text, tenant, idempotency_key, deliver_at, traceparent, tracestate, metadata);
end $$;

create or replace function outbox.emit_of_version_1(
    type text, payload anycompatible, key text = null, tenant text = null,
    idempotency_key text = null, deliver_at timestamptz = null,
    traceparent text = null, tracestate text = null
) returns uuid language plpgsql as $$
begin
    return outbox.emit(type, payload, key, tenant, idempotency_key, deliver_at, traceparent, tracestate);
end $$;

create or replace function outbox.refuse_changed_event() returns trigger language plpgsql as $$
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

create or replace function outbox.forget_all_events() returns trigger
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

create or replace function outbox.notices_about(seqs bigint[]) returns bigint[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    return array(
        select notice.seq from outbox.events e,
        lateral (select seq, type from outbox.events where key = e.id::text offset 0) notice
        where e.seq = any(seqs) and notice.type = 'outbox.delivery.dead' and notice.seq <> all(seqs)
    );
end $$;

create or replace procedure outbox.erase(seqs bigint[], inout done integer = null) language plpgsql as $$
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

create or replace function outbox.mark_erased(seqs bigint[]) returns integer language plpgsql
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

create or replace function outbox.key_digest(type text, tenant text, idempotency_key text) returns bytea language sql stable
return sha256(convert_to(json_build_array(type, tenant, idempotency_key)::text, 'UTF8'));

create or replace function outbox.drop_erased_repeat() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off as $$
begin
    if exists (select from outbox.erased_keys where digest = outbox.key_digest(new.type, new.tenant, new.idempotency_key)) then
        delete from outbox.events where seq = new.seq;
    end if;
    return null;
end $$;

create or replace function outbox.delete_erased(seqs bigint[]) returns integer language plpgsql as $$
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

create or replace procedure outbox.erase_for_tenant(seqs bigint[], inout done integer = null) language plpgsql as $$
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

create or replace procedure outbox.prune_erased(inout after_seq bigint, inout pruned integer = null) language plpgsql as $$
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

create or replace function outbox.being_recovered() returns table (subscription integer) language sql stable as $$
    select subscription from outbox.errands where operation = 'recover'
$$;

create or replace procedure outbox.run_errand(target integer = null, inout more boolean = null) language plpgsql as $$
declare
    errand outbox.errands;
    seqs bigint[];
    done integer;
begin
    call outbox.begin_read_committed();
    update outbox.errands set tried_at = clock_timestamp()
    where id = (select id from outbox.errands where target is null or subscription = target
                order by tried_at nulls first, operation <> 'recover', id limit 1 for update skip locked)
    returning * into errand;
    more := found;
    commit;
    set transaction isolation level read committed;
    perform outbox.borrow_lanes();
    delete from outbox.errands where id = errand.id returning * into errand;
    seqs := array(select seq from outbox.events where seq = any(errand.slice) and created_at <= errand.made_at);
    case errand.operation
        when 'replay_dead' then call outbox.replay_dead(errand.slice, done);
        when 'discard_dead' then call outbox.discard_dead(errand.slice, done);
        when 'resend' then perform outbox.resend_some(seqs, errand.subscription, errand.new_ids);
        when 'recover' then perform outbox.recover_some(seqs, errand.subscription);
        when 'erase' then call outbox.erase(seqs, done);
        when 'erase_for_tenant' then call outbox.erase_for_tenant(seqs, done);
        when 'replay_events' then
            errand.slice := (outbox.replay_some(seqs, errand.subscription, errand.new_ids)).rest;
            errand.tried_at := null;
            insert into outbox.errands overriding system value select errand.* where cardinality(errand.slice) > 0;
        else null;
    end case;
    commit;
end $$;

create or replace procedure outbox.skip_backlog(target integer, through bigint, inout done integer = null, inout more boolean = null)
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

create or replace function outbox.expiry_cutoff(target integer, for_customers interval) returns timestamptz language sql stable
return (select now() - coalesce(expire_after, case when self_service then for_customers end)
        from outbox.subscriptions where number = target);

create or replace procedure outbox.expire(for_customers interval, inout after_seq bigint) language plpgsql as $$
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

create or replace function outbox.abandoned(retention interval)
returns table (id uuid, name text, tenant text, is_disabled boolean, seconds double precision) language sql stable as $$
    select id, name, tenant, auto_disabled_at is not null, date_part('epoch', now() - oldest)
    from outbox.subscriptions,
    lateral (select least(
        (select min(due) from outbox.pending where subscription = number and due is not null),
        (select created_at from outbox.dead where subscription = number and open order by id limit 1)
    )) q (oldest)
    where not active and oldest < now() - retention order by oldest
$$;

create or replace function outbox.as_jsonb(payload json) returns jsonb language plpgsql immutable as $$
begin
    return payload::jsonb;
exception when data_exception or program_limit_exceeded or statement_too_complex or feature_not_supported then
    return null;
end $$;

create or replace function outbox.filter_leaves(filter jsonb)
returns table (path text, value_hash integer, commonness integer) language sql immutable as $$
    with recursive node (path, value) as (
        select '$', filter
        union all
        select node.path || child.step, child.value from node, lateral (
            select '.' || to_json(key), value from jsonb_each(node.value) where jsonb_typeof(node.value) = 'object'
            union all
            select '[*]', value from jsonb_array_elements(node.value) where jsonb_typeof(node.value) = 'array'
        ) child (step, value)
        where octet_length(node.path || child.step) <= 500 -- it must fit in an index
    ), leaf as (
        select case path when '$' then '$[*]' else path end as path, value -- an array contains a bare scalar
        from node where jsonb_typeof(value) not in ('object', 'array') limit 32
    )
    select path, jsonb_hash(value), (jsonb_typeof(value) in ('boolean', 'null'))::integer from leaf
    union all
    select '$.type()', jsonb_hash(to_jsonb(jsonb_typeof(filter))), 2 where not exists (select from leaf)
$$;

create or replace function outbox.rarest_leaf(
    filter jsonb, route_tenant text, route_pattern text, out path text, out value_hash integer
) language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    select leaf.path, leaf.value_hash into path, value_hash from outbox.filter_leaves(filter) leaf
    order by (select count(*) from (
        select from outbox.routes r
        where r.tenant = route_tenant collate "C" and r.pattern = route_pattern collate "C"
          and r.path = leaf.path collate "C" and r.value_hash = leaf.value_hash limit 100
    ) sharers), leaf.commonness limit 1;
end $$;

create type outbox.filter_path as (tenant text collate "C", pattern text collate "C", path text collate "C");

create type outbox.filter_pass as (place bigint, subscription integer, unreadable boolean);

create or replace function outbox.refuse_commit() returns void language plpgsql as $$
begin
    raise invalid_transaction_termination
    using message = 'a handler cannot commit: its changes commit with the acknowledgement';
end $$;

create or replace function outbox.begin_handler(milliseconds integer) returns text language plpgsql as $$
begin
    execute 'declare outbox_guard cursor with hold for select outbox.refuse_commit()';
    return set_config('idle_in_transaction_session_timeout', milliseconds::text, true)
        || set_config('statement_timeout', milliseconds::text, true);
end $$;

create or replace function outbox.finish_handler(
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

create or replace function outbox.receipt_id(message_id uuid, event_id uuid) returns uuid language sql immutable
return coalesce(message_id, event_id, '00000000-0000-0000-0000-000000000000');

create or replace function outbox.add_receipts(target integer, seqs bigint[], leases bigint[], seconds real) returns void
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

create or replace function outbox.seconds_on_receipt(seq bigint, target integer, message uuid, event uuid) returns real
language plpgsql stable as $$
begin
    return (select seconds from outbox.receipts
            where event_seq = seq and subscription = target and message_id = outbox.receipt_id(message, event));
end $$;

create type outbox.outcome as (
    event_seq bigint,
    subscription integer,
    lease bigint,
    verdict text, -- delivered, retry, split or regrouped (out of a failed batch), later, dead or released
    attempt integer,
    seconds real, -- null if no request was made
    status smallint,
    error_code text,
    error text,
    response text,
    trace_id text,
    delay double precision,
    chunks_sent integer,
    version integer -- of the subscription, for a dead letter
);

create or replace function outbox.hasten_retries(target integer, asked boolean = true) returns void language plpgsql as $$
begin
    insert into outbox.hastenings (subscription, asked) values (target, asked);
end $$;

create or replace function outbox.hasten_some(request outbox.hastenings, most integer, out done integer, out reached timestamptz)
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    rows tid[];
begin
    select array_agg(ctid), count(*), max(due) into rows, done, reached from (
        select ctid, due from outbox.pending p
        where subscription = request.subscription and due >= greatest(now(), request.reached)
          and (attempts > 0 or alone or put_off) and lease is null and (request.asked or not (hastened or put_off))
          and (select true from outbox.attempt_log a
               where a.event_seq = p.event_seq and a.subscription = p.subscription
                 and a.finished_at > request.made_at limit 1) is null
        order by due limit most for update skip locked
    ) waiting;
    update outbox.pending set due = clock_timestamp(), hastened = not request.asked where ctid = any(rows);
end $$;

create or replace procedure outbox.hasten(inout more boolean = null) language plpgsql as $$
declare
    most constant integer := 2000;
    budget integer := most;
    request tid;
    slice record;
begin
    call outbox.begin_read_committed();
    more := false;
    foreach request in array array(select ctid from outbox.hastenings limit 500 for update skip locked) loop
        more := true;
        slice := outbox.hasten_some((select h from outbox.hastenings h where ctid = request), budget);
        budget := budget - slice.done;
        if budget = 0 then
            update outbox.hastenings set reached = slice.reached where ctid = request;
            exit;
        end if;
        delete from outbox.hastenings where ctid = request;
    end loop;
    perform outbox.ask_for_sweep() where budget < most;
    commit;
end $$;

create or replace function outbox.fits_tenant(subscription_tenant text, event_tenant text) returns boolean
language sql immutable
return coalesce(subscription_tenant, '') collate "C" in ('*', coalesce(event_tenant, '') collate "C");

create or replace function outbox.follow_clock(first_seq bigint, last_seq bigint) returns integer language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    horizon constant timestamptz := clock_timestamp() + (select max(lease) from outbox.relays) + '1 second';
    rows tid[];
begin
    update outbox.recovery set noticed_at = now() where noticed_at > horizon;
    update outbox.relays set seen_at = now() where seen_at > horizon;
    update outbox.throttles set until = horizon where until > horizon + '1 second';
    update outbox.subscriptions set probe_at = now() where number = any(array(
        select number from outbox.subscriptions
        where probe_at > horizon + greatest('1 minute', timeout, (select max(timeout) from outbox.relays))
        for no key update skip locked
    ));
    rows := array(
        select ctid from outbox.pending p
        where event_seq between first_seq and last_seq and (lease_until > horizon + '1 second' or (due > horizon and case
            when put_off then false
            when attempts = 0 and not alone then (select deliver_at > now() from outbox.events where seq = p.event_seq) is not true
            else (select min(finished_at) > horizon from outbox.attempt_log a
                  where a.event_seq = p.event_seq and a.subscription = p.subscription and a.attempt = greatest(p.attempts, 1))
        end))
        for update skip locked
    );
    update outbox.pending
    set due = case when due > now() then clock_timestamp() else due end,
        lease_until = case when lease_until > horizon then horizon else lease_until end
    where ctid = any(rows);
    return cardinality(rows);
end $$;

create or replace procedure outbox.repair(inout from_seq bigint, inout repairs json = null) language plpgsql as $$
begin
    call outbox.begin_read_committed();
    select * into from_seq, repairs from outbox.repair_slice(from_seq);
    commit;
end $$;

create or replace function outbox.lock_routing() returns void language sql
return pg_advisory_xact_lock(1869968482, 3);

create or replace function outbox.lock_lanes(exclusive boolean) returns void language plpgsql as $$
begin
    if exclusive then
        perform outbox.lock_routing(), pg_advisory_xact_lock(1869968482, 2);
    else
        perform pg_advisory_xact_lock_shared(1869968482, 2);
    end if;
end $$;

create or replace function outbox.try_lock_lanes() returns boolean language sql
return pg_try_advisory_xact_lock_shared(1869968482, 2);

create or replace function outbox.borrow_routing() returns void language plpgsql as $$
begin
    perform outbox.lock_routing();
    set local lock_timeout = '250ms';
end $$;

create or replace function outbox.borrow_lanes() returns void language plpgsql as $$
begin
    perform outbox.borrow_routing(), outbox.lock_lanes(exclusive => true);
end $$;

create or replace procedure outbox.begin_read_committed() language plpgsql as $$
begin
    if current_setting('transaction_isolation') <> 'read committed' then
        commit;
        set transaction isolation level read committed;
    end if;
end $$;

create or replace function outbox.ask_for_sweep() returns void language sql
return pg_notify('outbox', 'sweep');

create or replace function outbox.patterns(event_type text) returns text[] language plpgsql immutable strict as $$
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
    return patterns;
end $$;

create or replace function outbox.is_of_type(event_type text, wanted text) returns boolean language sql immutable
return wanted is null or wanted = '*' or event_type = wanted collate "C"
    or (right(wanted, 2) = '.*' and starts_with(event_type, left(wanted, -1) collate "C"));

create or replace function outbox.step_deadline() returns timestamptz language sql volatile
return clock_timestamp() + least('100 ms', nullif(current_setting('statement_timeout'), '0')::interval / 10);

create or replace function outbox.lane(tenant text, key text, deliver_at timestamptz) returns text
language sql immutable
return case when deliver_at is null then coalesce(length(tenant) || ' ' || tenant, ' ') || key end;

create or replace function outbox.sample_flows(low bigint, high bigint, ignored_bits bigint, from_seq bigint, most integer)
returns bigint[] language plpgsql stable as $$
declare
    start constant bigint := (low + floor(random() * (high - low))::bigint) & ~ignored_bits;
    flows bigint[] := '{}';
    bottom bigint := low;
    top bigint := start - 1;
    next bigint;
begin
    for half in 1 .. 2 loop
        while cardinality(flows) < most loop
            select flow & ~ignored_bits into next from outbox.unrouted
            where flow between bottom and top and event_seq >= from_seq order by flow desc, event_seq desc limit 1;
            exit when not found;
            flows := flows || next;
            top := next - 1;
        end loop;
        bottom := start;
        top := high;
    end loop;
    return flows;
end $$;

create or replace function outbox.overtakers(floor_seq bigint, out seqs bigint[], out sizes integer[])
language plpgsql stable set enable_sort = off as $$
declare
    budget constant integer := 250;
    tenant_bits constant bigint := (1::bigint << 31) - 1;
    extent constant bigint := (1::bigint << 62) - 1;
    oldest outbox.unrouted;
    types bigint[];
    flows bigint[];
begin
    select * into oldest from outbox.unrouted where event_seq >= floor_seq order by event_seq limit 1;
    types := outbox.sample_flows(~extent, extent - 1, tenant_bits, oldest.event_seq, 2 * budget);
    flows := array(
        select unnest(outbox.sample_flows(
            type, type + tenant_bits, 0, oldest.event_seq, greatest(3, budget / cardinality(types))
        )) from unnest(types) type
    );
    if flows <@ array_remove(array[oldest.flow], null) then
        return;
    end if;
    with share as (
        select flow, greatest(
            1, budget / cardinality(types) / count(*) over (partition by flow & ~tenant_bits),
            budget / (select count(distinct f & tenant_bits) from unnest(flows) f)
                   / count(*) over (partition by flow & tenant_bits)
        ) as events
        from unnest(flows) flow
    ), picked as materialized (
        select u.*, share.events / count(*) over (partition by share.flow) as allowance from share, lateral (
            select event_seq, size, lane_hash, row_number() over (order by flow, event_seq rows current row) as turn
            from outbox.unrouted where (flow, event_seq) >= (share.flow, oldest.event_seq) and flow <= share.flow
            order by flow, event_seq limit share.events
        ) u
    ), lane as (
        select lane_hash, min(turn) as turn, max(event_seq) as last_seq, sum(allowance)::bigint as events
        from picked where lane_hash is not null and oldest.flow is not null group by lane_hash
    ), chosen as (
        select event_seq, size, turn from picked where lane_hash is null
        union all
        select event_seq, size, lane.turn + place - 1 from lane, lateral (
            select event_seq, size, row_number() over (order by lane_hash, event_seq rows current row) as place
            from outbox.unrouted
            where (lane_hash, event_seq) >= (lane.lane_hash, oldest.event_seq) and lane_hash <= lane.lane_hash
            order by lane_hash, event_seq limit lane.events
        ) u where event_seq <= lane.last_seq
    )
    select array_agg(event_seq), array_agg(size) into seqs, sizes
    from (select * from chosen order by turn, random() limit 1000) in_turn;
end $$;

create type outbox.prospect as (
    subscription integer,
    version integer, -- null if it was deleted
    wait numeric, -- seconds until this relay could claim; null if there is nothing for it
    floor numeric,
    is_held boolean
);

create or replace function outbox.offer_left_over(relay_id uuid, routed integer[], since double precision)
returns void language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    perform pg_notify('outbox', json_build_array(relay_id, since::numeric, array_agg(number))::text)
    from unnest(routed) with ordinality r (number, place)
    where (select true from outbox.pending
           where subscription = number and due >= to_timestamp(since) and lease is null
           order by due limit 1)
    group by place / 500; -- a notification holds 8,000 bytes
end $$;

create or replace procedure outbox.settle_and_poll(
    request_json json, outcomes json, health json, threshold integer, disable_after interval,
    inout report text = null, inout deliveries text = null, inout payloads bytea[] = null,
    inout changed integer[] = null, inout deferred integer[] = null
) language plpgsql as $$
begin
    call outbox.settle(outcomes, health, threshold, disable_after, changed, deferred);
    call outbox.poll(request_json, report, deliveries, payloads);
end $$;

create or replace function outbox.delete_history(seqs bigint[]) returns void language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    delete from outbox.attempt_log where event_seq = any(seqs);
    delete from outbox.dead where event_seq = any(seqs);
    delete from outbox.unsent where event_seq = any(seqs);
    delete from outbox.receipts where event_seq = any(seqs);
end $$;

create or replace function outbox.delete_events(seqs bigint[]) returns integer language plpgsql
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

create or replace function outbox.finished(seqs bigint[], cutoff timestamptz) returns bigint[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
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

create or replace function outbox.prune_slice(retention interval, inout after_seq bigint, out pruned integer)
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    cutoff constant timestamptz := now() - retention;
    old bigint[];
    any_old boolean;
begin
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

create or replace procedure outbox.prune(retention interval, inout after_seq bigint, inout pruned integer = null)
language plpgsql as $$
begin
    call outbox.begin_read_committed();
    delete from outbox.erased_keys where after_seq = 0 and erased_at < now() - retention;
    select * into after_seq, pruned from outbox.prune_slice(retention, after_seq);
    commit;
end $$;

create or replace procedure outbox.replay_dead(letters bigint[], inout done integer = null) language plpgsql as $$
begin
    call outbox.begin_read_committed();
    perform outbox.borrow_lanes();
    done := outbox.requeue(outbox.dead_matches(letters));
    commit;
end $$;

create or replace function outbox.replay_some(seqs bigint[], target integer, new_ids boolean, out done integer, out rest bigint[])
language plpgsql as $$
declare
    slice record := outbox.match_events(array(
        select seq from unnest(seqs) seq
        where (select true from outbox.unrouted where event_seq = seq) is null order by seq
    ), null, 'replay', target);
begin
    done := outbox.requeue(outbox.as_replays(slice.matches, new_ids));
    rest := array(select seq from unnest(seqs) seq where seq > slice.through);
end $$;

create or replace procedure outbox.replay_events(
    seqs bigint[], target integer, new_ids boolean, inout done integer = null, inout rest bigint[] = null
) language plpgsql as $$
begin
    call outbox.begin_read_committed();
    perform outbox.borrow_lanes();
    select * into done, rest from outbox.replay_some(seqs, target, new_ids);
    commit;
end $$;

create or replace procedure outbox.resend(seqs bigint[], target integer, new_ids boolean, inout done integer = null)
language plpgsql as $$
begin
    call outbox.begin_read_committed();
    perform outbox.borrow_lanes();
    done := outbox.resend_some(seqs, target, new_ids);
    commit;
end $$;

create or replace function outbox.recover_some(seqs bigint[], target integer) returns integer language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    front constant bigint := -(2 ^ 62); -- below every position that `enqueue` gives
    done constant integer := outbox.resend_some(seqs, target, false);
    moved record;
    head outbox.pending;
begin
    for moved in select lane, array_agg(event_seq) as seqs, min(event_seq) as first from outbox.pending
                 where event_seq = any(seqs) and subscription = target and lane is not null and lease is null group by lane
    loop
        select * into head from outbox.pending where subscription = target and lane = moved.lane
        order by position limit 1 for update;
        update outbox.pending set position = front + event_seq where event_seq = any(moved.seqs) and subscription = target;
        if head.held or not outbox.is_free(head.lease_until) or head.position < front then
            update outbox.pending set position = front - 1 where event_seq = head.event_seq and subscription = target;
        elsif head.event_seq <> moved.first and head.position > front + moved.first then
            update outbox.pending set due = case when event_seq = moved.first then clock_timestamp() end
            where event_seq in (head.event_seq, moved.first) and subscription = target;
        end if;
    end loop;
    return done;
end $$;

create or replace function outbox.forget_namesakes(seqs bigint[]) returns void language plpgsql as $$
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

create or replace function outbox.route(
    floor_seq bigint, out busy boolean, out unmatched integer, out subscriptions integer[]
) language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    backfilling boolean;
begin
    select exists (select from outbox.backfills),
           (select event_seq from outbox.unrouted where event_seq >= floor_seq order by event_seq limit 1) is not null
    into backfilling, busy;
    busy := busy or backfilling;
    unmatched := 0;
    if busy then
        begin
            select * into unmatched, subscriptions from outbox.routing_pass(floor_seq, backfilling);
        exception when lock_not_available then
            subscriptions := '{}';
        end;
    end if;
end $$;

create or replace function outbox.hiding_policies() returns table (role name, problem text, mend text) language sql stable as $$
    select r.rolname,
           'row-level security on outbox.' || c.relname || ' may hide rows from the role ' || r.rolname || ' (' || coalesce(
               (select 'policies: ' || string_agg(polname, ', ' order by polname) from pg_policy where polrelid = c.oid),
               'it has no policy'
           ) || ')',
           'create policy ' || quote_ident('all_for_' || r.rolname) || ' on outbox.' || c.relname || ' to '
               || quote_ident(r.rolname) || ' using (true), and leave that role out of restrictive policies'
    from pg_class c, pg_roles r
    where c.relnamespace = 'outbox'::regnamespace and c.relrowsecurity and not (r.rolsuper or r.rolbypassrls)
      and (c.relforcerowsecurity or not pg_has_role(r.oid, c.relowner, 'usage'))
      and (r.rolname = current_user or (r.rolcanlogin and has_table_privilege(r.oid, 'outbox.pending', 'delete')))
      and exists (
          select from unnest('{r,w,d}'::"char"[]) command where (
              select bool_or(polpermissive and is_open) and bool_and(polpermissive or is_open)
              from pg_policy, lateral (select pg_get_expr(polqual, polrelid) is not distinct from 'true') q (is_open)
              where polrelid = c.oid and polcmd in (command, '*')
                and exists (select from unnest(polroles) member where member = 0 or pg_has_role(r.oid, member, 'usage'))
          ) is not true
      )
$$;

create or replace function outbox.require_full_view() returns void language plpgsql stable as $$
declare
    found_one record;
begin
    if row_security_active('outbox.events'::regclass) or row_security_active('outbox.subscriptions'::regclass)
        or row_security_active('outbox.unrouted'::regclass) or row_security_active('outbox.pending'::regclass)
        or row_security_active('outbox.routes'::regclass) or row_security_active('outbox.backfills'::regclass)
        or row_security_active('outbox.dead'::regclass) or row_security_active('outbox.attempt_log'::regclass)
        or row_security_active('outbox.event_types'::regclass) or row_security_active('outbox.hidden'::regclass)
    then
        for found_one in select * from outbox.hiding_policies() where role = current_user loop
            raise insufficient_privilege using message = found_one.problem || '; ' || found_one.mend;
        end loop;
    end if;
end $$;

create or replace function outbox.take_scheduled(event_id uuid) returns bigint language plpgsql as $$
declare
    event record;
begin
    select seq, deliver_at into event from outbox.events where id = event_id and deliver_at > clock_timestamp() for update;
    if not found or event.deliver_at <= clock_timestamp() or coalesce(
        (select true from outbox.attempt_log where event_seq = event.seq limit 1),
        (select true from outbox.pending where event_seq = event.seq and (lease is not null or put_off) limit 1)
    ) then
        return null;
    end if;
    insert into outbox.retimed values (event.seq);
    return event.seq;
end $$;

create or replace function outbox.cancel(event_id uuid) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    taken constant bigint := outbox.take_scheduled(event_id);
begin
    delete from outbox.events where seq = taken;
    return found;
end $$;

create or replace function outbox.reschedule(event_id uuid, deliver_at timestamptz) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    taken bigint;
begin
    if deliver_at is null then
        raise null_value_not_allowed using message = 'deliver_at must be a time; now() sends the event at once';
    end if;
    taken := outbox.take_scheduled(event_id);
    set local outbox.rescheduling = 'on';
    update outbox.events set deliver_at = reschedule.deliver_at where seq = taken;
    set local outbox.rescheduling = 'off';
    perform outbox.ask_for_sweep() where taken is not null and deliver_at < clock_timestamp() + '10 seconds';
    return taken is not null;
end $$;

create or replace function outbox.has_come(event_seq bigint) returns boolean language plpgsql as $$
begin
    perform from outbox.events where seq = event_seq and deliver_at <= now() for share skip locked;
    return found;
end $$;

create or replace function outbox.put_off_retimed(target integer) returns void language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    rows tid[];
    times timestamptz[];
begin
    select array_agg(p.ctid), array_agg(greatest(e.deliver_at, now() + least('5 s', greatest('100 ms', (now() - e.deliver_at) / 2))))
    into rows, times
    from (select ctid, event_seq from outbox.pending
          where subscription = target and due <= now() and lane is null and lease is null
          order by due limit 1000 for update skip locked) p
    left join lateral (select seq, deliver_at from outbox.events where seq = p.event_seq offset 0) e on true
    where case when e.seq is null then (select true from outbox.retimed where event_seq = p.event_seq limit 1)
               when e.deliver_at is not null then not outbox.has_come(e.seq) end;
    update outbox.pending p set due = later.due from unnest(rows, times) later (row, due) where p.ctid = later.row;
end $$;

create or replace function outbox.follow_some_events() returns boolean language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    seqs bigint[];
    cancelled bigint[];
    rows tid[];
begin
    with taken as (
        delete from outbox.retimed
        where ctid = any(array(select ctid from outbox.retimed order by event_seq limit 500)) returning event_seq
    )
    select array_agg(event_seq), array_agg(event_seq) filter (where (select true from outbox.events where seq = event_seq) is null)
    into seqs, cancelled from taken;
    perform outbox.require_full_view(), outbox.withdraw(outbox.deliveries_of(cancelled)), outbox.delete_history(cancelled);
    rows := array(
        select ctid from outbox.pending
        where event_seq = any(seqs) and lane is null and lease is null and attempts = 0 and not (alone or put_off) for update
    );
    update outbox.pending p set due = greatest(clock_timestamp(), (select deliver_at from outbox.events where seq = p.event_seq))
    where ctid = any(rows);
    perform outbox.ask_for_sweep() where cardinality(rows) > 0;
    return seqs is not null;
end $$;

create or replace procedure outbox.follow_events(inout more boolean = null) language plpgsql as $$
begin
    call outbox.begin_read_committed();
    perform outbox.borrow_lanes(); -- so it sees what a routing pass has made of the old time
    more := outbox.follow_some_events();
    commit;
end $$;

create or replace function outbox.installed(out version integer, out oldest_release text) language sql stable as $$
    select version, oldest_release from outbox.migrations union all values (2, '0.2.0') order by 1 desc limit 1
$$;

create or replace function outbox.set_privileges(object text, present aclitem[], owner regrole, wanted aclitem[])
returns void language plpgsql as $$
declare
    statement text;
begin
    execute 'alter ' || object || ' owner to ' || owner;
    for statement in
        select case when step = 1 then 'revoke all on ' || object || ' from '
                    else 'grant ' || privilege_type || ' on ' || object || ' to ' end
               || case when grantee = 0 then 'public' else grantee::regrole::text end
               || case when step = 2 and is_grantable then ' with grant option' else '' end
        from (values (1, present), (2, wanted)) steps (step, acl), aclexplode(acl) with ordinality
        where present <> wanted order by step, ordinality
    loop
        execute statement;
    end loop;
end $$;

create or replace function outbox.carry_privileges(before jsonb) returns void language plpgsql as $$
declare
    owner constant regrole := (select relowner from pg_class where oid = 'outbox.pending'::regclass);
    statement text;
begin
    perform outbox.set_privileges('routine ' || p.oid::regprocedure, coalesce(p.proacl, acldefault('f', p.proowner)),
                                  model.owner::oid, model.acl)
    from pg_proc p, lateral (
        select * from jsonb_to_recordset(before) b (id bigint, name name, owner bigint, acl aclitem[])
        where name in (p.proname, case when p.prosecdef then 'note_new_event' else 'poll' end)
        order by name = p.proname desc, id limit 1
    ) model
    where p.pronamespace = 'outbox'::regnamespace and not before @> jsonb_build_array(jsonb_build_object('id', p.oid::bigint));
    for statement in
        select 'alter type ' || reltype::regtype || ' owner to ' || owner from pg_class
        where relnamespace = 'outbox'::regnamespace and relkind = 'c' and relowner <> owner
    loop
        execute statement;
    end loop;
end $$;

create or replace function outbox.store_sealed(rows jsonb) returns integer language plpgsql as $$
declare
    columns constant text := (select string_agg(quote_ident(name), ', ') from jsonb_object_keys(rows -> 0 -> 'sealed') name);
    given record;
    before record;
begin
    for given in select * from jsonb_to_recordset(rows) r (id uuid, version integer, sealed jsonb) loop
        select version, fault into before from outbox.subscriptions
        where id = given.id and version = given.version and needs_sealing for no key update skip locked;
        continue when not found;
        execute 'update outbox.subscriptions set (' || columns || ') = (select ' || columns
             || ' from jsonb_populate_record(null::outbox.subscriptions, $1)) where id = $2' using given.sealed, given.id;
        update outbox.subscriptions set version = before.version, fault = before.fault where id = given.id;
    end loop;
    return 0;
exception when check_violation then
    if jsonb_array_length(rows) = 1 then
        return 1;
    end if;
    return (select sum(outbox.store_sealed(jsonb_build_array(one))) from jsonb_array_elements(rows) one);
end $$;

create or replace function outbox.announce(event_type text, s outbox.subscriptions, event_key text, details jsonb)
returns void language plpgsql as $$
begin
    set local outbox.announcing = 'on';
    with notice as (
        insert into outbox.events (type, tenant, key, payload)
        values (event_type, nullif(s.tenant, '*'), event_key,
                (jsonb_build_object('subscription_id', s.id, 'subscription_name', s.name) || details)::json)
        returning id, seq, tenant
    )
    insert into outbox.hidden (event_id, event_seq)
    select id, seq from notice where tenant is not null and not s.self_service;
    set local outbox.announcing = 'off';
end $$;

create or replace function outbox.finish(rows tid[]) returns integer[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    heads outbox.pending[];
    successors tid[];
    promoted integer[];
begin
    with gone as (delete from outbox.pending p where ctid = any(rows) returning p)
    select array_agg(p) into heads from gone where (p).lane is not null and ((p).due is not null or (p).held);
    if heads is null then
        return '{}';
    end if;
    successors := array(
        select next.ctid from unnest(heads) h,
        lateral (select ctid from outbox.pending p
                 where p.subscription = h.subscription and p.lane = h.lane and p.position > h.position
                 order by p.position limit 1 for update) next
    );
    with next as (
        update outbox.pending set due = clock_timestamp() where ctid = any(successors) and due is null and not held
        returning subscription
    )
    select coalesce(array_agg(distinct subscription), '{}') into promoted from next;
    return promoted;
end $$;

create or replace function outbox.tidy_subscription(s outbox.subscriptions) returns outbox.subscriptions
language plpgsql as $$
begin
    s.url := btrim(s.url, E' \t\r\n');
    s.url := coalesce(lower(substring(s.url from '^[A-Za-z]+[:]')) || substring(s.url from '^[A-Za-z]+[:](.*)$'), s.url);
    if outbox.is_broker(outbox.kind(s.url)) then
        s.tenant := coalesce(s.tenant, '*');
    end if;
    s.topic := btrim(s.topic);
    s.envelope := lower(btrim(s.envelope));
    s.signing := lower(btrim(s.signing));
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
end $$;

create or replace function outbox.is_pattern(name text) returns boolean language sql immutable
return length(name) <= 255 and name ~ '^([A-Za-z0-9_.:/-]+([.][*])?|[*])$';

create or replace function outbox.subscription_problem(s outbox.subscriptions) returns text
language plpgsql as $$
declare
    empty_column constant text := (
        select min(key) from jsonb_each(to_jsonb(s)) where value = 'null' and key in (
            'id', 'url', 'active', 'envelope', 'ordered', 'hold_on_dead_letter', 'batch_size',
            'retry_client_errors', 'created_at', 'consecutive_failures', 'probes', 'version',
            'secret_is_text', 'old_secrets', 'self_service', 'operator_limits', 'signing', 'applied', 'paused_with_all'
        )
    );
begin
    return case
    when empty_column is not null then empty_column || ' is required'
    when octet_length(s.name) not between 1 and 255 then 'name must be 1 to 255 bytes'
    when octet_length(s.tenant) not between 1 and 255 then 'tenant must be 1 to 255 bytes'
    when length(s.description) > 4096 then 'description must be at most 4096 characters'
    when s.self_service and coalesce(s.tenant, '*') = '*' then 'self_service needs a tenant other than *'
    when cardinality(s.event_types) = 0 then 'event_types must not be empty; leave it out to get all types'
    when exists (select from unnest(s.event_types) t where outbox.is_pattern(t) is not true)
        then 'event_types must be exact names, or patterns like order.*'
    when s.starting_seq < 0 then 'starting_seq must be 0 or more'
    when s.secret = '' then 'secret must not be empty'
    when starts_with(s.secret, 'whsec_') and (s.secret !~ '^whsec_[A-Za-z0-9+/]{2,}={0,2}$' or mod(length(s.secret) - 6, 4) <> 0)
        then 'a secret that starts with whsec_ must go on in padded base64'
    when s.signing not in ('hmac', 'ed25519') then 'signing must be hmac or ed25519'
    when s.signing = 'ed25519' and s.body_signature is not null then 'body_signature needs a shared secret, so signing must be hmac'
    when s.envelope not in ('standard', 'event', 'raw', 'cloudevents') then 'envelope must be standard, event, raw or cloudevents'
    when length(s.transform) not between 1 and 16384 then 'transform must be 1 to 16384 characters'
    when s.transform is not null and (s.envelope <> 'standard' or s.batch_size > 1)
        then 'transform needs the standard envelope, and a batch_size of 1'
    when s.expire_after not between '1 second' and '100 years' then 'expire_after must be between a second and 100 years'
    when s.body_signature not in ('hex', 'sha256') then 'body_signature must be hex or sha256'
    when s.batch_size not between 1 and 1000 then 'batch_size must be 1 to 1000'
    when s.timeout not between '1 ms' and '1 day' then 'timeout must be between 1 ms and a day'
    when s.max_attempts < 1 then 'max_attempts must be 1 or more'
    when cardinality(s.retry_schedule) = 0
        or exists (select from unnest(s.retry_schedule) step where step is null or step not between '0' and '1 year')
        then 'retry_schedule must list one or more waits, each between 0 and a year'
    when s.rate_limit not between 0.0001 and 1000000 then 'rate_limit must be between 0.0001 and 1000000 a second'
    when s.max_in_flight < 1 then 'max_in_flight must be 1 or more'
    else outbox.destination_problem(s)
    end;
end $$;

create or replace function outbox.filter_problem(filter jsonb) returns text language plpgsql immutable as $$
declare
    most constant integer := 65536;
begin
    if filter @? 'strict $.**{2000}' then
        return 'filter is nested too deep';
    end if;
    if exists (select from (select sum(length(number::text)) over (rows unbounded preceding) as digits
                            from jsonb_path_query(filter, 'strict $.** ? (@.type() == "number")') number) so_far
               where digits > most) then
        return 'filter has numbers of over 64 KiB when written out';
    end if;
    return case when octet_length(filter::text) > most then 'filter must be at most 64 KiB' end;
end $$;

create or replace function outbox.change_problem(before outbox.subscriptions, s outbox.subscriptions) returns text
language plpgsql as $$
declare
    strangers bigint;
begin
    if s.id <> before.id or s.number <> before.number then
        return 'the id of a subscription cannot change';
    elsif s.filter is distinct from before.filter and outbox.filter_problem(s.filter) is not null then
        return outbox.filter_problem(s.filter);
    elsif s.signing = 'ed25519' and s.secret is distinct from before.secret and not outbox.is_sealed(s.secret)
        and s.secret !~ '^whsk_([A-Za-z0-9+/]{43}=|[A-Za-z0-9+/]{86}==)$'
    then
        return 'an Ed25519 secret is whsk_ and the base64 of 32 or 64 bytes';
    elsif before.id is null or (s.tenant is not distinct from before.tenant and s.self_service <= before.self_service) then
        return null;
    end if;
    select count(*) into strangers
    from (select event_seq from outbox.queue_of(s.number)
          union select event_seq from outbox.dead where subscription = s.number and open) work,
    lateral (select * from outbox.events where seq = work.event_seq offset 0) e
    where not outbox.may_receive(s.tenant, s.self_service, e.tenant, e.type, e.id);
    return case when strangers > 0 then
        'the subscription has ' || strangers || ' pending deliveries or dead letters that its new tenant '
        || 'may not see; let them finish or discard them, or add another subscription'
    end;
end $$;

create or replace function outbox.is_sealed(value text) returns boolean language sql immutable
return value ~ '^sealed[.]v1[.][0-9a-f]{8}[.][A-Za-z0-9_-]+$';

create or replace function outbox.without_credentials(url text) returns text language sql immutable
return regexp_replace(url, '^([a-z]+://)[^/?#]*@', E'\\1');

create or replace function outbox.new_version() returns integer language sql volatile
return uuid_hash(gen_random_uuid());

create or replace function outbox.next_event_seq() returns bigint language sql volatile
return (select last_value + is_called::integer from outbox.events_seq_seq);

create or replace function outbox.with_secrets_in_order(before outbox.subscriptions, s outbox.subscriptions)
returns outbox.subscriptions language plpgsql as $$
begin
    if s.signing <> before.signing and s.secret = before.secret then
        s.secret := null;
    end if;
    s.secret := coalesce(s.secret, case s.signing when 'hmac' then 'whsec_' else 'whsk_' end
        || encode(sha256(uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid())), 'base64'));
    if s.secret is distinct from before.secret then
        if not outbox.is_sealed(s.secret) then -- replaced by hand, not sealed again or rotated
            s.old_secrets := '[]';
            s.public_key := null;
        end if;
        s.secret_is_text := s.signing = 'hmac' and not (starts_with(s.secret, 'whsec_') or outbox.is_sealed(s.secret));
        if s.secret_is_text then
            s.secret := 'whsec_' || translate(encode(convert_to(s.secret, 'UTF8'), 'base64'), E'\n', '');
        end if;
    end if;
    s.needs_sealing := not outbox.is_sealed(s.secret)
        or not coalesce(outbox.is_sealed(substring(s.url from '^[a-z]+://([^/?#@]+)@')), true)
        or not coalesce(outbox.is_sealed(s.oauth2 ->> 'client_secret'), true)
        or exists (select from jsonb_each_text(s.headers) h where not outbox.is_sealed(h.value))
        or exists (select from jsonb_each_text(s.options) o where outbox.is_sealed(o.value) is not true);

    if s.client_cert_pem is null then
        s.old_client := null;
    elsif s.client_cert_pem <> before.client_cert_pem and s.old_client is not distinct from before.old_client then
        s.old_client := jsonb_build_object(
            'cert_pem', before.client_cert_pem, 'key_ref', before.client_key_ref,
            'key_ciphertext', before.client_key_ciphertext, 'until', now() + '24 hours'
        );
    end if;
    return s;
end $$;

create or replace function outbox.check_subscription() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp set extra_float_digits = 1 as $$
declare
    kept_by_relays constant text[] := '{consecutive_failures, auto_disabled_at, auto_disabled_reason,
        failing_since, failing_event, outage_since, outage_until, probe_at, probes, fault, version, last_error}';
    problem text;
begin
    if new is distinct from old and to_jsonb(new) - kept_by_relays = to_jsonb(old) - kept_by_relays then
        return new;
    end if;
    new := outbox.tidy_subscription(new);
    problem := coalesce(
        outbox.subscription_problem(new), outbox.change_problem(old, new), outbox.catalogue_problem(old, new)
    );
    if problem is not null then
        raise check_violation using message = problem;
    end if;

    while new.number is null loop
        new.number := (select n from nextval('outbox.subscription_numbers') n
                       where not exists (select from outbox.removals where subscription = n));
    end loop;
    new := outbox.with_secrets_in_order(old, new);
    new.starting_seq := coalesce(new.starting_seq, old.starting_seq, outbox.next_event_seq());
    if new.starting_seq is distinct from old.starting_seq then
        new.started_at := case when new.starting_seq <= outbox.next_event_seq() then clock_timestamp() end;
    end if;
    if outbox.without_credentials(new.url) <> outbox.without_credentials(old.url) then
        new := outbox.without_failures(new); -- they were another endpoint's
        perform outbox.hasten_retries(new.number);
    end if;
    new.needs := outbox.needs(new);
    new.publish_size := outbox.publish_size(new);
    new.version := outbox.new_version();
    new.fault := null;
    return new;
end $$;

create or replace function outbox.resume_subscription() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    new := outbox.without_failures(new);
    new.auto_disabled_at := null;
    new.auto_disabled_reason := null;
    new.paused_with_all := false;
    new.version := outbox.new_version();
    perform outbox.hasten_retries(new.number);
    return new;
end $$;

create or replace function outbox.stay_paused_with_all() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    if (tg_op = 'INSERT' or (not old.active and outbox.is_tenants_change())) and exists (select from outbox.general_pause) then
        new.active := false;
        new.paused_with_all := true;
        new.operator_limits := new.operator_limits || case when new.self_service then '{"active": 0}'::jsonb else '{}' end;
    end if;
    return new;
end $$;

create or replace function outbox.end_general_pause() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    if exists (select from outbox.general_pause) then
        delete from outbox.general_pause where not exists (select from outbox.subscriptions where paused_with_all);
    end if;
    return null;
end $$;

create or replace function outbox.note_removal(s outbox.subscriptions) returns void language plpgsql as $$
begin
    insert into outbox.removals values (s.number) on conflict do nothing;
    insert into outbox.former_subscriptions (number, id, name, tenant, operator_limits)
    values (s.number, s.id, s.name, s.tenant, case when outbox.is_tenants_change() then nullif(s.operator_limits, '{}') end)
    on conflict do nothing;
end $$;

create or replace function outbox.write_routes(s outbox.subscriptions) returns void language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    delete from outbox.routes where subscription = s.number;
    insert into outbox.routes (tenant, pattern, subscription, path, value_hash)
    select tenant, pattern, s.number, coalesce(leaf.path, ''), coalesce(leaf.value_hash, 0)
    from (select distinct coalesce(s.tenant, ''), unnest(coalesce(s.event_types, '{*}'))) r (tenant, pattern)
    left join lateral (select * from outbox.rarest_leaf(s.filter, tenant, pattern) where s.filter is not null offset 0) leaf
    on true;
end $$;

create or replace function outbox.publish_subscription() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    if tg_op = 'DELETE' then
        perform outbox.note_removal(old);
    elsif new.version = old.version then
        return null;
    elsif tg_op = 'INSERT'
        or (new.tenant, new.event_types, new.filter) is distinct from (old.tenant, old.event_types, old.filter)
    then
        perform outbox.write_routes(new);
    end if;
    if old.self_service and not new.self_service then
        perform outbox.hide_notices(old);
    end if;
    if tg_op = 'INSERT' or new.starting_seq < old.starting_seq then
        insert into outbox.backfills (subscription, next_seq) values (new.number, new.starting_seq);
    end if;
    perform outbox.ask_for_sweep();
    return null;
end $$;

create or replace function outbox.remove_all_subscriptions() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    perform outbox.note_removal(s) from outbox.subscriptions s;
    perform outbox.ask_for_sweep();
    return null;
end $$;

create or replace function outbox.is_published(event_type text) returns boolean language plpgsql stable as $$
begin
    return starts_with(event_type, 'outbox.')
        or exists (select from outbox.event_types where name = any(outbox.patterns(event_type) collate "C"));
end $$;

create or replace function outbox.is_hidden(id uuid) returns boolean language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    return exists (select from outbox.hidden where event_id = id);
end $$;

create or replace function outbox.shows_subscription(scope text, tenant text, self_service boolean) returns boolean
language sql immutable
return scope is null or (tenant = scope and self_service);

create or replace function outbox.notice_types() returns text[] language sql immutable
return '{outbox.delivery.dead, outbox.subscription.disabled}'::text[];

create or replace function outbox.hide_notices(s outbox.subscriptions) returns void language plpgsql as $$
begin
    insert into outbox.hidden (event_id, event_seq)
    select id, seq from outbox.events
    where tenant = s.tenant collate "C" and type = any(outbox.notice_types() collate "C")
      and case when starts_with(type, 'outbox.') then payload ->> 'subscription_id' end = s.id::text
    on conflict do nothing;
end $$;

create or replace function outbox.catalogue_problem(before outbox.subscriptions, s outbox.subscriptions) returns text
language plpgsql as $$
declare
    unknown text;
    choices text[];
begin
    if not s.self_service or (before.self_service and s.event_types is not distinct from before.event_types) then
        return null;
    end if;
    choices := array(select name from outbox.event_types order by name);
    if cardinality(choices) = 0 then
        return 'no event types are published yet, so there is nothing to subscribe to';
    end if;
    select min(wanted) into unknown from unnest(s.event_types) wanted
    where (before.self_service and wanted = any(before.event_types)) is not true and not exists (
        select from unnest(choices || outbox.notice_types()) choice where outbox.overlap(wanted, choice) is not null
    );
    return 'the event type ' || unknown || ' is not published; choose from ' || array_to_string(choices[1 : 100], ', ')
        || case when cardinality(choices) > 100 then ' and ' || cardinality(choices) - 100 || ' more' else '' end;
end $$;

create or replace function outbox.is_tenants_change() returns boolean language sql stable
return current_setting('outbox.for_tenant', true) is not distinct from 'on';

create or replace function outbox.hold_to_operators_limit() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    setting constant text := tg_argv[0];
    most constant numeric := new.operator_limits ->> setting;
    amount constant numeric := case setting -- null is no limit
        when 'active' then nullif(new.active::integer, 1)
        when 'timeout' then extract(epoch from new.timeout)
        when 'max_attempts' then new.max_attempts
        when 'max_in_flight' then new.max_in_flight
        when 'rate_limit' then new.rate_limit::numeric
    end;
begin
    if not outbox.is_tenants_change() then
        if new.auto_disabled_at is null or new.auto_disabled_at = old.auto_disabled_at then -- or else a relay did it
            new.operator_limits := jsonb_strip_nulls(new.operator_limits || jsonb_build_object(setting, amount));
        end if;
    elsif most is not null and (amount <= most) is not true then
        raise check_violation using message = case setting
            when 'active' then 'a tenant cannot resume a subscription that an operator has paused'
            else 'a tenant cannot raise or clear ' || setting || ', which an operator has limited to '
                 || trim_scale(most) || case setting when 'timeout' then ' seconds' else '' end
        end;
    end if;
    return new;
end $$;

create or replace function outbox.queue_size(target integer, out count bigint, out oldest timestamptz) language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    select count(*), min(due) into count, oldest from outbox.pending where subscription = target and due is not null;
    count := count + (
        select count(*) from outbox.pending where subscription = target and lane is not null and due is null and not held
    );
end $$;

create or replace procedure outbox.discard_dead(letters bigint[], inout done integer = null) language plpgsql as $$
begin
    call outbox.begin_read_committed();
    perform outbox.borrow_lanes();
    done := outbox.discard_letters(letters);
    commit;
end $$;

create or replace function outbox.backfill() returns outbox.match[] language plpgsql as $$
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

create or replace function outbox.requeue(matches outbox.match[]) returns integer language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    held_rows tid[];
    message_ids uuid[];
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
    select array_agg(p.ctid), array_agg(m.message_id) into held_rows, message_ids from unnest(matches) m,
    lateral (select ctid from outbox.pending
             where event_seq = m.event_seq and subscription = m.subscription and held for update) p;
    update outbox.pending p
    set held = false, due = clock_timestamp(), attempts = 0, chunks_sent = 0, unreadable = false, hastened = false,
        lost_leases = 0, watched = false, queued_at = now(), message_id = coalesce(m.message_id, p.message_id)
    from unnest(held_rows, message_ids) m (row, message_id) where p.ctid = m.row;
    perform outbox.enqueue(fresh), outbox.ask_for_sweep();
    return coalesce(cardinality(held_rows), 0) + cardinality(fresh);
end $$;

create or replace function outbox.dead_matches(letters bigint[]) returns outbox.match[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    return array(
        select (d.event_seq, e.id, d.subscription, octet_length(e.payload::text),
                case when s.ordered then outbox.lane(e.tenant, e.key, e.deliver_at) end,
                null, false, d.message_id, d.size_cap)::outbox.match
        from (select * from outbox.dead where id = any(letters) offset 0) d,
        lateral (select * from outbox.events where seq = d.event_seq offset 0) e,
        lateral (select * from outbox.subscriptions where number = d.subscription offset 0) s
        where d.open and outbox.may_receive(s.tenant, s.self_service, e.tenant, e.type, e.id)
    );
end $$;

create or replace function outbox.as_replays(matches outbox.match[], new_ids boolean) returns outbox.match[]
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    return array(
        select (m.event_seq, m.event_id, m.subscription, m.size, m.lane, m.deliver_at, m.unreadable,
                case when new_ids then outbox.new_id() end, earlier.size_cap)::outbox.match
        from unnest(matches) m,
        lateral (select min(size_cap) as size_cap, bool_or(error_code is null and status is null) as handled
                 from outbox.attempt_log
                 where event_seq = m.event_seq and subscription = m.subscription and not new_ids) earlier
        where (earlier.handled and (select outbox.kind(url) = 'handler' from outbox.subscriptions
                                    where number = m.subscription)) is not true
    );
end $$;

create or replace function outbox.resend_some(seqs bigint[], target integer, new_ids boolean) returns integer language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    waiting constant tid[] := array(
        select ctid from outbox.pending p
        where event_seq = any(seqs) and subscription = target and due > now() and outbox.is_free(lease_until)
          and (select deliver_at > now() from outbox.events where seq = p.event_seq) is not true
        for update
    );
begin
    update outbox.pending set due = clock_timestamp() where ctid = any(waiting);
    update outbox.pending set message_id = outbox.new_id(), chunks_sent = 0
    where new_ids and event_seq = any(seqs) and subscription = target and lease is null;
    update outbox.subscriptions set probe_at = now(), probes = 0 where number = (
        select number from outbox.subscriptions where number = target and probe_at > now() for no key update skip locked
    );
    return cardinality(waiting) + outbox.requeue(array(
        select (e.seq, e.id, target, octet_length(e.payload::text),
                case when s.ordered then outbox.lane(e.tenant, e.key, e.deliver_at) end, e.deliver_at, false,
                case when new_ids then outbox.new_id() else letter.message_id end,
                (select min(size_cap) from outbox.attempt_log where event_seq = e.seq and subscription = target and not new_ids)
               )::outbox.match
        from outbox.subscriptions s, outbox.events e
        left join lateral (select message_id from outbox.dead where event_seq = e.seq and subscription = target
                           order by id desc limit 1) letter on true
        where s.number = target and e.seq = any(seqs) and outbox.may_receive(s.tenant, s.self_service, e.tenant, e.type, e.id)
    ));
end $$;

create or replace function outbox.enqueue(matches outbox.match[]) returns void language plpgsql as $$
declare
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

create or replace function outbox.route_events(
    seqs bigint[], sizes integer[], out matches outbox.match[], out unmatched integer, out cut_short boolean
) language plpgsql as $$
declare
    routed record := outbox.match_events(seqs, sizes, 'route', null);
begin
    matches := routed.matches;
    unmatched := routed.unmatched;
    cut_short := routed.through <> seqs[cardinality(seqs)];
    seqs := seqs[1 : array_position(seqs, routed.through)];
    perform outbox.forget_namesakes(seqs), outbox.enqueue(matches),
            setval('outbox.routed_mark', greatest((select max(seq) from unnest(seqs) seq), last_value))
    from outbox.routed_mark;
    if routed.missing is not null then
        perform from outbox.unrouted where event_seq = any(routed.missing) for update;
        delete from outbox.unrouted
        where event_seq = any(routed.missing) and (select true from outbox.events where seq = event_seq) is null;
        seqs := array(select unnest(seqs) except select unnest(routed.missing));
    end if;
    delete from outbox.unrouted where event_seq = any(seqs);
    if unmatched > 0 then
        insert into outbox.unsent (event_seq)
        select unnest(seqs) except select event_seq from unnest(matches)
        on conflict (event_seq) do update set finished_at = excluded.finished_at;
    end if;
end $$;

create or replace function outbox.routing_pass(
    floor_seq bigint, backfilling boolean, out unmatched integer, out subscriptions integer[]
) language plpgsql set lock_timeout = '10ms' as $$
declare
    most constant integer := 1000;
    seqs bigint[];
    sizes integer[];
    routed record;
    added outbox.match[];
begin
    perform outbox.lock_routing();
    set local lock_timeout = '50ms';
    if backfilling then
        added := outbox.backfill();
    end if;
    unmatched := 0;
    select array_agg(event_seq), array_agg(size) into seqs, sizes
    from (select * from outbox.unrouted where event_seq >= floor_seq order by event_seq limit most) oldest;
    if seqs is not null then
        routed := outbox.route_events(seqs, sizes);
        added := added || routed.matches;
        unmatched := routed.unmatched;
        if routed.cut_short or cardinality(seqs) = most then
            select * into seqs, sizes from outbox.overtakers(floor_seq);
            if seqs is not null then
                routed := outbox.route_events(seqs, sizes);
                added := added || routed.matches;
                unmatched := unmatched + routed.unmatched;
            end if;
        end if;
    end if;
    subscriptions := array(select distinct subscription from unnest(added));
end $$;

create or replace function outbox.health_that_counts(reports json) returns outbox.health[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    return array(
        select h from json_populate_recordset(null::outbox.health, reports) h
        where (select url = h.url or version = h.version and (
                   h.failures > 0 or consecutive_failures > 0 or h.gone is not null or h.hold > 0 or probe_at is not null
               )
               from outbox.subscriptions where number = h.subscription)
          and (h.lease is null or (select lease = h.lease from outbox.pending
                                   where event_seq = h.event_seq and subscription = h.subscription))
    );
end $$;

create or replace function outbox.with_failures(s outbox.subscriptions, h outbox.health, threshold integer)
returns outbox.subscriptions language plpgsql as $$
begin
    s.failing_event := case
        when not h.several_failed and (s.failing_since is null or s.failing_event = h.event_seq) then h.event_seq
    end;
    s.failing_since := coalesce(s.failing_since, now());
    s.last_error := h.error;
    s.consecutive_failures := least(greatest(s.consecutive_failures, 0), 2000000000) + h.failures;
    if s.consecutive_failures >= threshold then
        s.probe_at := now() + make_interval(secs => least(60, 2 ^ least(s.probes, 6)));
    end if;
    if s.failing_event is null then
        s.outage_since := coalesce(
            s.outage_since + greatest('0', now() - make_interval(secs => h.seconds) - s.outage_until), now()
        );
        s.outage_until := greatest(now(), (
            select greatest(due, s.probe_at) from outbox.pending
            where subscription = s.number and due is not null and (attempts > 0 or alone or due <= now())
            order by due limit 1
        ));
    end if;
    return s;
end $$;

create or replace function outbox.record_health(h outbox.health, threshold integer, disable_after interval)
returns boolean language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    s outbox.subscriptions;
    reason text;
begin
    select * into s from outbox.subscriptions where number = h.subscription and version = h.version
    for no key update skip locked;
    if not found then
        return not exists (select from outbox.subscriptions where number = h.subscription and version = h.version);
    end if;
    if h.succeeded then
        if s.probe_at is not null then
            perform outbox.hasten_retries(s.number, asked => false), outbox.ask_for_sweep();
        end if;
        s := outbox.without_failures(s);
    end if;
    if h.failures > 0 then
        s := outbox.with_failures(s, h, threshold);
        if s.consecutive_failures >= threshold and (disable_after = '0' or s.outage_since <= now() - disable_after) then
            reason := s.consecutive_failures || ' failures in a row';
        end if;
    end if;
    update outbox.subscriptions t
    set consecutive_failures = s.consecutive_failures, probes = s.probes, probe_at = s.probe_at,
        failing_since = s.failing_since, failing_event = s.failing_event, last_error = s.last_error,
        outage_since = s.outage_since, outage_until = s.outage_until
    where number = s.number and t is distinct from s;

    reason := coalesce(h.gone, reason);
    if reason is not null and s.active then
        update outbox.subscriptions set active = false, auto_disabled_at = now(), auto_disabled_reason = reason
        where number = s.number;
        perform outbox.announce('outbox.subscription.disabled', s, s.id::text, jsonb_build_object('reason', reason));
    end if;
    return true;
end $$;

create or replace procedure outbox.settle(
    outcomes json, health json, threshold integer, disable_after interval,
    inout changed integer[] = null, inout deferred integer[] = null
) language plpgsql as $$
declare
    reports outbox.health[];
    h outbox.health;
begin
    call outbox.begin_read_committed();
    reports := outbox.health_that_counts(health);
    changed := outbox.apply_outcomes(outcomes);
    deferred := '{}';
    foreach h in array reports loop
        if h.hold > 0 then
            perform outbox.record_hold(h.subscription, make_interval(secs => h.hold));
        end if;
        if outbox.record_health(h, threshold, disable_after) then
            changed := changed || h.subscription;
        else
            deferred := deferred || h.subscription;
        end if;
    end loop;
    commit;
end $$;

create type outbox.poll_request as (
    relay uuid,
    token bigint, -- of this claim; a relay counts them up
    live_since bigint, -- the relay may still have what it claimed from this token on,
    live_tokens bigint[], -- and with these older ones
    lease interval,
    timeout interval,
    size_cap integer,
    abilities text[],
    routing_floor bigint,
    wants outbox.want[],
    large_bytes integer, -- room for large payloads, over all subscriptions
    first_want outbox.want, -- in requests, for a subscription that routing has just given work
    declined integer[] -- subscriptions that get no such first claim
);

create or replace function outbox.expired(after_seq bigint, last_seq bigint, for_customers interval) returns outbox.delivery_key[]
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

create or replace function outbox.queue_of(target integer) returns setof outbox.delivery_key language sql stable as $$
    select event_seq, subscription from outbox.pending where subscription = target and due is not null
    union all
    select event_seq, subscription from outbox.pending where subscription = target and lane is not null and due is null
$$;

create or replace function outbox.deliveries_of(seqs bigint[]) returns outbox.delivery_key[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    return array(select (event_seq, subscription)::outbox.delivery_key from outbox.pending where event_seq = any(seqs));
end $$;

create or replace function outbox.withdraw(deliveries outbox.delivery_key[]) returns void language plpgsql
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
    update outbox.pending p set due = gone.lease_until from unnest(leased) gone
    where gone.due is not null and p.subscription = gone.subscription and p.event_seq = (
        select event_seq from outbox.pending next
        where next.subscription = gone.subscription and next.lane = gone.lane and next.position > gone.position
        order by next.position limit 1
    );
    update outbox.subscriptions set version = outbox.new_version() where number = any(array(
        select number from outbox.subscriptions where number = any(array(select subscription from unnest(leased)))
        for no key update skip locked
    ));
end $$;

create or replace function outbox.give_up(deliveries outbox.delivery_key[], code text, reason text) returns integer language plpgsql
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

create or replace function outbox.discard_letters(letters bigint[], out done integer) language plpgsql as $$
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

create or replace procedure outbox.clear_removed(inout more boolean = null) language plpgsql as $$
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

create or replace function outbox.mend(broken outbox.violation[]) returns outbox.violation[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    v outbox.violation;
    mended outbox.violation[] := '{}';
    strays outbox.delivery_key[];
begin
    foreach v in array broken loop
        if v.rule in ('no head', 'second head') then
            update outbox.pending set due = case when v.rule = 'no head' then clock_timestamp() end
            where event_seq = v.event_seq and subscription = v.subscription
              and (v.rule = 'no head' or (not held and outbox.is_free(lease_until)));
            continue when not found;
        elsif v.rule = 'dead letter with no event' then
            perform outbox.delete_history(array[v.event_seq]);
        elsif v.rule = 'below a floor' then
            continue;
        else
            insert into outbox.dead (event_seq, subscription, attempts, error_code, error, size_cap, message_id, discarded_at)
            select event_seq, subscription, attempts, code, error, size_cap, message_id, discarded_at
            from outbox.pending, (values
                ('wrong tenant', 'WRONG_TENANT', 'the event is not of the subscription''s tenant', null),
                ('not for the tenant', 'NOT_PUBLISHED', 'the event is no longer published to its tenant', now())
            ) reason (rule, code, error, discarded_at)
            where event_seq = v.event_seq and subscription = v.subscription and rule = v.rule and not held;
            strays := strays || (v.event_seq, v.subscription)::outbox.delivery_key;
        end if;
        mended := mended || v;
    end loop;
    perform outbox.withdraw(strays);
    return mended;
end $$;

create or replace function outbox.repair_slice(inout from_seq bigint, out repairs json) language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    first_seq constant bigint := coalesce(from_seq, -9223372036854775807 - 1);
    last_seq bigint;
    mended outbox.violation[];
    delayed integer;
begin
    from_seq := least(
        (select event_seq from outbox.pending where event_seq > first_seq order by event_seq offset 2000 limit 1),
        (select event_seq from outbox.dead where event_seq > first_seq order by event_seq offset 2000 limit 1)
    );
    last_seq := coalesce(from_seq - 1, 9223372036854775807);
    if exists (select from outbox.violations() where event_seq between first_seq and last_seq and subscription is not null) then
        perform outbox.borrow_lanes();
        mended := outbox.mend(array(
            select v from outbox.violations() v where event_seq between first_seq and last_seq and subscription is not null
        ));
    end if;
    delayed := outbox.follow_clock(first_seq, last_seq);
    perform outbox.require_full_view();
    select coalesce(json_object_agg(rule, count), '{}') into repairs
    from (select rule, count(*) from unnest(mended) group by rule
          union all select 'clock set back', delayed where delayed > 0) counts;
    perform outbox.ask_for_sweep() where cardinality(mended) > 0 or delayed > 0;
end $$;

create or replace function outbox.needs(s outbox.subscriptions) returns text[] language sql immutable
return array[case when outbox.kind(s.url) = 'handler' then s.url else outbox.kind(s.url) end];

create or replace function outbox.publish_size(s outbox.subscriptions) returns integer language sql immutable
return case when outbox.is_broker(outbox.kind(s.url)) and s.batch_size = 1 and s.rate_limit is null and s.max_in_flight is null
            then 500 end;

create or replace function outbox.in_words(needs text[]) returns text language sql immutable
return (
    select string_agg(case when outbox.is_broker(need) then 'the extra outbox-relay[' || need || ']'
                           else replace(need, 'handler:', 'the handler ') end, ' and ')
    from unnest(needs) need
);

create or replace function outbox.emit_many(events json, traceparent text = null, tracestate text = null)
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

create type outbox.filter_trial as (place bigint, seq bigint, paths outbox.filter_path[]);

create or replace function outbox.in_view_of_receipt(given outbox.outcome, p outbox.pending) returns outbox.outcome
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

create or replace function outbox.bury(row_id tid, o outbox.outcome) returns boolean language plpgsql as $$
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
    if s.hold_on_dead_letter and p.lane is not null and p.due is not null then
        update outbox.pending set held = true, due = null, lease = null, lease_until = null where ctid = row_id;
        return true;
    end if;
    return false;
end $$;

create or replace function outbox.apply_outcomes(outcomes json) returns integer[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    finished tid[];
    other_rows tid[];
    others outbox.outcome[];
    o outbox.outcome;
    settled_at timestamptz;
begin
    if not outbox.try_lock_lanes() then
        perform outbox.lock_lanes(exclusive => false) where exists (
            select from json_populate_recordset(null::outbox.outcome, outcomes) given
            where given.verdict = 'dead' or (select lane is not null from outbox.pending
                                             where event_seq = given.event_seq and subscription = given.subscription)
        );
    end if;
    set local lock_timeout = '2s'; -- routing waits for this transaction
    with owned as materialized (
        select case when given.verdict = 'delivered' then given else outbox.in_view_of_receipt(given, whole) end as given,
               row, (whole).size_cap
        from json_populate_recordset(null::outbox.outcome, outcomes) given,
        lateral (
            select ctid as row, p as whole from outbox.pending p
            where event_seq = given.event_seq and subscription = given.subscription and lease = given.lease
            for update
        ) p
    ), logged as (
        insert into outbox.attempt_log
        select event_seq, clock_timestamp(), subscription, attempt, seconds, size_cap, status, error_code,
               error, response, trace_id
        from (select (given).*, size_cap from owned) attempts where seconds is not null
    )
    select array_agg(row) filter (where (given).verdict = 'delivered'),
           array_agg(row) filter (where (given).verdict <> 'delivered'),
           array_agg(given) filter (where (given).verdict <> 'delivered')
    into finished, other_rows, others from owned;

    settled_at := clock_timestamp(); -- once, so that a batch is due again all together
    for place in 1 .. coalesce(cardinality(others), 0) loop
        o := others[place];
        if o.version <> (select version from outbox.subscriptions where number = o.subscription) then
            o.verdict := 'retry'; -- what has changed meanwhile may be its mend
            o.delay := 0;
        end if;
        if o.verdict <> 'dead' then
            update outbox.pending set
                lease = null, lease_until = null, watched = false,
                lost_leases = case when o.verdict = 'released' then lost_leases else 0 end,
                attempts = case when o.verdict = 'retry' then o.attempt else attempts end,
                alone = alone or o.verdict = 'split',
                put_off = o.verdict = 'later' or (put_off and o.verdict = 'released'),
                chunks_sent = coalesce(o.chunks_sent, 0),
                due = case when due is null or o.verdict = 'released' then due
                           else settled_at + make_interval(secs => coalesce(o.delay, 0)) end
            where ctid = other_rows[place];
        elsif not outbox.bury(other_rows[place], o) then
            finished := array_append(finished, other_rows[place]);
        end if;
    end loop;
    return outbox.finish(finished);
end $$;

create or replace function outbox.candidates(event_tenant text, event_type text) returns setof integer
language sql stable as $$
    select r.subscription from unnest(array[event_tenant, '*']) t, unnest(outbox.patterns(event_type)) p,
    lateral (select subscription from outbox.routes
             where tenant = t collate "C" and pattern = p collate "C" offset 0) r
$$;

create or replace function outbox.fitting_routes(event_tenant text, event_type text, target integer)
returns table (tenant text, pattern text, path text, subscription integer) language sql stable as $$
    with recursive fit as (
        select r.* from unnest(array[event_tenant, '*']) t, unnest(outbox.patterns(event_type)) p,
        lateral (select tenant, pattern, path from outbox.routes
                 where tenant = t collate "C" and pattern = p collate "C" order by path limit 1) r
        where target is null
        union all
        select r.* from fit,
        lateral (select tenant, pattern, path from outbox.routes
                 where tenant = fit.tenant and pattern = fit.pattern and path > fit.path order by path limit 1) r
    )
    select fit.*, r.subscription from fit left join lateral (
        select subscription from outbox.routes
        where fit.path = '' and tenant = fit.tenant and pattern = fit.pattern and path = '' offset 0
    ) r on true
    union all
    select * from (select tenant, pattern, path, subscription from outbox.routes where subscription = target offset 0) r
    where target is not null and tenant in (event_tenant collate "C", '*')
      and pattern = any(outbox.patterns(event_type) collate "C")
$$;

create or replace function outbox.overlap(one text, other text) returns text language sql immutable
return case when other = any(outbox.patterns(one)) then one when one = any(outbox.patterns(other)) then other end;

create or replace function outbox.advance_horizon(previous outbox.horizon) returns outbox.horizon
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    latest outbox.horizon;
begin
    latest.mark := outbox.next_event_seq() - 1;
    latest.writers := array(
        select case when pid is null then 'prepared' else virtualtransaction end from pg_locks
        where relation = 'outbox.events'::regclass and mode = 'RowExclusiveLock'
          and database = (select oid from pg_database where datname = current_database())
    );
    if previous.mark is null or latest.mark < previous.mark then
        latest.floor := 0;
    elsif latest.writers && (previous.writers || 'prepared'::text) then
        latest := previous;
    else
        latest.floor := previous.mark + 1;
    end if;
    latest.floor := least(latest.floor, (select min(event_seq) from outbox.unrouted));
    return latest;
end $$;

create or replace procedure outbox.raise_routing_floor(inout horizon json) language plpgsql as $$
begin
    call outbox.begin_read_committed();
    horizon := to_json(outbox.advance_horizon(json_populate_record(null::outbox.horizon, horizon)));
end $$;

create or replace function outbox.is_for_tenants(event_type text, event_id uuid) returns boolean language sql stable
return outbox.is_published(event_type) and not outbox.is_hidden(event_id);

create or replace function outbox.is_claimable(lease bigint, lease_until timestamptz, request outbox.poll_request)
returns boolean language sql stable
return lease_until is null or (
    lease_until < now()
    and (lease between request.live_since and request.token or lease = any(request.live_tokens)) is not true
);

create or replace function outbox.take_throttle(s outbox.subscriptions, request outbox.poll_request)
returns boolean language plpgsql as $$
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

create or replace function outbox.pick_probe(
    s outbox.subscriptions, request outbox.poll_request, largest integer, out probe tid, out probe_size integer
) language plpgsql as $$
declare
    untried_only boolean;
begin
    perform from outbox.subscriptions where number = s.number and probe_at <= now()
    for no key update skip locked;
    if not found then
        return;
    end if;
    perform outbox.put_off_retimed(s.number); -- or one of those would use up the probe
    foreach untried_only in array array[true, false] loop
        select ctid, size into probe, probe_size from outbox.pending p
        where subscription = s.number and due <= now() and outbox.is_claimable(lease, lease_until, request)
          and (not untried_only or attempts = 0 and ( -- some failures spend no attempt
              select true from outbox.attempt_log a where a.event_seq = p.event_seq and a.subscription = s.number limit 1
          ) is null)
        order by due limit 1 for update skip locked;
        if probe_size > largest then
            probe := null;
            return;
        elsif found then
            update outbox.subscriptions
            set probes = probes + 1, probe_at = now() + coalesce(s.timeout, request.timeout) + '1 second'
            where number = s.number;
            return;
        end if;
    end loop;
end $$;

create or replace function outbox.with_followers(heads tid[], wants outbox.want[], request outbox.poll_request)
returns tid[] language plpgsql as $$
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
                        select coalesce(publish_size, batch_size) from outbox.subscriptions where number = head.subscription
                    )) - 1)
                    for update
                ) behind window so_far as (order by position)
            ) counted where not broken and bytes <= least(request.size_cap, w.bytes / head.heads)
        ) run
        order by head.place, run.position
    );
end $$;

create or replace function outbox.pick(wants outbox.want[], request outbox.poll_request) returns tid[]
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    large constant integer := 16384;
    reserve constant integer := 48 * 1024 * 1024; -- more room, but only for a subscription's first row
    room bigint := request.large_bytes;
    want record;
    probe record;
    open_wants outbox.want[] := '{}';
    batching boolean := false;
    probes tid[] := '{}';
    picked tid[];
begin
    for want in
        select w, s.number, coalesce(s.publish_size, s.batch_size) as batch_size, s.probe_at is not null as probing,
               outbox.is_throttled(s.rate_limit, s.max_in_flight, held_until) as limited,
               case when num_nonnulls(s.probe_at, s.rate_limit, s.max_in_flight, held_until) > 0 then s.whole end as s
        from unnest(wants) w,
        lateral (select *, s as whole from outbox.subscriptions s, outbox.hold_of(number)
                 where number = w.subscription offset 0) s
        where w.count > 0 and s.active and s.needs <@ request.abilities and (held_until > now()) is not true
          and s.number <> all(array(select * from outbox.being_recovered()))
    loop
        if want.limited then
            continue when not outbox.take_throttle(want.s, request);
        end if;
        if want.probing then
            probe := outbox.pick_probe(want.s, request, case when room > 0 then 2147483647 else large end);
            if probe.probe is not null then
                probes := probes || probe.probe;
                room := room - probe.probe_size;
            end if;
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
                      and due >= to_timestamp(w.floor) and due <= now()
                      and outbox.is_claimable(lease, lease_until, request)
                    order by due limit w.count for update skip locked
                ) oldest
            ) p where p.bytes - p.size < w.bytes
        ) fitting where size <= large or large_bytes - size < room + reserve * is_first::integer
    );
    if batching then
        picked := outbox.with_followers(picked, open_wants, request);
    end if;
    return probes || picked;
end $$;

create or replace function outbox.lease(picked tid[], request outbox.poll_request, out deliveries text, out payloads bytea[])
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    refused outbox.delivery_key[];
begin
    with leased as (
        update outbox.pending p
        set lease = request.token, lease_until = clock_timestamp() + request.lease,
            size_cap = coalesce(p.size_cap, request.size_cap), watched = false,
            lost_leases = p.lost_leases + (p.lease is not null and (p.lost_leases < 2 or p.watched))::integer
        from unnest(picked) with ordinality chosen (row, place) where p.ctid = chosen.row
        returning p.*, chosen.place
    ), owners as materialized (
        select jsonb_object_agg(subscription, s.tenant) as tenants,
               jsonb_object_agg(subscription, true) filter (where s.self_service) as self_service
        from (select distinct subscription from leased) claimed
        left join lateral (select tenant, self_service from outbox.subscriptions where number = subscription offset 0) s on true
    )
    select json_agg(json_build_array(
               p.event_seq, p.subscription, coalesce(p.message_id, e.id), e.type, e.key, e.tenant,
               to_char(e.created_at at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'),
               greatest(0, date_part('epoch', now() - greatest(e.created_at, e.deliver_at))),
               outbox.read_trace(e.traceparent, e.tracestate), p.attempts, p.chunks_sent, p.size_cap,
               p.alone, p.unreadable, p.due is null, p.lost_leases,
               case when p.lost_leases > 0 or p.attempts > 0 or p.alone
                    then outbox.seconds_on_receipt(p.event_seq, p.subscription, p.message_id, p.event_id) is not null
                    else false end,
               case when not p.self_service then e.metadata::text end, p.position
           )) filter (where e.id is not null),
           array_agg(convert_to(e.payload::text, 'UTF8')) filter (where e.id is not null),
           array_agg((p.event_seq, p.subscription)::outbox.delivery_key) filter (where e.id is null)
    into deliveries, payloads, refused
    from (select leased.*, tenants ->> subscription::text as tenant,
                 self_service -> subscription::text is not null as self_service
          from leased, owners order by place) p
    left join lateral (
        select * from outbox.events where seq = p.event_seq and (id = p.event_id) is not false
           and outbox.may_receive(p.tenant, p.self_service, tenant, type, id)
           and (deliver_at is null or outbox.has_come(seq))
        offset 0
    ) e on true;

    if refused is not null then
        perform outbox.require_full_view();
        update outbox.pending p set lease = null, lease_until = null from unnest(refused) r
        where p.event_seq = r.event_seq and p.subscription = r.subscription;
        perform outbox.put_off_retimed(subscription) from (select distinct subscription from unnest(refused)) r;
        perform outbox.mend(array(
            select v::outbox.violation from unnest(refused) r,
            lateral (select * from outbox.violations()
                     where event_seq = r.event_seq and subscription = r.subscription offset 0) v
        )) where outbox.try_lock_lanes(); -- whoever has that lock may be waiting for these rows
    end if;
end $$;

create or replace function outbox.prospects(wants outbox.want[], request outbox.poll_request)
returns outbox.prospect[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    return array(
        select (
            w.subscription, s.version,
            case when next.due is not null then date_part('epoch', least(now() + '1 day', greatest(
                next.due, s.probe_at, s.held_until, now(),
                (select until + least(gap, make_interval(secs => coalesce(1 / s.rate_limit, 0))) from outbox.throttles t
                 where t.subscription = w.subscription and t.relay <> request.relay
                   and outbox.is_throttled(s.rate_limit, s.max_in_flight, s.held_until))
            )) - now()) end,
            date_part('epoch', least(next.due, now() - interval '100 ms')) - 0.00001,
            (s.held_until > now()) is true
        )::outbox.prospect
        from unnest(wants) w
        left join lateral (
            select version, probe_at, held_until, rate_limit, max_in_flight,
                   active and needs <@ request.abilities and number <> all(array(select * from outbox.being_recovered())) as served
            from outbox.subscriptions, outbox.hold_of(number) where number = w.subscription offset 0
        ) s on true
        left join lateral (
            select due from outbox.pending
            where s.served and subscription = w.subscription and due >= to_timestamp(w.floor)
              and outbox.is_claimable(lease, lease_until, request)
            order by due limit 1
        ) next on true
    );
end $$;

create or replace function outbox.widen_wants(request outbox.poll_request, routed integer[], since double precision)
returns outbox.want[] language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    return array(
        select (w.subscription, w.count, w.bytes, least(w.floor, since))::outbox.want
        from unnest(request.wants) w
    ) || array(
        select (
            fresh.number,
            case when fresh.number <> all(request.declined) and row_number() over () <= 32
                 then (request.first_want).count * (select coalesce(publish_size, batch_size) from outbox.subscriptions s where s.number = fresh.number)
                 else 0 end,
            (request.first_want).bytes, since
        )::outbox.want
        from (select unnest(routed) except select subscription from unnest(request.wants)) fresh (number)
    );
end $$;

create or replace procedure outbox.poll(
    request_json json, inout report text = null, inout deliveries text = null, inout payloads bytea[] = null
) language plpgsql as $$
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
            picked := outbox.pick(wants, request);
        end if;
        if cardinality(picked) > 0 then
            select * into deliveries, payloads from outbox.lease(picked, request);
        end if;
        prospects := outbox.prospects(wants, request);
    end if;

    if routed.busy then
        perform outbox.offer_left_over(request.relay, routed.subscriptions, since);
    end if;
    commit;
    report := json_build_array(routed.busy, routed.unmatched, prospects);
end $$;

create or replace function outbox.survey(relay_id uuid, abilities text[], open_lines integer[]) returns outbox.prospect[]
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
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
        ), json_populate_record(null::outbox.poll_request, json_build_object('relay', relay_id, 'abilities', abilities)))) p
    );
end $$;

create or replace function outbox.why_stopped(fault text, needs text[], relays bigint, is_served boolean) returns text language sql immutable
return coalesce(fault, case when relays = 0 then 'no relay is running'
                            when not is_served then 'no running relay has ' || outbox.in_words(needs) end);

create or replace function outbox.try_filters(
    trials outbox.filter_trial[], target integer, most integer,
    out passes outbox.filter_pass[], out stopped_after bigint
) language plpgsql stable set enable_nestloop = on set enable_memoize = off set enable_material = off as $$
declare
    deadline constant timestamptz := outbox.step_deadline();
    results no scroll cursor for
        select t.place, e.document is null as unreadable, array(
            select r.subscription from (select (unnest(t.paths)).*) p, lateral (
                select subscription from (
                    select distinct jsonb_hash(jsonb_array_elements(jsonb_path_query_array(e.document, p.path::jsonpath)))
                ) found (hash), lateral (
                    select subscription from outbox.routes
                    where tenant = p.tenant and pattern = p.pattern and path = p.path and value_hash = hash offset 0
                ) r
                union all
                select subscription from outbox.routes
                where tenant = p.tenant and pattern = p.pattern and path = p.path and e.document is null
                offset 0
            ) r
            where (r.subscription = target) is not false
              and (select e.document @> filter from outbox.subscriptions where number = r.subscription) is not false
        ) as subscriptions
        from unnest(trials) t,
        lateral (select outbox.as_jsonb(payload) as document from outbox.events where seq = t.seq offset 0) e;
    passer integer;
begin
    for result in results loop
        foreach passer in array result.subscriptions loop
            passes := array_append(passes, (result.place, passer, result.unreadable)::outbox.filter_pass);
        end loop;
        if cardinality(passes) >= most or clock_timestamp() > deadline then
            stopped_after := result.place;
            exit;
        end if;
    end loop;
end $$;

create or replace function outbox.match_events(
    seqs bigint[], sizes integer[], purpose text, target integer,
    out matches outbox.match[], out through bigint, out unmatched integer, out missing bigint[]
) language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
set enable_nestloop = off set enable_mergejoin = off
as $$
declare
    most_rows constant integer := 5000;
    most_bytes constant integer := 32 * 1024 * 1024;
begin
    with event as materialized (
        select e.*, place
        from unnest(seqs, sizes) with ordinality given (seq, size, place),
        lateral (select seq, id, coalesce(tenant, '') as tenant, type, deliver_at, created_at,
                        outbox.lane(tenant, key, deliver_at) as lane,
                        coalesce(given.size, octet_length(payload::text)) as size
                 from outbox.events where seq = given.seq offset 0) e
    ), any_kind as materialized (
        select tenant, type, routes.*, row_number() over so_far as kinds, sum(work) over so_far as total_work
        from (select tenant, type from event group by tenant, type order by min(place)) k,
        lateral (select array_agg(distinct subscription) filter (where path = '') as unfiltered,
                        array_agg((r.tenant, pattern, path)::outbox.filter_path) filter (where path <> '') as paths,
                        count(*) as work
                 from outbox.fitting_routes(k.tenant, k.type, target) r) routes
        window so_far as (rows unbounded preceding)
    ), kind as materialized (
        select * from any_kind limit (select kinds from any_kind where total_work >= most_rows limit 1)
    ), affordable as materialized (
        select case when cardinality(seqs) * (select max(work) from kind) > most_rows
                      or (select sum(size) from event) > most_bytes
        then (
            select max(place) from (
                select place, sum(work) over earlier as rows_before, sum(size) over earlier as bytes_before
                from event join kind using (tenant, type)
                window earlier as (order by place rows between unbounded preceding and 1 preceding)
            ) running where rows_before is null or (rows_before < most_rows and bytes_before < most_bytes)
        ) else cardinality(seqs) end as places
    ), tried as materialized (
        select * from outbox.try_filters(array(
            select (place, seq, paths)::outbox.filter_trial from event join kind using (tenant, type)
            where paths is not null and place <= (select places from affordable) order by place
        ), target, most_rows) where exists (select from kind where paths is not null)
    ), cut as materialized (
        select coalesce((select stopped_after from tried), places) as places from affordable
    ), pair as materialized (
        select e.*, unnest(unfiltered) as subscription, false as unreadable
        from event e join kind using (tenant, type) where place <= (select places from cut)
        union all
        select e.*, subscription, unreadable
        from (select distinct * from unnest((select passes from tried))) passed join event e using (place)
    ), taker as materialized (
        select p.*, s.* from (select distinct subscription, type from pair) p,
        lateral (select ordered, self_service, started_at,
                        case when purpose = 'replay' and target is not null then 0 else starting_seq end as first_seq,
                        (select min(next_seq) from (select next_seq from outbox.backfills
                         where subscription = number and purpose = 'route' offset 0) own) as backfilled_from
                 from outbox.subscriptions where number = p.subscription offset 0) s
        where not s.self_service or outbox.is_published(p.type)
    )
    select array_agg(
               (e.seq, e.id, subscription, e.size, case when s.ordered then e.lane end, e.deliver_at,
                e.unreadable, null, null)::outbox.match
           ),
           seqs[(select places from cut)],
           (select count(*) from event where place <= (select places from cut) and not starts_with(type, 'outbox.'))
               - count(distinct e.seq) filter (where not starts_with(e.type, 'outbox.')),
           case when (select count(*) from event) < cardinality(seqs)
                then array(select unnest(seqs) except select seq from event) end
    into matches, through, unmatched, missing
    from pair e join taker s using (subscription, type)
    where (e.seq >= s.first_seq or e.created_at > s.started_at) and (e.seq >= s.backfilled_from) is not true
      and not (s.self_service and outbox.is_hidden(e.id));
    perform outbox.require_full_view();
end $$;

create or replace function outbox.may_receive(
    subscription_tenant text, self_service boolean, event_tenant text, event_type text, event_id uuid
) returns boolean language sql stable
return outbox.fits_tenant(subscription_tenant, event_tenant)
   and (not self_service or outbox.is_for_tenants(event_type, event_id));

create or replace function outbox.shows_event(scope text, tenant text, event_type text, event_id uuid) returns boolean
language sql stable
return scope is null or (tenant = scope collate "C" and outbox.is_for_tenants(event_type, event_id));

create or replace function outbox.violations() returns setof outbox.violation language sql stable as $$
    select broken.rule, p.event_seq, p.subscription
    from outbox.pending p
    left join lateral (select number, tenant, self_service from outbox.subscriptions
                       where number = p.subscription offset 0) s on true
    left join lateral (select id, tenant, type from outbox.events where seq = p.event_seq offset 0) e on true,
    lateral (select case
        when s.number is null then
            case when (select true from outbox.removals where subscription = p.subscription) is null
                 then 'no subscription' end
        when e.id is null or e.id <> p.event_id then
            case when e.id is not null or (select true from outbox.retimed where event_seq = p.event_seq limit 1) is null
                 then 'no event' end
        when not outbox.fits_tenant(s.tenant, e.tenant) then 'wrong tenant'
        when not outbox.may_receive(s.tenant, s.self_service, e.tenant, e.type, e.id) then 'not for the tenant'
        when p.lane is not null and (p.due is not null or p.held) <> ((
            select position from outbox.pending ahead
            where ahead.subscription = p.subscription and ahead.lane = p.lane and ahead.position < p.position
            order by ahead.position desc limit 1
        ) is null) then case when p.due is null and not p.held then 'no head' else 'second head' end
    end as rule offset 0) broken
    where broken.rule is not null
    union all
    select 'dead letter with no event', event_seq, subscription from outbox.dead d
    where open and (select true from outbox.events where seq = d.event_seq) is null
    union all
    select 'below a floor', event_seq, null from outbox.unrouted
    where event_seq < (select max(routing_floor) from outbox.live_relays)
$$;

select outbox.carry_privileges(current_setting('outbox.privileges')::jsonb);

reset outbox.privileges;
