-- Each new relation gets the owner and privileges of an older one that has the same users.
select outbox.set_privileges(kind || ' ' || new.oid::regclass, coalesce(new.relacl, acldefault(code, new.relowner)),
                             old.relowner, coalesce(old.relacl, acldefault(code, old.relowner)))
from (values
    ('table', 'r'::"char", 'outbox.quiet_roles', 'outbox.routes'),
    ('table', 'r', 'outbox.event_types', 'outbox.subscriptions'),
    ('table', 'r', 'outbox.general_pause', 'outbox.subscriptions'),
    ('table', 'r', 'outbox.hidden', 'outbox.pending'),
    ('table', 'r', 'outbox.erased_keys', 'outbox.pending'),
    ('table', 'r', 'outbox.hastenings', 'outbox.pending'),
    ('table', 'r', 'outbox.holds', 'outbox.pending'),
    ('table', 'r', 'outbox.receipts', 'outbox.pending'),
    ('table', 'r', 'outbox.retimed', 'outbox.pending'),
    ('table', 'r', 'outbox.errands', 'outbox.pending'),
    ('table', 'r', 'outbox.passes', 'outbox.known_keys'),
    ('table', 'r', 'outbox.submissions', 'outbox.known_keys'),
    ('table', 'r', 'outbox.allowances', 'outbox.subscriptions'),
    ('table', 'r', 'outbox.former_subscriptions', 'outbox.subscriptions'),
    ('table', 'r', 'outbox.delivery_states', 'outbox.pending'),
    ('sequence', 's', 'outbox.errands_id_seq', 'outbox.positions'),
    ('sequence', 's', 'outbox.subscription_numbers', 'outbox.positions')
) pairs (kind, code, new_name, old_name)
join pg_class new on new.oid = new_name::regclass
join pg_class old on old.oid = old_name::regclass
order by kind desc; -- a table's own sequence changes owner only with the table

select outbox.set_privileges('routine ' || new.oid::regprocedure, coalesce(new.proacl, acldefault('f', new.proowner)),
                             old.proowner, coalesce(old.proacl, acldefault('f', old.proowner)))
from pg_proc new, pg_proc old
where new.proname = 'emit' and new.pronamespace = old.pronamespace and old.oid = 'outbox.emit_of_version_1'::regproc;

select outbox.set_privileges('domain outbox.metadata', coalesce(new.typacl, acldefault('T', new.typowner)),
                             old.typowner, coalesce(old.typacl, acldefault('T', old.typowner)))
from pg_type new, pg_type old where new.oid = 'outbox.metadata'::regtype and old.oid = 'outbox.payload'::regtype;

create trigger check_subscription before insert or update on outbox.subscriptions
    for each row execute function outbox.check_subscription();

do $$
declare
    setting text;
begin
    foreach setting in array array['active', 'timeout', 'max_attempts', 'max_in_flight', 'rate_limit'] loop
        execute 'create trigger limit_' || setting || ' before insert or update of ' || setting
            || ' on outbox.subscriptions for each row when (new.self_service)'
            || ' execute function outbox.hold_to_operators_limit(' || setting || ')';
        execute 'create trigger hand_over_' || setting || ' before update of self_service'
            || ' on outbox.subscriptions for each row when (new.self_service and not old.self_service)'
            || ' execute function outbox.hold_to_operators_limit(' || setting || ')';
    end loop;
end $$;

-- Triggers run in the order of their names, and this one must see what the others have decided.
create trigger stay_paused_with_all before insert or update of active on outbox.subscriptions
    for each row when (new.active) execute function outbox.stay_paused_with_all();

create trigger end_general_pause after update of active on outbox.subscriptions
    for each row when (old.paused_with_all and new.active) execute function outbox.end_general_pause();

create trigger end_hold after update of active on outbox.subscriptions
    for each row when (new.active) execute function outbox.end_hold();

create trigger publish_subscription after insert or update or delete on outbox.subscriptions
    for each row execute function outbox.publish_subscription();

create trigger remove_all_subscriptions before truncate on outbox.subscriptions
    execute function outbox.remove_all_subscriptions();

create trigger refuse_changed_event before update on outbox.events for each row
    when ((new.seq, new.id, new.type, new.key, new.tenant, new.deliver_at)
          is distinct from (old.seq, old.id, old.type, old.key, old.tenant, old.deliver_at))
    execute function outbox.refuse_changed_event();

create trigger drop_erased_repeat after insert on outbox.events
    for each row when (new.idempotency_key is not null) execute function outbox.drop_erased_repeat();

create trigger forget_all_events after truncate on outbox.events execute function outbox.forget_all_events();

-- Version 1 may have queued, for a tenant's own subscription, a notice that is now hidden from it.
select outbox.mend(array(
    select ('not for the tenant', p.event_seq, p.subscription)::outbox.violation
    from outbox.hidden join outbox.pending p using (event_seq) join outbox.subscriptions s on s.number = p.subscription
    where s.self_service and exists (
        select from outbox.routes r join outbox.subscriptions taker on taker.number = r.subscription
        where starts_with(r.pattern, 'outbox.') and taker.self_service
    )
));
