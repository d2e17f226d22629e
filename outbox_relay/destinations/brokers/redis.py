"""Redis streams, on redis-py. A message is delivered when XADD returns."""

import math
from contextlib import suppress
from itertools import chain

from redis import ResponseError
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import NoPermissionError

from outbox_relay.destinations.brokers.client import (
    Address,
    Client,
    NoTopic,
    Refused,
    Report,
    Unavailable,
)
from outbox_relay.destinations.brokers.messages import Message

_LIMIT = "proto-max-bulk-len"


class RedisClient(Client):
    def __init__(self, address: Address) -> None:
        super().__init__(address)
        options = dict(address.options)
        self._start = ("NOMKSTREAM", "*") if options.pop("nomkstream", False) else ("*",)
        if address.url.startswith("rediss"):
            options["ssl_check_hostname"] = True
        elif any(name.startswith("ssl_") for name in options):
            raise Unavailable("the options for TLS need a url that begins with rediss://")
        self._redis = Redis.from_url(address.url, retry=Retry(NoBackoff(), 0), **options)
        self._largest = math.inf

    async def connect(self) -> None:
        with suppress(NoPermissionError):
            await self._redis.ping()
        with suppress(ResponseError, KeyError):  # many hosts forbid CONFIG
            self._largest = int(str((await self._redis.config_get(_LIMIT))[_LIMIT]))

    def publish(self, messages: list[Message], report: Report) -> None:
        fitting = []
        for message in messages:
            if len(message.body) > self._largest:  # the server would hang up
                report(message, Refused(f"it is over the server's limit of {self._largest} bytes"))
            else:
                fitting.append(message)
        self.start(self._publish(fitting, report), fitting, report)

    async def _publish(self, messages: list[Message], report: Report) -> None:
        pipeline = self._redis.pipeline(transaction=False)
        for message in messages:
            fields = chain(*message.headers.items(), ("body", message.body))
            pipeline.execute_command("XADD", message.topic, *self._start, *fields)
        answers = await pipeline.execute(raise_on_error=False)
        for message, answer in zip(messages, answers, strict=True):
            if answer is None:
                report(message, NoTopic(f"there is no stream {message.topic}"))
            elif not isinstance(answer, Exception):
                report(message, None)
            elif isinstance(answer, NoPermissionError) or str(answer).startswith("WRONGTYPE"):
                report(message, NoTopic(f"{message.topic}: {answer}"))
            else:
                report(message, answer)

    async def disconnect(self) -> None:
        await self._redis.aclose()


CLIENT = RedisClient
