-- Makes a restored copy safe to run. Each is one statement of one transaction, in this order.

-- name: lock
lock table outbox.relays, outbox.subscriptions, outbox.pending, outbox.unrouted in exclusive mode;

-- name: relays
select count(*) from outbox.live_relays;

-- name: disarm_subscriptions
-- The table makes a new secret.
update outbox.subscriptions
set active = false, paused_with_all = false, url = split_part(outbox.without_credentials(url), '?', 1),
    secret = null, old_secrets = '[]',
    headers = null, options = null, oauth2 = null, client_cert_pem = null, client_key_ref = null, client_key_ciphertext = null
returning number;

-- name: drop_queues_and_keys
with pending as (delete from outbox.pending returning *),
     recorded as (insert into outbox.dead (event_seq, subscription, attempts, error_code, error, discarded_at)
                  select event_seq, subscription, attempts, 'SANITIZED', 'dropped when this copy was sanitized', now()
                  from pending where not held),
     unrouted as (delete from outbox.unrouted),
     backfills as (delete from outbox.backfills), errands as (delete from outbox.errands),
     retimed as (delete from outbox.retimed), hastenings as (delete from outbox.hastenings),
     general_pause as (delete from outbox.general_pause),
     letters as (update outbox.dead set discarded_at = now() where open),
     passes as (delete from outbox.passes), submissions as (delete from outbox.submissions)
delete from outbox.known_keys;
