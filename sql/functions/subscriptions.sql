-- The triggers on outbox.subscriptions.

create function outbox.is_sealed(value text) returns boolean language sql immutable
return value ~ '^sealed[.]v1[.][0-9a-f]{8}[.][A-Za-z0-9_-]+$';

create function outbox.without_credentials(url text) returns text language sql immutable
return regexp_replace(url, '^([a-z]+://)[^/?#]*@', E'\\1');

-- Random, not counted: after a failover, a counted one could come again with other settings.
create function outbox.new_version() returns integer language sql volatile
return uuid_hash(gen_random_uuid());

create function outbox.next_event_seq() returns bigint language sql volatile
return (select last_value + is_called::integer from outbox.events_seq_seq);

create function outbox.with_secrets_in_order(before outbox.subscriptions, s outbox.subscriptions)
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

create function outbox.check_subscription() returns trigger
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

create function outbox.resume_subscription() returns trigger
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

-- During a pause of all subscriptions, a new one joins it. So does one that its tenant resumes.
create function outbox.stay_paused_with_all() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    if (tg_op = 'INSERT' or (not old.active and outbox.is_tenants_change())) and exists (select from outbox.general_pause) then
        new.active := false;
        new.paused_with_all := true;
        new.operator_limits := new.operator_limits || case when new.self_service then '{"active": 0}'::jsonb else '{}' end;
    end if;
    return new;
end $$;

-- An operator may resume them one by one.
create function outbox.end_general_pause() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    if exists (select from outbox.general_pause) then
        delete from outbox.general_pause where not exists (select from outbox.subscriptions where paused_with_all);
    end if;
    return null;
end $$;

create function outbox.note_removal(s outbox.subscriptions) returns void language plpgsql as $$
begin
    insert into outbox.removals values (s.number) on conflict do nothing;
    insert into outbox.former_subscriptions (number, id, name, tenant, operator_limits)
    values (s.number, s.id, s.name, s.tenant, case when outbox.is_tenants_change() then nullif(s.operator_limits, '{}') end)
    on conflict do nothing;
end $$;

create function outbox.write_routes(s outbox.subscriptions) returns void language plpgsql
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

-- Locks no row that a relay writes, so an operator's open transaction holds up no delivery.
create function outbox.publish_subscription() returns trigger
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
    -- A new subscription too: events may be routed before its transaction commits.
    if tg_op = 'INSERT' or new.starting_seq < old.starting_seq then
        insert into outbox.backfills (subscription, next_seq) values (new.number, new.starting_seq);
    end if;
    perform outbox.ask_for_sweep();
    return null;
end $$;

create function outbox.remove_all_subscriptions() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    perform outbox.note_removal(s) from outbox.subscriptions s;
    perform outbox.ask_for_sweep();
    return null;
end $$;
