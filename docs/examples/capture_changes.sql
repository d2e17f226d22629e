-- Emits customer.insert, customer.update and customer.delete for every change to `customers`.
create function emit_customer_change() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    customer record := coalesce(new, old);
begin
    if new.id <> old.id then
        perform outbox.emit('customer.delete', jsonb_build_object('id', old.id, 'email', old.email), key => old.id);
    end if;
    if to_jsonb(new) is distinct from to_jsonb(old) then
        perform outbox.emit(
            'customer.' || lower(tg_op),
            -- Name the columns, so that one added later is not sent by accident.
            jsonb_build_object('id', customer.id, 'email', customer.email),
            key => customer.id
        );
    end if;
    return null;
end $$;

revoke execute on function emit_customer_change from public;

create trigger emit_change after insert or update or delete on customers
    for each row execute function emit_customer_change();
