-- Nothing here rewrites a large table, and the lock that holds up producers is taken last.

-- Gives way and tries again, for up to a minute, so that nobody waits long behind it.
create function outbox.lock_patiently(tables text, mode text, patience text) returns void
language plpgsql set lock_timeout = 0 as $$
declare
    deadline constant timestamptz := clock_timestamp() + '1 minute';
begin
    perform set_config('lock_timeout', patience, true);
    loop
        begin
            execute 'lock table ' || tables || ' in ' || mode || ' mode';
            return;
        exception when lock_not_available or deadlock_detected then
            if clock_timestamp() > deadline then
                raise lock_not_available using message = 'another transaction keeps a lock on ' || tables;
            end if;
        end;
        perform pg_sleep(0.3 + random());
    end loop;
end $$;

-- This one holds up nobody but autovacuum, which gives way only to a wait of over a second.
select outbox.lock_patiently('outbox.events, outbox.pending, outbox.subscriptions', 'share update exclusive', '5s');

select outbox.lock_patiently(
    'outbox.subscriptions, outbox.pending, outbox.relays, outbox.migrations', 'access exclusive', '400ms'
);

alter table outbox.migrations add column oldest_release text; -- that can use this version

-- The login roles whose transactions send no NOTIFY.
create table outbox.quiet_roles (role name primary key);

-- The catalogue: the types that tenants may see. A name may be a pattern.
create table outbox.event_types (
    name text collate "C" primary key,
    description text,
    schema json,
    example json,
    published_at timestamptz not null default now(),
    provisional boolean not null default false -- published by this migration, not by an operator
);

-- Events that their tenant does not see: notices about an operator's subscriptions, and those that
-- it has erased while an operator's subscription still waited for them.
create table outbox.hidden (
    event_id uuid primary key,
    event_seq bigint not null,
    erased boolean not null default false
);

create index hidden_erased on outbox.hidden (event_seq) where erased;

alter table outbox.pending
    add column event_id uuid, -- a number can be reused, and this cannot; null in rows of version 1
    add column lost_leases smallint not null default 0, -- in a row, with no outcome
    add column watched boolean not null default false; -- its relay is running it alone

alter table outbox.relays
    add column abilities text[] not null default '{}', -- see outbox.needs
    add column lease interval,
    add column timeout interval,
    add column routing_floor bigint;

create or replace view outbox.live_relays as select * from outbox.relays where seen_at > now() - interval '10 seconds';

-- Owned by no column, so that TRUNCATE … RESTART IDENTITY never hands a number out again.
create sequence outbox.subscription_numbers as integer;

select setval('outbox.subscription_numbers', greatest(last_value, highest), is_called or highest is not null)
from outbox.subscriptions_number_seq, (select max(number) from outbox.subscriptions) s (highest);

drop trigger check_subscription on outbox.subscriptions;

drop trigger publish_subscription on outbox.subscriptions;

alter table outbox.subscriptions
    alter column number drop identity,
    add column description text,
    add column self_service boolean not null default false, -- its tenant manages it

    -- Kept by the relay.
    add column failing_event bigint, -- while all the failures in a row are of one event
    add column outage_since timestamptz, -- these two leave idle time out; see outbox.with_failures
    add column outage_until timestamptz,

    -- Private.
    add column needs text[] not null default '{}',
    add column started_at timestamptz, -- when starting_seq was set, unless that lay ahead
    add column operator_limits jsonb not null default '{}'; -- see outbox.hold_to_operators_limit

-- Version 1 did not record who added a row, and let a tenant manage all of its webhooks.
update outbox.subscriptions
set self_service = starts_with(url, 'http') and coalesce(tenant, '*') <> '*',
    needs = array[case when starts_with(url, 'handler') then url else 'webhook' end],
    started_at = case when starting_seq <= (select last_value + is_called::integer from outbox.events_seq_seq)
                      then clock_timestamp() end;

-- A tenant's names are its own, so that it can neither guess nor take an operator's.
drop index outbox.subscriptions_name;

create unique index subscriptions_name on outbox.subscriptions (name, coalesce(tenant, ''), self_service);

create index subscriptions_probed on outbox.subscriptions (probe_at) where probe_at is not null;

insert into outbox.event_types (name, provisional)
select '*', true where exists (select from outbox.subscriptions where self_service);

insert into outbox.hidden (event_id, event_seq)
select id, seq from outbox.events e
where type in ('outbox.delivery.dead', 'outbox.subscription.disabled') and tenant is not null and not exists (
    select from outbox.subscriptions s where s.id::text = e.payload ->> 'subscription_id' and s.self_service
);
