from django.http import Http404, JsonResponse
from django.urls import path

from outbox_relay.django import emit


def pay(request, order_id):
    event_id = emit("order.paid", {"id": order_id}, key=order_id)
    if order_id > 1000:
        raise Http404  # rolls the request back, and the event with it
    return JsonResponse({"event": event_id})


urlpatterns = [path("orders/<int:order_id>/pay", pay)]
