-- For the role of a sessionmaker that handlers use, if it is not the relay's.
grant usage on schema outbox to shop;
grant execute on function
    outbox.begin_handler, outbox.finish_handler, outbox.add_receipts, outbox.refuse_commit to shop;
