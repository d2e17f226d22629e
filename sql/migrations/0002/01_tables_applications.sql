-- Metadata, handlers' receipts, and what applications' transactions leave for a relay to do.

-- The rule comes after the column, or Postgres would rewrite the table to check it.
create domain outbox.metadata as jsonb;

alter table outbox.events add column metadata outbox.metadata;

alter domain outbox.metadata add constraint "metadata is a JSON object of strings, of at most 4 KiB" check (
    value is null or (
        jsonb_typeof(value) = 'object' and not value @? 'strict $.* ? (@.type() != "string")'
        and octet_length(convert_to(value::text, 'UTF8')) <= 4096
    )
) not valid;

-- A new argument makes a new function. Dropping the old one would fail the calls that are under way.
alter function outbox.emit rename to emit_of_version_1;

alter table outbox.pending add column put_off boolean not null default false; -- by its destination, with no attempt spent

alter table outbox.subscriptions add column declared text[]; -- the settings that a handler's code gives

-- Each commits with a handler's changes, so its key lets them happen only once.
create table outbox.receipts (
    event_seq bigint,
    subscription integer,
    message_id uuid,
    seconds real not null,
    primary key (event_seq, subscription, message_id)
);

-- Events that were cancelled or rescheduled, and whose deliveries have yet to follow.
create table outbox.retimed (event_seq bigint not null);

create index retimed_by_event on outbox.retimed (event_seq);

-- Operations that need the queue's locks, asked for in a transaction that must not hold those.
create table outbox.errands (
    id bigint generated always as identity primary key,
    operation text not null,
    slice bigint[] not null, -- of events or dead letters
    subscription integer,
    new_ids boolean,
    made_at timestamptz not null default clock_timestamp(),
    tried_at timestamptz
);

-- A publication of all tables would forbid deleting from one that has no key.
alter table outbox.retimed replica identity full;
