-- Operations that were asked for in an application's transaction, and that a relay carries out.
-- A recovery is always one, since nothing may be sent to its subscription until all of it is queued.

create function outbox.being_recovered() returns table (subscription integer) language sql stable as $$
    select subscription from outbox.errands where operation = 'recover'
$$;

-- Carries out the oldest, or the oldest for `target`, in the transaction that deletes it. Recoveries
-- go first. `more` is false when none was left.
create procedure outbox.run_errand(target integer = null, inout more boolean = null) language plpgsql as $$
declare
    errand outbox.errands;
    seqs bigint[];
    done integer;
begin
    call outbox.begin_read_committed();
    -- One that meets a lock fails this call. Noted beforehand, it then goes behind the others.
    update outbox.errands set tried_at = clock_timestamp()
    where id = (select id from outbox.errands where target is null or subscription = target
                order by tried_at nulls first, operation <> 'recover', id limit 1 for update skip locked)
    returning * into errand;
    more := found;
    commit;
    set transaction isolation level read committed;
    perform outbox.borrow_lanes();
    delete from outbox.errands where id = errand.id returning * into errand;
    -- The numbering of events may have been restarted meanwhile.
    seqs := array(select seq from outbox.events where seq = any(errand.slice) and created_at <= errand.made_at);
    case errand.operation
        when 'replay_dead' then call outbox.replay_dead(errand.slice, done);
        when 'discard_dead' then call outbox.discard_dead(errand.slice, done);
        when 'resend' then perform outbox.resend_some(seqs, errand.subscription, errand.new_ids);
        when 'recover' then perform outbox.recover_some(seqs, errand.subscription);
        when 'erase' then call outbox.erase(seqs, done);
        when 'erase_for_tenant' then call outbox.erase_for_tenant(seqs, done);
        when 'replay_events' then
            errand.slice := (outbox.replay_some(seqs, errand.subscription, errand.new_ids)).rest;
            errand.tried_at := null;
            insert into outbox.errands overriding system value select errand.* where cardinality(errand.slice) > 0;
        else null;
    end case;
    commit;
end $$;
