-- What limits one tenant, which is `scope`.

-- name: lock_endpoints
select pg_advisory_xact_lock(1869968484, hashtext(%(scope)s));

-- name: spend
-- No row comes back if a minute's calls have been spent already.
insert into outbox.allowances as a values (%(scope)s, %(action)s, clock_timestamp() + %(gap)s)
on conflict (tenant, action) do update set spent_until = greatest(a.spent_until, clock_timestamp()) + %(gap)s
where a.spent_until + %(gap)s <= clock_timestamp() + interval '1 minute' returning true as allowed;
