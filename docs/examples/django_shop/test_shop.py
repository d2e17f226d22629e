import pytest
from shop.models import Shipment

from outbox_relay.django import get_admin
from outbox_relay.testing import RecordingReceiver


def test_paying_ships_the_order(client, outbox):
    client.post("/orders/42/pay")
    outbox.assert_emitted("order.paid", payload={"id": 42})
    outbox.run_handlers()
    assert Shipment.objects.get().order_id == 42


def test_a_request_that_fails_emits_nothing(client, outbox):
    assert client.post("/orders/1001/pay").status_code == 404
    assert outbox.emitted() == []


@pytest.mark.django_db(transaction=True)  # a real relay sees only what is committed
def test_the_webhook_arrives(client, outbox):
    with RecordingReceiver() as receiver:
        get_admin().subscriptions.add(receiver.url)
        client.post("/orders/42/pay")
        outbox.deliver_until_idle()
    assert [request.json["data"] for request in receiver.requests] == [{"id": 42}]
    assert Shipment.objects.count() == 1
