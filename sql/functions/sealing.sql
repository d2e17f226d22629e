-- Storing the secrets that a relay has sealed.

-- Each row has an id, the version that was read, and `sealed` columns. One that has changed or is
-- locked is left for later. Returns how many the table refused.
create function outbox.store_sealed(rows jsonb) returns integer language plpgsql as $$
declare
    columns constant text := (select string_agg(quote_ident(name), ', ') from jsonb_object_keys(rows -> 0 -> 'sealed') name);
    given record;
    before record;
begin
    for given in select * from jsonb_to_recordset(rows) r (id uuid, version integer, sealed jsonb) loop
        select version, fault into before from outbox.subscriptions
        where id = given.id and version = given.version and needs_sealing for no key update skip locked;
        continue when not found;
        execute 'update outbox.subscriptions set (' || columns || ') = (select ' || columns
             || ' from jsonb_populate_record(null::outbox.subscriptions, $1)) where id = $2' using given.sealed, given.id;
        -- No setting has changed, so relays may keep what they have claimed.
        update outbox.subscriptions set version = before.version, fault = before.fault where id = given.id;
    end loop;
    return 0;
exception when check_violation then
    if jsonb_array_length(rows) = 1 then
        return 1;
    end if;
    return (select sum(outbox.store_sealed(jsonb_build_array(one))) from jsonb_array_elements(rows) one);
end $$;
