-- Finding the work that no signal has announced.

-- Every subscription with due work, found without floors, and those that the relay has open.
create function outbox.survey(relay_id uuid, abilities text[], open_lines integer[]) returns outbox.prospect[]
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
begin
    return array(
        select p from unnest(outbox.prospects(array(
            with recursive queued (number) as (
                (select subscription from outbox.pending where due is not null order by subscription, due limit 1)
                union all
                select (select subscription from outbox.pending where due is not null and subscription > number
                        order by subscription, due limit 1)
                from queued where number is not null
            )
            select (number, 0, 0, 0)::outbox.want
            from (select number from queued where number is not null union select unnest(open_lines)) known
        ), json_populate_record(null::outbox.poll_request, json_build_object('relay', relay_id, 'abilities', abilities)))) p
    );
end $$;

-- Routing may skip the numbers below a floor only if no transaction can still commit one.
-- A writer locks the table before it draws a number. So once every transaction that held that
-- lock when the sequence stood at `mark` has ended, nothing new appears at or below `mark`.
create type outbox.horizon as (mark bigint, writers text[], floor bigint);

create function outbox.advance_horizon(previous outbox.horizon) returns outbox.horizon
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set jit = off set plan_cache_mode = force_generic_plan
as $$
declare
    latest outbox.horizon;
begin
    latest.mark := outbox.next_event_seq() - 1;
    latest.writers := array(
        -- A transaction changes its name when it is prepared.
        select case when pid is null then 'prepared' else virtualtransaction end from pg_locks
        where relation = 'outbox.events'::regclass and mode = 'RowExclusiveLock'
          and database = (select oid from pg_database where datname = current_database())
    );
    if previous.mark is null or latest.mark < previous.mark then
        latest.floor := 0;
    elsif latest.writers && (previous.writers || 'prepared'::text) then
        latest := previous;
    else
        latest.floor := previous.mark + 1;
    end if;
    -- From the very start, since COPY can bring an event with a number of its own.
    latest.floor := least(latest.floor, (select min(event_seq) from outbox.unrouted));
    return latest;
end $$;

create procedure outbox.raise_routing_floor(inout horizon json) language plpgsql as $$
begin
    call outbox.begin_read_committed();
    horizon := to_json(outbox.advance_horizon(json_populate_record(null::outbox.horizon, horizon)));
end $$;
