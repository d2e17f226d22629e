-- psql "$OUTBOX_DATABASE_URL" -v url=… -v secret=… -v contract=… -f subscriptions.sql
insert into outbox.subscriptions
    (url, secret, event_types, filter, envelope, body_signature, header_prefix, max_attempts)
values
    (:'url', :'secret', '{contract.event}',
     jsonb_build_object('contract_id', :'contract', 'event_name', 'transfer'),
     'raw', 'sha256', 'X-Lumenqraph', 6),
    (:'url', :'secret', '{contract.upgraded}',
     jsonb_build_object('contract_id', :'contract'),
     'raw', 'sha256', 'X-Lumenqraph', 6);
