-- name: plain_rows
select number, id, version, secret_is_text, signing, {columns} from outbox.subscriptions
where needs_sealing and number > %s::bigint order by number limit 200;

-- name: store_sealed
select outbox.store_sealed(%s);

-- name: all_rows
select id, name, version, secret_is_text, signing, {columns} from outbox.subscriptions;

-- name: store
update outbox.subscriptions
set ({columns}) = (select {columns} from jsonb_populate_record(null::outbox.subscriptions, %(row)s))
where id = (select id from outbox.subscriptions where id = %(id)s and version = %(version)s
            for no key update skip locked);

-- name: lock_keys
select set_config('idle_in_transaction_session_timeout', '5s', true), pg_advisory_xact_lock(1869968482, 4);

-- name: known_keys
select fingerprint from outbox.known_keys;

-- name: add_key
insert into outbox.known_keys values (%(fingerprint)s) on conflict do nothing;

-- name: keep_only_key
delete from outbox.known_keys where fingerprint <> %s;
