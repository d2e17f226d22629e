-- Requests to make a subscription's retries due. There is no key, so that no request waits for another.
create table outbox.hastenings (
    subscription integer not null,
    asked boolean not null, -- by an operator
    made_at timestamptz not null default clock_timestamp(), -- what fails after this keeps its wait
    reached timestamptz -- the due time up to which it has been carried out
);

alter table outbox.hastenings replica identity full; -- or a publication of all tables would forbid deletes
