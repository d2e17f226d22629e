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


class NotFound(OutboxError, LookupError):
    """Nothing has that name or id."""
