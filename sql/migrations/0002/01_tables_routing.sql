-- What lets routing pass a burst, and find a filter by its value.

-- Both are hashes, and null in rows of version 1, so the indexes start empty.
alter table outbox.unrouted
    add column flow bigint, -- of the type, and in the low 31 bits of the tenant
    add column lane_hash bigint; -- of the tenant and key; null with no key

create index unrouted_flows on outbox.unrouted (flow, event_seq) where flow is not null;

create index unrouted_lanes on outbox.unrouted (lane_hash, event_seq) where lane_hash is not null;

-- The key comes back once the filters are indexed.
alter table outbox.routes
    drop constraint routes_pkey,
    add column path text collate "C" not null default '', -- to one leaf of the filter; '' with no filter
    add column value_hash integer not null default 0; -- of that leaf

create index backfills_by_progress on outbox.backfills (next_seq);
