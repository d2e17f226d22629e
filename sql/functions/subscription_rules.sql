-- What a subscription may hold.

create function outbox.tidy_subscription(s outbox.subscriptions) returns outbox.subscriptions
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

create function outbox.is_pattern(name text) returns boolean language sql immutable
return length(name) <= 255 and name ~ '^([A-Za-z0-9_.:/-]+([.][*])?|[*])$';

-- The first thing wrong with a subscription, in words that never quote it.
create function outbox.subscription_problem(s outbox.subscriptions) returns text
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

create function outbox.filter_problem(filter jsonb) returns text language plpgsql immutable as $$
declare
    most constant integer := 65536;
begin
    if filter @? 'strict $.**{2000}' then
        return 'filter is nested too deep';
    end if;
    -- Its numbers first, in a statement of their own: 1e100000 is short to store, and long to write out.
    if exists (select from (select sum(length(number::text)) over (rows unbounded preceding) as digits
                            from jsonb_path_query(filter, 'strict $.** ? (@.type() == "number")') number) so_far
               where digits > most) then
        return 'filter has numbers of over 64 KiB when written out';
    end if;
    return case when octet_length(filter::text) > most then 'filter must be at most 64 KiB' end;
end $$;

-- What is wrong with a change, given what the subscription was and what it holds.
create function outbox.change_problem(before outbox.subscriptions, s outbox.subscriptions) returns text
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
