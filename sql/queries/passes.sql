-- name: issue
-- A pass that is got with another ends no later, and the lock makes a revocation find it.
insert into outbox.passes
select %(digest)s, %(scope)s, now() + %(ttl)s::interval where %(parent)s::text is null
union all
select %(digest)s, tenant, expires_at
from (select * from outbox.passes where digest = %(parent)s and expires_at > now() for share) parent
returning expires_at;

-- name: check
select true as valid from outbox.passes where digest = %(digest)s and expires_at > now();

-- name: end
delete from outbox.passes where digest = %(digest)s;

-- name: revoke
delete from outbox.passes where tenant = %(scope)s returning true as revoked;
