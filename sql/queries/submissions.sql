-- name: begin
insert into outbox.submissions (digest) values (%(digest)s) on conflict do nothing returning true as is_first;

-- name: find
select answer, date_part('epoch', now() - made_at) as age from outbox.submissions where digest = %(digest)s;

-- name: finish
update outbox.submissions set answer = %(answer)s, made_at = now() where digest = %(digest)s;

-- name: forget
delete from outbox.submissions where digest = %(digest)s;
