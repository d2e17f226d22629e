-- name: tables
create table orders (id integer primary key);
-- No unique key: only the inbox keeps an order from being shipped twice.
create table shipments (order_id integer);

-- name: order
insert into orders values (%s);

-- name: ship
insert into shipments values (%s);

-- name: orders
select count(*) from orders;

-- name: effects
select count(*) from shipments;

-- name: mismatches
select count(*) from orders
full join (select order_id, count(*) from shipments group by order_id) shipped on order_id = id
where id is null or count is distinct from 1;

-- name: backlog
select (select count(*) from outbox.unrouted) + (select count(*) from outbox.pending)
     + (select count(*) from outbox.backfills);
