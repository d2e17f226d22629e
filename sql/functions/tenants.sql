-- What a tenant may see, receive and change.

create function outbox.fits_tenant(subscription_tenant text, event_tenant text) returns boolean
language sql immutable
return coalesce(subscription_tenant, '') collate "C" in ('*', coalesce(event_tenant, '') collate "C");

-- A tenant is told of its own subscriptions, so the relay's notices need no publishing.
create function outbox.is_published(event_type text) returns boolean language plpgsql stable as $$
begin
    return starts_with(event_type, 'outbox.')
        or exists (select from outbox.event_types where name = any(outbox.patterns(event_type) collate "C"));
end $$;

create function outbox.is_hidden(id uuid) returns boolean language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    return exists (select from outbox.hidden where event_id = id);
end $$;

create function outbox.is_for_tenants(event_type text, event_id uuid) returns boolean language sql stable
return outbox.is_published(event_type) and not outbox.is_hidden(event_id);

-- Whether a subscription may be sent an event, whatever its types and filter.
create function outbox.may_receive(
    subscription_tenant text, self_service boolean, event_tenant text, event_type text, event_id uuid
) returns boolean language sql stable
return outbox.fits_tenant(subscription_tenant, event_tenant)
   and (not self_service or outbox.is_for_tenants(event_type, event_id));

-- `scope` is the tenant who is looking, or null for an operator.
create function outbox.shows_event(scope text, tenant text, event_type text, event_id uuid) returns boolean
language sql stable
return scope is null or (tenant = scope collate "C" and outbox.is_for_tenants(event_type, event_id));

create function outbox.shows_subscription(scope text, tenant text, self_service boolean) returns boolean
language sql immutable
return scope is null or (tenant = scope and self_service);

create function outbox.notice_types() returns text[] language sql immutable
return '{outbox.delivery.dead, outbox.subscription.disabled}'::text[];

-- When an operator takes a subscription back, what was said of it goes too.
create function outbox.hide_notices(s outbox.subscriptions) returns void language plpgsql as $$
begin
    insert into outbox.hidden (event_id, event_seq)
    select id, seq from outbox.events
    where tenant = s.tenant collate "C" and type = any(outbox.notice_types() collate "C")
      and case when starts_with(type, 'outbox.') then payload ->> 'subscription_id' end = s.id::text
    on conflict do nothing;
end $$;

-- The types that two names or patterns have in common, as one of the two; or null.
create function outbox.overlap(one text, other text) returns text language sql immutable
return case when other = any(outbox.patterns(one)) then one when one = any(outbox.patterns(other)) then other end;

create function outbox.catalogue_problem(before outbox.subscriptions, s outbox.subscriptions) returns text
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

-- `Admin` says so while it writes a subscription for a tenant.
create function outbox.is_tenants_change() returns boolean language sql stable
return current_setting('outbox.for_tenant', true) is not distinct from 'on';

-- Remembers a pause or a limit that an operator gives a self-service subscription, and holds its
-- tenant to it. There is a trigger for each such column, which it names.
create function outbox.hold_to_operators_limit() returns trigger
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

-- Reads only that subscription's rows, however much of the queue is another's.
create function outbox.queue_size(target integer, out count bigint, out oldest timestamptz) language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    select count(*), min(due) into count, oldest from outbox.pending where subscription = target and due is not null;
    count := count + (
        select count(*) from outbox.pending where subscription = target and lane is not null and due is null and not held
    );
end $$;
