-- What the console, the portal and the delivery log keep.

-- Portal tokens and browsers' sessions. Only digests are stored.
create table outbox.passes (
    digest text primary key,
    tenant text, -- null for the console
    expires_at timestamptz not null
);

create index passes_by_tenant on outbox.passes (tenant);

create index passes_by_expiry on outbox.passes (expires_at);

-- The forms that have been sent, so that a repeat gets the first one's answer.
create table outbox.submissions (
    digest text primary key,
    made_at timestamptz not null default now(),
    answer text -- sealed; null while it is being carried out
);

create index submissions_by_age on outbox.submissions (made_at);

-- Each call of a tenant's moves this time ahead, and one that would move it too far is refused.
create table outbox.allowances (
    tenant text,
    action text,
    spent_until timestamptz not null,
    primary key (tenant, action)
);

-- So that an event's history can still name a subscription that was removed.
create table outbox.former_subscriptions (
    number integer primary key,
    id uuid not null,
    name text,
    removed_at timestamptz not null default now(),
    tenant text,
    operator_limits jsonb -- of one that its tenant removed, until the tenant's next one takes them over
);

create index former_subscriptions_limited on outbox.former_subscriptions (tenant) where operator_limits is not null;

-- The latest state of each event for each subscription, removed ones included.
create view outbox.delivery_states as
select e.seq as event_seq, e.id as event_id, state.subscription, state.status, state.attempts,
       coalesce(state.error, (
           select a.error from outbox.attempt_log a
           where a.event_seq = e.seq and a.subscription = state.subscription and state.status = 'pending'
           order by a.finished_at desc limit 1
       )) as last_error,
       state.error_code, state.due as next_attempt_at, nullif(state.at, 'infinity') as finished_at
from outbox.events e
cross join lateral (
    select distinct on (subscription) * from (
        select subscription, 'pending' as status, attempts, null as error, null as error_code, due,
               'infinity'::timestamptz as at
        from outbox.pending where event_seq = e.seq and not held
        union all
        select subscription, 'delivered', attempt, null, null, null, finished_at
        from outbox.attempt_log where event_seq = e.seq and error_code is null
        union all
        select subscription, case when open then 'failed' else 'discarded' end, attempts, error, error_code, null, created_at
        from outbox.dead where event_seq = e.seq and replayed_at is null
    ) states order by subscription, at desc
) state;

create or replace view outbox.deliveries as
select d.event_id, s.id as subscription_id, d.status, d.attempts, d.last_error, d.next_attempt_at,
       case when d.status = 'delivered' then d.finished_at end as delivered_at
from outbox.delivery_states d join outbox.subscriptions s on s.number = d.subscription;
