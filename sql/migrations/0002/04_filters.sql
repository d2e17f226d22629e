-- Indexes each filter by its rarest leaf. One statement, since producers are waiting.
do $$
declare
    jit constant text := current_setting('jit');
begin
    set local jit = off; -- compiling it would take longer than running it
    update outbox.routes r set path = rarest.path, value_hash = rarest.value_hash
    from (
        select distinct on (number) * from (
            select s.number, leaf.*, count(*) over (partition by s.tenant, leaf.path, leaf.value_hash) as sharers
            from outbox.subscriptions s, outbox.filter_leaves(s.filter) leaf where s.filter is not null
        ) leaves order by number, sharers, commonness
    ) rarest
    where r.subscription = rarest.number;
    perform set_config('jit', jit, true);
end $$;

alter table outbox.routes add primary key (tenant, pattern, path, value_hash, subscription);
