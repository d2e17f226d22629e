"""Kafka, on confluent-kafka. A message is delivered when all in-sync replicas have it."""

import asyncio
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer

from outbox_relay.destinations.brokers.client import (
    Address,
    Client,
    Failure,
    NoTopic,
    Refused,
    Report,
    Unavailable,
)
from outbox_relay.destinations.brokers.messages import Message
from outbox_relay.errors import InvalidInput

_DEFAULTS = {
    "client.id": "outbox-relay",
    "partitioner": "murmur2_random",  # as Java clients do
    "linger.ms": 1,
    "socket.nagle.disable": True,
    "message.max.bytes": 10_000_000,  # so that the broker decides
    "topic.metadata.propagation.max.ms": 1000,  # for which a topic may be missing
    "topic.metadata.refresh.interval.ms": 10_000,  # until one that was missing is found
    "log_level": 2,  # the relay reports failures itself
}
_MISSING = (
    *(KafkaError._UNKNOWN_TOPIC, KafkaError._UNKNOWN_PARTITION, KafkaError.UNKNOWN_TOPIC_OR_PART),
    *(KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.TOPIC_EXCEPTION),
)
_REFUSED = (
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
)
_HOPELESS = (KafkaError._ALL_BROKERS_DOWN, KafkaError._AUTHENTICATION, KafkaError._SSL)


def _configuration(address: Address) -> dict[str, Any]:
    user, password = address.login
    login = {"sasl.username": user, "sasl.password": password, "security.protocol": "SASL_SSL"}
    if not any(name.startswith("sasl.mechanism") for name in address.options):
        login["sasl.mechanism"] = "PLAIN"
    return {
        **_DEFAULTS,
        **(login if user else {}),
        **address.options,
        "bootstrap.servers": address.hosts,
        "acks": "all",
        "enable.idempotence": True,
        # Sooner than ours, so that it has stopped trying a message by the time that we give up.
        "message.timeout.ms": max(10, round(800 * address.timeout)),
    }


def check_names(options: Mapping[str, Any]) -> None:
    """A last option that does not exist keeps the client from really being made."""
    for name, value in options.items():
        try:
            Producer({name: value, "outbox.end": ""})
        except (KafkaException, TypeError, ValueError) as error:
            if "No such configuration" in str(error) and "outbox.end" not in str(error):
                raise InvalidInput(f"options: Kafka's client has no option {name!r}") from None


class KafkaClient(Client):
    def __init__(self, address: Address, **more: Any) -> None:
        super().__init__(address)
        self._loop = asyncio.get_running_loop()
        self._is_unbatched = bool(more)
        self._unbatched: KafkaClient | None = None
        self._trouble: KafkaError | None = None  # the last that the connection has had
        self._is_hopeless = self._is_closed = False
        self._reports: deque[tuple[Message, Report, KafkaError | None]] = deque()
        self._producer = Producer(_configuration(address) | more | {"error_cb": self._note_trouble})
        threading.Thread(target=self._poll, daemon=True).start()

    async def connect(self) -> None:
        while not (self._is_hopeless and self._trouble):
            with suppress(KafkaException):
                await asyncio.to_thread(self._producer.list_topics, timeout=1)
                self._is_hopeless = False
                return
        raise Unavailable(self._trouble.str())

    def publish(self, messages: list[Message], report: Report) -> None:
        if self._is_closed or self._is_hopeless:
            raise Unavailable(self._trouble.str() if self._trouble else "the connection was closed")
        for message in messages:
            try:
                self._producer.produce(
                    message.topic,
                    message.body,
                    message.delivery.key,
                    headers=[*message.headers.items()],
                    on_delivery=partial(self._note_delivery, message, report),
                )
            except KafkaException as error:
                report(message, self._failure(error.args[0], message))

    async def disconnect(self) -> None:
        self._producer.purge(blocking=False)
        self._is_closed = True
        if self._unbatched:
            await self._unbatched.aclose()

    # These three run on the polling thread.

    def _poll(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._is_closed
            with suppress(KafkaException):  # a fatal error, which has failed the messages too
                if is_last or (self._is_hopeless and len(self._producer)):
                    self._producer.purge()
                self._producer.poll(0.1)
            if self._reports:
                with suppress(RuntimeError):  # the loop has been closed
                    self._loop.call_soon_threadsafe(self._pass_on_reports)
        del self._producer  # its callbacks refer to this object, so it would wait for the collector

    def _note_trouble(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN or not self._trouble:
            self._trouble = error
        self._is_hopeless |= error.fatal() or error.code() in _HOPELESS

    def _note_delivery(self, message: Message, report: Report, error: Any, _: object) -> None:
        self._reports.append((message, report, error))

    def _pass_on_reports(self) -> None:
        while self._reports:
            message, report, error = self._reports.popleft()
            if error is None:
                report(message, None)
            elif error.code() in _REFUSED and not (self._is_unbatched or self._is_closed):
                self._send_alone(message, report)
            else:
                report(message, self._failure(error, message))

    def _send_alone(self, message: Message, report: Report) -> None:
        """Kafka refuses a whole record batch for one message in it, or for their total size."""
        if not self._unbatched:
            self._unbatched = KafkaClient(self.address, **{"batch.num.messages": 1})
        try:
            self._unbatched.publish([message], report)
        except (Unavailable, BufferError) as error:
            report(message, error)

    def _failure(self, error: KafkaError, message: Message) -> Failure:
        if error.code() in _MISSING:
            return NoTopic(f"{message.topic}: {error.str()}")
        if error.code() in _REFUSED:
            return Refused(error.str())
        return Unavailable((self._trouble if error.code() < 0 and self._trouble else error).str())


CLIENT = KafkaClient
