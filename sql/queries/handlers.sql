-- name: begin_handler
-- What the last handler has SET must not reach this one.
set transaction isolation level read committed;
reset role;
reset all;
set local idle_in_transaction_session_timeout = {milliseconds};
set local statement_timeout = {milliseconds};
declare outbox_guard cursor with hold for select outbox.refuse_commit();

-- name: finish_handler
-- One message, so the lock on the lanes is never held while waiting for the relay.
-- What the handler has put off until COMMIT is done or dropped before that lock is taken.
set local statement_timeout = {milliseconds_left};
set constraints all immediate;
close all;
set local statement_timeout = {milliseconds};
select outbox.acknowledge({outcome});
commit;

-- name: abort_handler
rollback;
