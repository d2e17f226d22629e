"""RabbitMQ, on aio-pika. A message is delivered when it is persistent, routed and confirmed."""

import re
from datetime import datetime

import aio_pika
from aio_pika.abc import AbstractConnection, AbstractExchange
from aio_pika.exceptions import ChannelClosed, DeliveryError, PublishError
from yarl import URL

from outbox_relay.destinations.brokers.client import Client, Full, NoTopic, Refused, Report
from outbox_relay.destinations.brokers.messages import Message

_LONGEST_NAME = 128  # bytes, of a header


class RabbitMqClient(Client):
    _connection: AbstractConnection | None = None
    _exchange: AbstractExchange

    async def connect(self) -> None:
        options = dict(self.address.options)
        exchange = options.pop("exchange", "amq.topic")
        self._connection = aio_pika.Connection(URL(self.address.url).with_query(options))
        await self._connection.connect()
        channel = await self._connection.channel(publisher_confirms=True, on_return_raises=True)
        self._exchange = (
            await channel.get_exchange(exchange) if exchange else channel.default_exchange
        )

    def publish(self, messages: list[Message], report: Report) -> None:
        for message in messages:
            self.start(self._publish(message, report), [message], report)

    async def _publish(self, message: Message, report: Report) -> None:
        delivery = message.delivery
        published = aio_pika.Message(
            message.body,
            headers={n: v for n, v in message.headers.items() if len(n.encode()) <= _LONGEST_NAME},
            content_type=message.content_type,
            delivery_mode=aio_pika.DeliveryMode.PERSISTENT,
            message_id=delivery.id,
            type=delivery.type,
            timestamp=datetime.fromisoformat(delivery.created_at),
        )
        try:
            await self._exchange.publish(published, message.topic, mandatory=True)
        except PublishError:
            raise NoTopic(f"no queue is bound to the routing key {message.topic}") from None
        except DeliveryError:
            raise Full(f"a queue for {message.topic} did not take it, and may be full") from None
        except ChannelClosed as error:
            # That fails every message in flight, so the reason must say which one is to blame.
            largest = re.search(r"larger than (?:configured )?max size (\d+)", str(error))
            if largest and len(message.body) > int(largest[1]):
                raise Refused(f"it is over the broker's limit of {largest[1]} bytes") from None
            if f"access to topic '{message.topic}'" in str(error):
                raise NoTopic(f"the user may not publish to {message.topic}") from None
            raise
        report(message, None)

    async def disconnect(self) -> None:
        if self._connection:
            await self._connection.close()


CLIENT = RabbitMqClient
