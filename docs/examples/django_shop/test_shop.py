import pytest
from django.db import connection
from psycopg.conninfo import make_conninfo

from outbox_relay import Admin
from outbox_relay.testing import (
    RecordingReceiver,
    assert_emitted,
    deliver_until_idle,
    emitted,
    reset_schema,
)


@pytest.mark.django_db
def test_only_a_request_that_succeeds_emits(client):
    assert client.post("/orders/1001/pay").status_code == 404
    assert emitted(connection) == []
    client.post("/orders/42/pay")
    assert_emitted(emitted(connection), "order.paid", key="42", payload={"id": 42})


@pytest.fixture
def outbox_url(transactional_db):
    """A relay sees only what is committed. Django does not flush the outbox's tables."""
    database = connection.settings_dict
    url = make_conninfo(dbname=database["NAME"], **database["OPTIONS"])
    yield url
    reset_schema(url)


def test_the_webhook_arrives(client, outbox_url):
    with RecordingReceiver() as receiver:
        Admin(database_url=outbox_url).subscriptions.add(receiver.url)
        client.post("/orders/42/pay")
        deliver_until_idle(outbox_url)
    assert [request.json["data"] for request in receiver.requests] == [{"id": 42}]
