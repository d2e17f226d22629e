"""A database's other users may have given it any defaults."""

import json

import pytest

from outbox_relay import verify
from tests.support.outbox import Outbox, data_of

DEFAULTS = [
    {"intervalstyle": "iso_8601", "datestyle": "SQL, DMY", "timezone": "Pacific/Chatham"},
    {"intervalstyle": "sql_standard", "datestyle": "German", "extra_float_digits": "-15"},
    {"standard_conforming_strings": "off", "array_nulls": "off", "bytea_output": "escape"},
    {"search_path": "", "quote_all_identifiers": "on", "transform_null_equals": "on"},
    {"default_transaction_isolation": "serializable", "check_function_bodies": "off"},
]


@pytest.mark.parametrize("defaults", DEFAULTS, ids=lambda defaults: next(iter(defaults)))
def test_no_default_changes_what_the_product_does(empty_url, receiver, tmp_path, defaults):
    with Outbox(empty_url, receiver, tmp_path) as outbox:
        for name, value in defaults.items():
            database = outbox.db.info.dbname
            outbox.db.execute(f"alter database {database} set {name} = '{value}'")
        admin = outbox.admin
        admin.migrate()
        url = receiver.url.replace("//", "//user:pass@")
        times = ["--timeout", "1500ms", "--retry-schedule", "10ms,1d", "--rate-limit", "123.5"]
        added = json.loads(
            outbox.ok("subscription", "add", url, "--name", "s", "--type", "a.*", *times, "--json")
        )
        assert (added["timeout"], added["retry_schedule"]) == (1.5, [0.01, 86400])
        assert added["rate_limit"] == 123.5
        admin.subscriptions.rotate_secret("s", grace="1h")
        receiver.respond = lambda r: 500 if r.headers["webhook-attempt"] == "1" else 200
        outbox.ok("emit", "a.b", "1", "--key", "k", "--deliver-at", "2020-01-02T00:00Z")
        outbox.deliver()
        assert data_of(receiver.requests) == [1, 1]
        verify(receiver.requests[1].body, receiver.requests[1].headers, added["secret"])

        (story,) = admin.events.stories("k")
        assert story["deliver_at"].timestamp() == 1577923200
        assert [attempt["status"] for attempt in story["deliveries"][0]["history"]] == [500, 200]
        assert admin.status()["subscriptions"][0]["consecutive_failures"] == 0
        assert sum(step["delivered"] for step in admin.history()) == 1
        assert [row["check"] for row in admin.doctor() if not row["ok"]] == ["relays"]
        assert admin.subscriptions.test("s")["status"] == 500
        assert admin.events.replay(since="1h") == 1
        assert (admin.events.erase(key="k"), admin.prune("0"), admin.rekey()) == (1, 0, 1)
