"""From a delivery to a message: its topic, headers and body."""

import json
import re
from functools import lru_cache

from msgspec import Struct

from outbox_relay.destinations.contract import Delivery
from outbox_relay.destinations.envelopes import envelope_of
from outbox_relay.subscriptions.loading import Subscription

# No separator or wildcard of any broker, so a tenant stays within its part of a topic.
_PLAIN_TENANT = re.compile(r"[\w@=~-]+")
# Ours, and those that some broker acts on.
_RESERVED = re.compile(
    r"\s*(id|type|timestamp|key|tenant|traceparent|tracestate|cc|bcc)\s*"
    r"|\s*(nats-|kv-|x-(delay|death|stream|dedup|consistent|message|first-death|last-death)"
    r"|aws\.|amazon\.).*",
    re.IGNORECASE | re.DOTALL,
)


class BadTopic(Exception):
    pass


class Message(Struct, gc=False):
    place: int  # in its batch
    topic: str
    headers: dict[str, str]  # ours come first
    body: bytes
    delivery: Delivery
    content_type: str

    @property
    def unique_id(self) -> str:
        """For a broker that deduplicates. A replay and another subscription each get their own."""
        delivery = self.delivery
        return f"{delivery.id}:{delivery.subscription}:{delivery.position}"


class MessageWriter:
    def __init__(
        self, subscription: Subscription, topic_form: re.Pattern[str], own_headers: tuple[str, ...]
    ) -> None:
        self._own_headers = own_headers
        template = subscription.settings["topic"] or "{type}"
        envelope = envelope_of(subscription)
        self._wrap, self._content_type = envelope.wrap, envelope.content_type
        self._is_typed = subscription.settings["envelope"] == "cloudevents"
        self.has_one_topic = not re.search("{(type|tenant)}", template)

        @lru_cache(1024)
        def topic_of(event_type: str, tenant: str | None) -> str:
            if "{tenant}" in template and not _PLAIN_TENANT.fullmatch(tenant or ""):
                why = "has a tenant that cannot be part of one" if tenant else "has no tenant"
                raise BadTopic(f"the topic holds {{tenant}}, and the event {why}")
            topic = template.replace("{type}", event_type).replace("{tenant}", tenant or "")
            if not topic_form.fullmatch(topic) or len(topic.encode()) > 255:
                raise BadTopic(f"the broker cannot have a topic named {topic!r}")
            return topic

        self.topic_of = topic_of

    def write(self, place: int, delivery: Delivery) -> Message:
        topic = self.topic_of(delivery.type, delivery.tenant)
        headers = {"id": delivery.id, "type": delivery.type, "timestamp": delivery.created_at}
        if delivery.key is not None:
            headers["key"] = delivery.key
        if delivery.tenant is not None:
            headers["tenant"] = delivery.tenant
        if trace := delivery.trace:
            headers["traceparent"] = trace.traceparent
            if trace.tracestate:
                headers["tracestate"] = trace.tracestate
        if delivery.metadata:
            metadata = json.loads(delivery.metadata).items()
            headers |= {name: value for name, value in metadata if self._is_free(name)}
        if self._is_typed:  # which is how consumers know a structured CloudEvent
            headers["content-type"] = self._content_type
        return Message(place, topic, headers, self._wrap(delivery), delivery, self._content_type)

    def _is_free(self, name: str) -> bool:
        is_taken = _RESERVED.fullmatch(name) or name.strip().lower() in self._own_headers
        return bool(name) and not is_taken
