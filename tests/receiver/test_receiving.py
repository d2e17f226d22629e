import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from standardwebhooks import Webhook

from outbox_relay import InvalidInput, InvalidSignature, receive_in_tx, verify
from outbox_relay.subscriptions.signing import new_secret
from tests.support.outbox import wait_until

SECRET, BODY = new_secret(), '{"é": 1}'


def signed(age=0):
    moment = datetime.now(UTC) - timedelta(seconds=age)
    return {
        "Webhook-Id": "one",
        "Webhook-Timestamp": str(int(moment.timestamp())),
        "Webhook-Signature": "v1a,other " + Webhook(SECRET).sign("one", moment, BODY),
    }


def test_verify_accepts_another_senders_signature_under_any_of_the_secrets():
    assert verify(BODY.encode(), signed(), SECRET) is None
    assert verify(BODY, signed(400), ["old", SECRET], tolerance=500) is None


@pytest.mark.parametrize(
    ("body", "age", "changes"),
    [
        (BODY + " ", 0, {}),
        (BODY, 310, {}),
        (BODY, -310, {}),
        (BODY, 0, {"Webhook-Id": "two"}),
        (BODY, 0, {"Webhook-Id": ""}),
        (BODY, 0, {"Webhook-Timestamp": "9" * 5000}),
        (BODY, 0, {"Webhook-Timestamp": str(int(time.time()) - 100)}),
        (BODY, 0, {"Webhook-Signature": "v1,é"}),
        (BODY, 0, {"Webhook-Signature": "v1,"}),
    ],
)
def test_verify_refuses_what_was_not_signed_lately(body, age, changes):
    with pytest.raises(InvalidSignature):
        verify(body, signed(age) | changes, SECRET)


@pytest.mark.parametrize("secret", ["", [], "whsec_", "whsec_abc"])
def test_verify_refuses_a_useless_secret(secret):
    with pytest.raises(InvalidInput):
        verify(BODY, signed(), secret)


def test_an_inbox_stands_alone_and_is_pruned(outbox, empty_url):
    for _ in "12":
        outbox.ok("migrate", "--inbox", database_url=empty_url)
    one, other = outbox.connect(empty_url), outbox.connect(empty_url)
    tables = one.execute("select tablename from pg_tables where schemaname = 'outbox'").fetchall()
    assert tables == [("inbox",)]

    assert receive_in_tx(one, "billing", "m")
    with ThreadPoolExecutor(1) as thread:
        repeat = thread.submit(receive_in_tx, other, "billing", "m")
        wait_until(lambda: outbox.value("select pg_blocking_pids(%s)", other.info.backend_pid))
        one.commit()
        assert repeat.result() is False
    assert receive_in_tx(other, "shipping", "m")
    other.execute("update outbox.inbox set received_at = '2020-01-01' where consumer = 'billing'")
    other.commit()

    pruned = outbox.ok("prune", "--inbox", "--older-than", "30d", database_url=empty_url)
    assert pruned == "Pruned 1 inbox row.\n"
    assert [receive_in_tx(one, name, "m") for name in ("billing", "shipping")] == [True, False]
