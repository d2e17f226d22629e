-- Nothing here rewrites a large table, and what takes long is done before the tables are locked.

-- The login roles whose transactions send no NOTIFY.
create table outbox.quiet_roles (role name primary key);

-- Has its one row from a pause of all subscriptions until the last of them is resumed.
create table outbox.general_pause (only_row boolean primary key default true check (only_row));

-- The catalogue: the types that tenants may see. A name may be a pattern.
create table outbox.event_types (
    name text collate "C" primary key,
    description text,
    schema json,
    example json,
    published_at timestamptz not null default now(),
    provisional boolean not null default false, -- published by this migration, not by an operator
    applied boolean not null default false -- made by `apply`
);

-- Events that their tenant does not see: notices about an operator's subscriptions, and those that
-- it has erased while an operator's subscription still waited for them.
create table outbox.hidden (
    event_id uuid primary key,
    event_seq bigint not null,
    erased boolean not null default false
);

create index hidden_erased on outbox.hidden (event_seq) where erased;

-- Digests of the idempotency keys of events that tenants have erased, which still stop a repeat.
create table outbox.erased_keys (digest bytea primary key, erased_at timestamptz not null default now());

create index erased_keys_by_age on outbox.erased_keys (erased_at);

-- Version 1 did not record who added a subscription, and let a tenant manage all of its webhooks.
create function outbox.was_self_service(s outbox.subscriptions) returns boolean language sql immutable
return starts_with(s.url, 'http') and coalesce(s.tenant, '*') <> '*';

create procedure outbox.hide_notices(from_seq bigint) language sql as $$
    insert into outbox.hidden (event_id, event_seq)
    select id, seq from outbox.events e
    where type in ('outbox.delivery.dead', 'outbox.subscription.disabled') and seq >= from_seq and tenant is not null
      and not exists (
          select from outbox.subscriptions s where s.id::text = e.payload ->> 'subscription_id' and outbox.was_self_service(s)
      )
    on conflict do nothing
$$;

-- Producers wait from the lock to the commit. So the notices are hidden before it, but for those
-- that come meanwhile.
do $$
declare
    tables constant regclass[] := '{outbox.events, outbox.pending, outbox.subscriptions, outbox.relays,
                                    outbox.migrations, outbox.unrouted, outbox.routes, outbox.backfills}';
    newest constant bigint := (select last_value from outbox.events_seq_seq);
begin
    perform outbox.outwait('{outbox.events}', clock_timestamp() + '1 minute');
    call outbox.hide_notices(0);
    perform outbox.lock_patiently(tables, clock_timestamp() + '1 minute');
    call outbox.hide_notices(newest);
end $$;

alter table outbox.migrations add column oldest_release text; -- that can use this version

alter table outbox.pending
    add column event_id uuid, -- a number can be reused, and this cannot; null in rows of version 1
    add column lost_leases smallint not null default 0, -- in a row, with no outcome
    add column watched boolean not null default false, -- its relay is running it alone
    add column queued_at timestamptz not null default now();

alter table outbox.relays
    add column abilities text[] not null default '{}', -- see outbox.needs
    add column lease interval,
    add column timeout interval,
    add column routing_floor bigint,
    add column delivered_per_second double precision not null default 0, -- over its last minute
    add column failed_per_second double precision not null default 0,
    add column paces jsonb not null default '{}'; -- subscription number: [requests at once, why no more]

create or replace view outbox.live_relays as select * from outbox.relays where seen_at > now() - interval '10 seconds';

-- Owned by no column, so that TRUNCATE … RESTART IDENTITY never hands a number out again.
create sequence outbox.subscription_numbers as integer;

select setval('outbox.subscription_numbers', greatest(last_value, highest), is_called or highest is not null)
from outbox.subscriptions_number_seq, (select max(number) from outbox.subscriptions) s (highest);

drop trigger check_subscription on outbox.subscriptions;

drop trigger publish_subscription on outbox.subscriptions;

-- A default fills a column at no cost. These first ones suit customers' rows, which may be many.
alter table outbox.subscriptions
    alter column number drop identity,
    add column description text,
    add column topic text,
    add column options jsonb,
    add column signing text not null default 'hmac',
    add column oauth2 jsonb,
    add column transform text,
    add column expire_after interval,
    add column self_service boolean not null default true, -- its tenant manages it

    -- Kept by the relay.
    add column public_key text, -- of an Ed25519 secret; written when that is sealed
    add column last_error text, -- of the failures in a row
    add column failing_event bigint, -- while all the failures in a row are of one event
    add column outage_since timestamptz, -- these two leave idle time out; see outbox.with_failures
    add column outage_until timestamptz,

    -- Private.
    add column applied boolean not null default false, -- made by `apply`
    add column paused_with_all boolean not null default false,
    add column publish_size integer, -- see outbox.publish_size
    add column needs text[] not null default '{webhook}',
    add column started_at timestamptz default now(), -- when starting_seq was set, unless that lay ahead
    add column operator_limits jsonb not null default '{}'; -- see outbox.hold_to_operators_limit

alter table outbox.subscriptions
    alter column self_service set default false,
    alter column needs set default '{}',
    alter column started_at drop default;

update outbox.subscriptions s
set self_service = false, needs = case when starts_with(url, 'handler') then array[url] else needs end
where not outbox.was_self_service(s);

update outbox.subscriptions set started_at = null
where starting_seq > (select last_value + is_called::integer from outbox.events_seq_seq);

-- A tenant's names are its own, so that it can neither guess nor take an operator's.
drop index outbox.subscriptions_name;

create unique index subscriptions_name on outbox.subscriptions (name, coalesce(tenant, ''), self_service);

create index subscriptions_probed on outbox.subscriptions (probe_at) where probe_at is not null;

create index subscriptions_paused_with_all on outbox.subscriptions (number) where paused_with_all;

insert into outbox.event_types (name, provisional)
select '*', true where exists (select from outbox.subscriptions where self_service);

drop routine outbox.outwait, outbox.lock_patiently, outbox.was_self_service, outbox.hide_notices;
