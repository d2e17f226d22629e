-- What limits one tenant, which is `scope`.

-- name: lock_endpoints
select pg_advisory_xact_lock(1869968484, hashtext(%(scope)s));

-- name: spend
-- No row comes back if a minute's calls have been spent already.
insert into outbox.allowances as a values (%(scope)s, %(action)s, clock_timestamp() + %(gap)s)
on conflict (tenant, action) do update set spent_until = greatest(a.spent_until, clock_timestamp()) + %(gap)s
where a.spent_until + %(gap)s <= clock_timestamp() + interval '1 minute' returning true as allowed;

-- name: wait
select date_part('epoch', max(spent_until) + %(gap)s - interval '1 minute' - clock_timestamp()) as seconds
from outbox.allowances where tenant = %(scope)s and action = %(action)s;

-- name: charge
update outbox.allowances set spent_until = spent_until + %(more)s where tenant = %(scope)s and action = %(action)s;

-- name: events_from
select count(*) from outbox.events where tenant = %(scope)s and seq >= %(starting_seq)s;

-- name: take_over_limits
-- For a new subscription: the tightest of each limit that an operator has put on the tenant's others,
-- or on those that it has removed since it last added one. A pause counts only if it is on all.
with removed as (
    update outbox.former_subscriptions f set operator_limits = null from outbox.former_subscriptions before
    where f.tenant = %(scope)s and f.operator_limits is not null and before.number = f.number
    returning before.operator_limits
), present as (
    select operator_limits, paused_with_all from outbox.subscriptions where tenant = %(scope)s and self_service
)
select key as setting, to_jsonb(trim_scale(min(value::numeric))) as most
from (select operator_limits from removed union all select operator_limits from present) others, jsonb_each_text(operator_limits)
where key <> 'active' or (select bool_and(operator_limits ->> 'active' is not null and not paused_with_all) from present)
group by key;
