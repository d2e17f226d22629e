-- Making retries due before their time.

-- Only a request, since the caller may be an operator's open transaction, which must lock no delivery.
create function outbox.hasten_retries(target integer, asked boolean = true) returns void language plpgsql as $$
begin
    insert into outbox.hastenings (subscription, asked) values (target, asked);
end $$;

-- Unless an operator asks, each retry is hastened only once. Otherwise events that always fail
-- would open the circuit together, again and again, and spend days of attempts in a minute.
create function outbox.hasten_some(request outbox.hastenings, most integer, out done integer, out reached timestamptz)
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    rows tid[];
begin
    select array_agg(ctid), count(*), max(due) into rows, done, reached from (
        select ctid, due from outbox.pending p
        where subscription = request.subscription and due >= greatest(now(), request.reached)
          and (attempts > 0 or alone or put_off) and lease is null and (request.asked or not (hastened or put_off))
          and (select true from outbox.attempt_log a
               where a.event_seq = p.event_seq and a.subscription = p.subscription
                 and a.finished_at > request.made_at limit 1) is null
        order by due limit most for update skip locked
    ) waiting;
    update outbox.pending set due = clock_timestamp(), hastened = not request.asked where ctid = any(rows);
end $$;

-- Carries out one slice of the requests. `more` is false when none was left.
create procedure outbox.hasten(inout more boolean = null) language plpgsql as $$
declare
    most constant integer := 2000;
    budget integer := most;
    request tid;
    slice record;
begin
    call outbox.begin_read_committed();
    more := false;
    foreach request in array array(select ctid from outbox.hastenings limit 500 for update skip locked) loop
        more := true;
        slice := outbox.hasten_some((select h from outbox.hastenings h where ctid = request), budget);
        budget := budget - slice.done;
        if budget = 0 then
            update outbox.hastenings set reached = slice.reached where ctid = request;
            exit;
        end if;
        delete from outbox.hastenings where ctid = request;
    end loop;
    perform outbox.ask_for_sweep() where budget < most;
    commit;
end $$;
