"""The errors that callers handle. Each message is one line and quotes no secret or payload."""


class OutboxError(Exception):
    """The base of this package's errors."""


class InvalidEvent(OutboxError, ValueError):
    """An event broke a rule. No SQL was sent, so the transaction is still good."""


class NotInTransaction(OutboxError):
    """The connection is in autocommit with no transaction open."""


class InvalidSignature(OutboxError):
    """A request is not signed with the secret, or is too old."""


class InvalidInput(OutboxError, ValueError):
    """A setting, a subscription or an operator's request was refused."""


class NeedsConsent(InvalidInput):
    """Refused until a keyword says that it is meant. Each front names that in its own way."""

    def __init__(self, problem: str, keyword: str, purpose: str) -> None:
        super().__init__(problem, keyword, purpose)

    def worded(self, how: str) -> str:
        problem, keyword, purpose = self.args
        return f"{problem}; {how.format(keyword)} to {purpose}"

    def __str__(self) -> str:
        return self.worded("set {}")


class NotFound(OutboxError, LookupError):
    """Nothing has that name or id."""


class RateLimited(InvalidInput):
    """A tenant has made too many calls of one kind, and may try again in `seconds`."""

    def __init__(self, calls: str, seconds: int) -> None:
        super().__init__(calls, seconds)
        self.seconds = seconds

    def __str__(self) -> str:
        return f"too many {self.args[0]}; try again in {self.seconds} s"
