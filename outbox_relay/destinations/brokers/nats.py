"""NATS, on nats-py. A message is delivered when JetStream acknowledges it."""

import asyncio
import re
import ssl
from itertools import count
from typing import Any

from msgspec import DecodeError, json
from nats.aio.client import Client as Connection
from nats.aio.msg import Msg
from nats.errors import NoRespondersError

from outbox_relay.destinations.brokers.client import (
    Address,
    Client,
    Failure,
    Full,
    NoTopic,
    Refused,
    Report,
    Unavailable,
)
from outbox_relay.destinations.brokers.messages import Message

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_TOO_LARGE = (10054, 10097)  # JetStream's codes, for a message and for its headers
_PATIENCE = 1  # seconds of silence, before JetStream is asked about the subject
_SPARE_BYTES = 32  # for the lines around the headers


def _connect_options(address: Address) -> dict[str, Any]:
    options = dict(address.options)
    cafile, certfile, keyfile = (options.pop(f"{n}file", None) for n in ("ca", "cert", "key"))
    scheme = "nats"
    if options.pop("tls", False) or cafile or certfile or options.get("tls_handshake_first"):
        scheme, options["tls"] = "tls", ssl.create_default_context(cafile=cafile)
        if certfile:
            options["tls"].load_cert_chain(certfile, keyfile)
    user, password = address.login
    login = {"user": user, "password": password} if password else {"token": user or None}
    hosts = [
        host if re.search(r":\d+$", host) else f"{host}:4222" for host in address.hosts.split(",")
    ]
    return login | options | {"servers": [f"{scheme}://{host}" for host in hosts]}


class NatsClient(Client):
    """Asks for acknowledgements on one inbox of its own, so that none needs a task or a future."""

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self._nats, self._numbers = Connection(), count()
        self._awaited: dict[str, tuple[Message, Report]] = {}  # by the subject of the answer
        self._asked_about: set[str] = set()

    async def connect(self) -> None:
        await self._nats.connect(
            **_connect_options(self.address),
            allow_reconnect=False,  # it would keep messages meanwhile, and send them later
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            error_cb=self._note_error,
            closed_cb=self._note_closed,
        )
        self._inbox = self._nats.new_inbox()
        await self._nats.subscribe(f"{self._inbox}.*", cb=self._note_answer)

    def publish(self, messages: list[Message], report: Report) -> None:
        self.start(self._publish(messages, report), messages, report)

    async def _publish(self, messages: list[Message], report: Report) -> None:
        replies = {}  # the last for each subject
        for message in messages:
            headers = _fitting(message.headers) | {"Nats-Msg-Id": message.unique_id}
            size = len(message.body) + len(json.encode(headers)) + _SPARE_BYTES
            if size > (largest := self._nats.max_payload):  # the server would hang up
                report(message, Refused(f"it is over the server's limit of {largest} bytes"))
                continue
            self._awaited[reply := f"{self._inbox}.{next(self._numbers)}"] = message, report
            await self._nats.publish(message.topic, message.body, reply, headers)
            replies[message.topic] = reply
        asyncio.get_running_loop().call_later(_PATIENCE, self._ask_about_the_silent, replies)

    def _ask_about_the_silent(self, replies: dict[str, str]) -> None:
        """A plain subscriber keeps the server from saying that no stream is listening."""
        for subject, reply in replies.items():
            if reply in self._awaited:
                self._ask_about(subject, is_unheard=False)

    def _ask_about(self, subject: str, is_unheard: bool) -> None:
        if subject not in self._asked_about:
            self._asked_about.add(subject)
            self.start(self._find_stream(subject, is_unheard), [], lambda *_: None)

    async def _find_stream(self, subject: str, is_unheard: bool) -> None:
        """Tells a subject that has no stream from a stream, or a JetStream, that is away."""
        missing = NoTopic(f"no stream takes the subject {subject}")
        try:
            question = json.encode({"subject": subject})
            said = json.decode((await self._nats.request("$JS.API.STREAM.NAMES", question, 1)).data)
        except NoRespondersError:
            self._fail(Unavailable("JetStream is not running"), subject)
        except TimeoutError:  # the user may not ask
            if is_unheard:
                self._fail(missing, subject)
        else:
            if "error" in said:
                self._fail(Unavailable(said["error"].get("description")), subject)
            elif not said.get("streams"):
                self._fail(missing, subject)
            elif is_unheard:
                self._fail(Full(f"the stream for {subject} is not answering"), subject)
        finally:
            self._asked_about.discard(subject)

    async def _note_answer(self, answer: Msg) -> None:
        if answer.subject not in self._awaited:
            return
        message, report = self._awaited[answer.subject]
        if not answer.data and (answer.headers or {}).get("Status") == "503":
            self._ask_about(message.topic, is_unheard=True)
        elif said := _acknowledgement(answer):
            del self._awaited[answer.subject]
            report(message, _failure(said["error"]) if "error" in said else None)

    async def _note_error(self, error: Exception) -> None:
        if denied := re.search(r'violation for publish to "(.*)"', str(error), re.IGNORECASE):
            self._fail(
                NoTopic(f"the user may not publish to {denied[1]}"), denied[1].lower(), exact=False
            )

    async def _note_closed(self) -> None:
        self._fail(Unavailable(str(self._nats.last_error or "the connection was closed")))

    def _fail(self, failure: Failure, subject: str | None = None, exact: bool = True) -> None:
        """nats-py gives the server's errors in lower case."""
        for reply, (message, report) in [*self._awaited.items()]:
            if subject in (None, message.topic if exact else message.topic.lower()):
                del self._awaited[reply]
                report(message, failure)

    async def disconnect(self) -> None:
        await self._nats.close()


def _fitting(headers: dict[str, str]) -> dict[str, str]:
    """A header is a line of text, and one that would have to change is left out."""
    return {
        name: value
        for name, value in headers.items()
        if value.isprintable() and value == value.strip() and _HEADER_NAME.fullmatch(name)
    }


def _acknowledgement(answer: Msg) -> dict[str, Any] | None:
    """None if the answer is some other subscriber's."""
    try:
        said = json.decode(answer.data, type=dict[str, Any])
    except DecodeError:
        return None
    return said if "stream" in said and ("seq" in said or "error" in said) else None


def _failure(error: dict[str, Any]) -> Failure:
    return (Refused if error.get("err_code") in _TOO_LARGE else Full)(error.get("description"))


CLIENT = NatsClient
