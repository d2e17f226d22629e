-- The receiver's half of exactly once. It stands alone, so a receiver needs nothing else.

create schema if not exists outbox;

create table if not exists outbox.inbox (
    consumer text not null,
    message_id text not null,
    received_at timestamptz not null default now(),
    primary key (consumer, message_id)
);

create index if not exists inbox_by_age on outbox.inbox (received_at);
