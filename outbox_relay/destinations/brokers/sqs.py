"""Amazon SQS, on boto3. A message is delivered when SQS accepts its entry of a batch."""

import asyncio
import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, TypeVar

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError
from msgspec import json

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

T = TypeVar("T")
_THREADS = 10
_MOST_ENTRIES = _MOST_ATTRIBUTES = 10
_BATCH_BYTES = 240_000  # a larger message goes alone, and SQS decides
_ATTRIBUTE_NAME = re.compile(r"(?=.{1,256}$)[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*")
_ATTRIBUTE_VALUE = re.compile("[^\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]+")
_MISSING = re.compile("NonExistentQueue|QueueDoesNotExist|AccessDenied")
_REFUSED = re.compile("InvalidMessageContents|BatchRequestTooLong|must be shorter than|^413")


class SqsClient(Client):
    _sqs: Any = None

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self._threads = ThreadPoolExecutor(_THREADS)
        self._urls: dict[str, str] = {}

    async def connect(self) -> None:
        await self._in_thread(self._connect)

    def _connect(self) -> None:
        options, seconds = dict(self.address.options), self.address.timeout / 2
        session = boto3.session.Session(profile_name=options.pop("profile_name", None))
        limits = Config(
            retries={"total_max_attempts": 1},
            connect_timeout=seconds,
            read_timeout=seconds,
            max_pool_connections=_THREADS,
            parameter_validation=False,
        )
        self._sqs = session.client("sqs", self.address.hosts, config=limits, **options)
        try:  # any answer but these two means that the endpoint or the credentials are wrong
            self._sqs.get_queue_url(QueueName="outbox-relay-check")
        except ClientError as error:
            if not _MISSING.search(error.response["Error"].get("Code", "")):
                raise

    def publish(self, messages: list[Message], report: Report) -> None:
        for batch in _batches(messages):
            self.start(self._publish(batch, report), batch, report)

    async def _publish(self, batch: list[Message], report: Report) -> None:
        try:
            answer = await self._in_thread(self._send, batch)
        except ClientError as error:
            failure = _failure(error.response["Error"], batch[0])
            if not isinstance(failure, Refused) or len(batch) == 1:
                raise failure from None
            for message in batch:  # to find the one that is to blame
                self.publish([message], report)
            return
        accepted = {entry["Id"] for entry in answer.get("Successful", ())}
        failed = {entry["Id"]: entry for entry in answer.get("Failed", ())}
        for place, message in enumerate(batch):
            is_accepted = str(place) in accepted
            report(message, None if is_accepted else _failure(failed.get(str(place), {}), message))

    def _send(self, batch: list[Message]) -> Any:
        if (queue := batch[0].topic) not in self._urls:
            self._urls[queue] = self._sqs.get_queue_url(QueueName=queue)["QueueUrl"]
        entries = [_entry(message) | {"Id": str(place)} for place, message in enumerate(batch)]
        return self._sqs.send_message_batch(QueueUrl=self._urls[queue], Entries=entries)

    def _in_thread(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    async def disconnect(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._sqs:
            self._sqs.close()


def _batches(messages: list[Message]) -> Iterator[list[Message]]:
    by_queue = defaultdict(list)
    for message in messages:
        by_queue[message.topic].append(message)
    for waiting in by_queue.values():
        batch: list[Message] = []
        total = 0
        for message in waiting:
            size = len(message.body) + len(json.encode(message.headers))
            if batch and (len(batch) == _MOST_ENTRIES or total + size > _BATCH_BYTES):
                yield batch
                batch, total = [], 0
            batch.append(message)
            total += size
        yield batch


def _entry(message: Message) -> dict[str, Any]:
    attributes = (
        (name, {"DataType": "String", "StringValue": value})
        for name, value in message.headers.items()
        if _ATTRIBUTE_NAME.fullmatch(name) and _ATTRIBUTE_VALUE.fullmatch(value)
    )
    entry = {
        "MessageBody": message.body.decode(),
        "MessageAttributes": dict(islice(attributes, _MOST_ATTRIBUTES)),
    }
    if message.topic.endswith(".fifo"):
        delivery = message.delivery
        # A group's name is short and ASCII, and a key need be neither.
        lane = hashlib.sha256(json.encode([delivery.tenant, delivery.key])).hexdigest()
        entry["MessageGroupId"] = delivery.id if delivery.key is None else lane
        entry["MessageDeduplicationId"] = message.unique_id
    return entry


def _failure(error: dict[str, Any], message: Message) -> Failure:
    code = error.get("Code", "")
    said = f"{code}: {error.get('Message', '')}"
    if _MISSING.search(code):
        return NoTopic(f"{message.topic}: {said}")
    is_malformed = error.get("SenderFault") and code.startswith("InvalidParameter")
    return Refused(said) if is_malformed or _REFUSED.search(said) else Unavailable(said)


CLIENT = SqsClient
