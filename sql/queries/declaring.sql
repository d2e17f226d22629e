-- name: lock
-- So that replicas which start together add one row between them.
select set_config('idle_in_transaction_session_timeout', '5s', true), pg_advisory_xact_lock(1869968482, 5);

-- name: find
select number, declared from outbox.subscriptions where url = %(url)s;

-- name: insert
-- From the oldest event that is not yet routed.
insert into outbox.subscriptions ({columns})
select {columns} from jsonb_populate_record(null::outbox.subscriptions, jsonb_build_object('starting_seq', least(
    (select min(event_seq) from outbox.unrouted), (select last_value + 1 from outbox.routed_mark), outbox.next_event_seq()
)) || %(row)s) returning number;

-- name: skip_routed
-- Later events than that one may have been routed already.
update outbox.backfills set next_seq = greatest(next_seq, (select last_value + 1 from outbox.routed_mark))
where subscription = %(number)s;

-- name: update
-- Only if something differs, since every update makes relays load it again.
update outbox.subscriptions
set ({columns}) = (select {columns} from jsonb_populate_record(null::outbox.subscriptions, %(row)s))
where number = %(number)s
  and not exists (select {columns} intersect select {columns} from jsonb_populate_record(null::outbox.subscriptions, %(row)s));
