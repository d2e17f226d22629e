from datetime import UTC, datetime, timedelta

import trustme

from outbox_relay import Admin
from tests.support.outbox import wait_until
from tests.support.tls import client_fields


def problems(outbox, long_transaction="5m", **settings):
    findings = Admin(**outbox.settings | settings).doctor(long_transaction)
    assert all(finding["mend"] for finding in findings if not finding["ok"])
    return {finding["check"]: finding["detail"] for finding in findings if not finding["ok"]}


def test_a_healthy_installation_passes(outbox):
    outbox.subscribe()
    outbox.spawn()
    assert "problem" not in outbox.ok("doctor")


def test_each_problem_is_found_and_named(outbox, empty_url, tmp_path):
    assert list(problems(outbox, database_url=empty_url)) == ["schema"]
    soon = datetime.now(UTC) + timedelta(days=3)
    outbox.subscribe(
        "https://127.0.0.1/",
        name="s",
        **client_fields(trustme.CA(), tmp_path / "k", not_after=soon),
    )
    holder = outbox.connect()
    holder.execute("set transaction isolation level repeatable read; select 1")
    found = problems(outbox, "0", encryption_key="00" * 32, allow_networks=())
    assert set(found) == {"relays", "vacuum", "secrets", "addresses", "certificates"}
    assert f"process {holder.info.backend_pid}" in found["vacuum"]
    assert f"{soon:%Y-%m-%d}" in found["certificates"]
    assert found["addresses"] == "s: 127.0.0.1 is not a public address"
    assert outbox.cli("doctor").returncode == 1

    outbox.subscribe("handler:absent")
    outbox.start()
    wait_until(lambda: "handler absent" in problems(outbox)["relays"])


def test_a_filling_notify_queue_is_found(own_server):
    deaf = own_server.connect(autocommit=True)
    deaf.execute("listen other")
    deaf.execute("begin")
    own_server.db.execute(
        "select pg_notify('other', n || repeat('x', 7000)) from generate_series(1, 1500) n"
    )
    assert "notify queue" in problems(own_server)
