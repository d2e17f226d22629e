def test_the_migration_indexes_each_filter_by_its_rarest_leaf(old):
    old.db.execute(
        "insert into outbox.subscriptions (url, filter) select 'handler:h', "
        "jsonb_build_object('at', 'eu', 'shop', n) from generate_series(1, 20) n"
    )
    old.db.execute("""insert into outbox.subscriptions (url, filter)
                      values ('handler:h', '{"tags": []}'), ('handler:h', null)""")
    old.emit({"at": "eu", "shop": 7, "tags": [1]})
    old.emit({"at": "us", "shop": 8})
    old.admin.migrate()
    old.route()
    paths = old.rows("select path, count(*) from outbox.routes group by 1 order by 1")
    assert paths == [("", 1), ('$."shop"', 20), ("$.type()", 1)]
    queued = old.rows("select event_seq, subscription from outbox.pending order by 1, 2")
    assert queued == [(1, 7), (1, 21), (1, 22), (2, 22)]
