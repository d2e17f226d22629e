-- Making retries due before their time.

-- Unless an operator asks, each retry is hastened only once. Otherwise events that always fail
-- would open the circuit together, again and again, and spend days of attempts in a minute.
create function outbox.hasten_retries(target integer, asked boolean = true) returns void
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    rows constant tid[] := array(
        select ctid from outbox.pending
        where subscription = target and due > now() and (attempts > 0 or alone) and lease is null
          and (asked or not hastened)
        for update skip locked
    );
begin
    update outbox.pending set due = clock_timestamp(), hastened = not asked where ctid = any(rows);
end $$;
