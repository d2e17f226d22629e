-- Requests to make a subscription's retries due. There is no key, so that no request waits for another.
create table outbox.hastenings (
    subscription integer not null,
    asked boolean not null, -- by an operator
    made_at timestamptz not null default clock_timestamp(), -- what fails after this keeps its wait
    reached timestamptz -- the due time up to which it has been carried out
);

-- What a Retry-After has asked for. It has no key either, and is apart from the subscription's row,
-- which an open transaction may have locked.
create table outbox.holds (subscription integer not null, until timestamptz not null);

create index holds_by_subscription on outbox.holds (subscription, until);

-- Or a publication of all tables would forbid deletes.
alter table outbox.hastenings replica identity full;

alter table outbox.holds replica identity full;
