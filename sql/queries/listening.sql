-- name: backend
select pg_backend_pid();

-- name: listen
listen outbox;

-- name: unlisten
unlisten outbox;

-- name: echo
select pg_notify('outbox', $1);

-- name: never_time_out
set idle_session_timeout = 0;

-- name: time_out_if_silent
set idle_session_timeout = '1min';

-- name: sleep
select outbox.try_to_sleep();

-- name: wake
select pg_advisory_unlock_all();
