from outbox_relay.django import relay

from .models import Shipment


@relay.handler("ship", types=["order.paid"])
def ship(event):
    Shipment.objects.create(order_id=event.payload["id"])
