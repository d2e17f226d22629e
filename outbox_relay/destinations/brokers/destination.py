"""Publishes a batch: every key at once, and within a key each message after the one before it."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from time import monotonic

from msgspec.structs import replace
from opentelemetry.trace import SpanKind

from outbox_relay.db.rows import Trace
from outbox_relay.destinations.brokers.client import Client, Full, NoTopic, Refused, Unavailable
from outbox_relay.destinations.brokers.link import Link
from outbox_relay.destinations.brokers.messages import BadTopic, Message, MessageWriter
from outbox_relay.destinations.contract import DONE, POSTPONED, Delivery, Destination, Result
from outbox_relay.destinations.envelopes import untransformable
from outbox_relay.subscriptions.loading import Subscription
from outbox_relay.subscriptions.transforms import TransformFailed

_NO_ANSWER = Unavailable("the broker did not answer within the time-out")
_OF_ONE_MESSAGE = (BadTopic, Full, NoTopic, Refused, TransformFailed)
_LONGEST_WAIT = 60  # seconds, for a queue that is full
_SYSTEMS = {"sqs": "aws_sqs"}  # in OpenTelemetry's words


class _Flight:
    """The messages of one batch, on their way."""

    def __init__(self, batch: list[Delivery], writer: MessageWriter, last_start: float) -> None:
        self._batch, self._writer, self._last_start = batch, writer, last_start
        self._ready = [place for place, delivery in enumerate(batch) if not delivery.follows]
        self.awaited: set[int] = set()
        self.done: list[Delivery] = []
        self.failures: dict[int, BaseException] = {}
        self._news = asyncio.Event()

    async def publish(self, client: Client) -> None:
        while self._ready or self.awaited:
            if self._ready:
                client.publish(self._take_ready(), self._note)
            else:
                self._news.clear()
                await self._news.wait()

    def _take_ready(self) -> list[Message]:
        ready, self._ready, messages = self._ready, [], []
        for place in ready:
            try:
                messages.append(self._writer.write(place, self._batch[place]))
                self.awaited.add(place)
            except (BadTopic, TransformFailed) as error:
                self.failures[place] = error
        return messages

    def _note(self, message: Message, failure: BaseException | None) -> None:
        if (place := message.place) not in self.awaited:
            return
        self.awaited.remove(place)
        if failure:
            self.failures[place] = failure
        else:
            self.done.append(message.delivery)
            has_next = place + 1 < len(self._batch) and self._batch[place + 1].follows
            if has_next and monotonic() < self._last_start:
                self._ready.append(place + 1)
        if self._ready or not self.awaited:
            self._news.set()

    def give_up(self, failure: BaseException) -> None:
        self.failures |= dict.fromkeys([*self._ready, *self.awaited], failure)
        self._ready, self.awaited = [], set()


class BrokerDestination(Destination):
    span_kind, has_span_per_event = SpanKind.PRODUCER, True

    def __init__(
        self, system: str, subscription: Subscription, writer: MessageWriter, link: Link
    ) -> None:
        self._system, self._timeout = _SYSTEMS.get(system, system), subscription.timeout
        self._writer, self._link = writer, link
        self.host = f"{system}://{link.hosts}"

    def fit(self, deliveries: Iterable[Delivery]) -> int:
        return max(1, len([*deliveries]))

    async def send(self, batch: list[Delivery], trace: Trace | None) -> Result:
        flight = _Flight(batch, self._writer, last_start=monotonic() + self._timeout / 2)
        client, timed_out = None, False
        try:
            async with asyncio.timeout(self._timeout):
                await flight.publish(client := await self._link.client())
        except TimeoutError:
            timed_out = True
            flight.give_up(_NO_ANSWER)
        except asyncio.CancelledError:  # its lease is ending
            self._link.drop(client)
            raise
        except Exception as error:
            flight.give_up(error)
        if len(flight.done) == len(batch):
            return DONE
        parts = self._parts(batch, flight)
        if not all(isinstance(failure, _OF_ONE_MESSAGE) for failure in flight.failures.values()):
            self._link.drop(client)
        return replace(parts[-1][1], parts=parts, timed_out=timed_out)

    def _parts(self, batch: list[Delivery], flight: _Flight) -> list[tuple[list[Delivery], Result]]:
        done = {delivery.event_seq for delivery in flight.done}
        failed: list[tuple[list[Delivery], Result]] = []
        unavailable, unsent = defaultdict(list), []
        for place, delivery in enumerate(batch):
            failure = flight.failures.get(place)
            if failure and not delivery.follows:
                if (result := self._result_of(failure, delivery)).verdict == "unavailable":
                    unavailable[result.error].append(delivery)
                else:
                    failed.append(([delivery], result))
            elif delivery.event_seq not in done:  # a follower is judged once it is its key's head
                unsent.append(delivery)
        parts = [
            (unsent, POSTPONED),
            *failed,
            *((deliveries, _unavailable(error)) for error, deliveries in unavailable.items()),
            (flight.done, DONE),
        ]
        return [part for part in parts if part[0]]

    def _result_of(self, failure: BaseException, delivery: Delivery) -> Result:
        if isinstance(failure, TransformFailed):
            return untransformable(failure)
        error = str(failure) if isinstance(failure, BadTopic) else self._link.describe(failure)
        if isinstance(failure, BadTopic | Refused):
            code = "BROKER_BAD_TOPIC" if isinstance(failure, BadTopic) else "BROKER_REFUSED"
            return Result("rejected", None, code, error, summary=code, blames_event=True)
        if isinstance(failure, NoTopic):
            code, is_its_own = "BROKER_NO_TOPIC", not self._writer.has_one_topic
            return Result("retry", None, code, error, summary=code, blames_event=is_its_own)
        if isinstance(failure, Full) and not self._writer.has_one_topic:
            wait = min(max(1, delivery.age / 10), _LONGEST_WAIT)  # the other topics must go on
            return replace(
                _unavailable(error), verdict="later", retry_after=wait, blames_event=True
            )
        return _unavailable(error)

    def span_attributes(self, first: Delivery, result: Result | None) -> dict[str, str | int]:
        attributes: dict[str, str | int] = {
            "messaging.system": self._system,
            "messaging.operation.type": "send",
            "server.address": self._link.hosts,
        }
        with suppress(BadTopic):
            topic = self._writer.topic_of(first.type, first.tenant)
            attributes["messaging.destination.name"] = topic
        return attributes


def _unavailable(error: str | None) -> Result:
    return Result("unavailable", error_code="BROKER_UNAVAILABLE", error=error)
