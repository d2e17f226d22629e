"""One subscription's bearer token, from OAuth2's client credentials grant."""

import asyncio
import math
import re
from base64 import b64encode
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Any
from urllib.parse import quote_plus, urlencode

import msgspec
from aiohttp import hdrs

from outbox_relay.destinations.contract import Result
from outbox_relay.subscriptions.model import OAuth2
from outbox_relay.version import VERSION

_HEADERS: dict[str, str] = {
    hdrs.CONTENT_TYPE: "application/x-www-form-urlencoded",
    hdrs.ACCEPT: "application/json",
    hdrs.ACCEPT_ENCODING: "identity",
    hdrs.USER_AGENT: f"outbox-relay/{VERSION}",
}
_PAUSE_SECONDS = 1  # after a failed fetch
_DOUBT_SECONDS = 30  # for which a token that has not helped against a 401 is not replaced again
_USUAL_SECONDS = 3600  # where the server does not say how long a token lasts


class _Grant(msgspec.Struct):
    access_token: str
    expires_in: float | None = None


@dataclass(slots=True)
class Token:
    header: str
    renew_at: float
    ends_at: float
    doubted_until: float = 0


class Tokens:
    def __init__(
        self, client: OAuth2, post: Callable[[Mapping[str, str], bytes], Awaitable[Result]]
    ) -> None:
        self._client, self._post = client, post
        self._token: Token | None = None
        self._fetching: asyncio.Task[Token | Result] | None = None
        self._failed_at = -math.inf
        self._styles = [True, False]  # whether the credentials go in a header; the better one first

    def at_hand(self) -> Token | None:
        """The token, if it is still good. Late in its life the next is fetched meanwhile."""
        token, now = self._token, monotonic()
        if token and now >= token.renew_at:
            self._start_fetching()
        return token if token and now < token.ends_at else None

    async def get(self) -> Token | Result:
        """A result says why there is none."""
        return self.at_hand() or await asyncio.shield(self._start_fetching())

    async def replace(self, refused: Token) -> Token | Result | None:
        """After a 401. None if another token would not help."""
        if refused is self._token:
            if monotonic() < refused.doubted_until:
                return None
            self._token = None
        token = await self.get()
        if isinstance(token, Token) and not token.doubted_until:
            token.doubted_until = monotonic() + _DOUBT_SECONDS
        return token

    def _start_fetching(self) -> "asyncio.Task[Token | Result]":
        task = self._fetching
        if not task or (task.done() and monotonic() > self._failed_at + _PAUSE_SECONDS):
            task = self._fetching = asyncio.create_task(self._fetch())
        return task

    async def _fetch(self) -> Token | Result:
        started = monotonic()
        answer = await self._ask(self._styles[0])
        if answer.status in (400, 401):  # servers differ in which way they take
            other = await self._ask(self._styles[1])
            if other.verdict == "done":
                answer, self._styles = other, self._styles[::-1]
        outcome = _read_grant(answer, started)
        if isinstance(outcome, Token):
            self._token, self._failed_at = outcome, -math.inf
        else:
            self._failed_at = monotonic()
        return outcome

    async def _ask(self, in_header: bool) -> Result:
        client: Mapping[str, Any] = self._client
        names, headers = ["scope", "audience"], dict(_HEADERS)
        if in_header:
            login = f"{quote_plus(client['client_id'])}:{quote_plus(client['client_secret'])}"
            headers[hdrs.AUTHORIZATION] = f"Basic {b64encode(login.encode()).decode()}"
        else:
            names += ["client_id", "client_secret"]
        form = {"grant_type": "client_credentials"} | {n: client[n] for n in names if n in client}
        return await self._post(headers, urlencode(form).encode())


def _read_grant(answer: Result, asked_at: float) -> Token | Result:
    if answer.verdict == "postponed":
        return answer
    if answer.verdict != "done":
        # Only a standard code is kept of its words, which could quote the secret.
        code = re.search(
            r'"error": ?"((?:invalid|unauthorized|unsupported|access)_[a-z_]{1,20})"',
            answer.response or "",
        )
        why = f"HTTP {answer.status}" if answer.status else answer.error
        return _no_token(f"{why} ({code[1]})" if code else why)
    try:
        grant = msgspec.json.decode(
            (answer.response or "").lstrip("\ufeff"), type=_Grant, strict=False
        )
    except (msgspec.DecodeError, RecursionError):
        return _no_token("the answer is not JSON with an access_token")
    if not re.fullmatch("[!-~]+", grant.access_token):
        return _no_token("the access_token cannot go in a header")
    life = grant.expires_in if grant.expires_in and grant.expires_in > 0 else _USUAL_SECONDS
    # It ends early here, since a request takes time to arrive.
    renew_at, ends_at = (asked_at + life - min(life * part, 600 * part) for part in (0.4, 0.1))
    return Token(f"Bearer {grant.access_token}", renew_at, ends_at)


def _no_token(why: str | None) -> Result:
    """No attempt is spent, since no event is to blame."""
    return Result("unavailable", error_code="WEBHOOK_TOKEN_ERROR", error=f"no OAuth2 token: {why}")
