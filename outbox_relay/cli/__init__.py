"""The `outbox-relay` command. Each command imports what it needs when it runs, so help is quick."""

import os
import sys
from collections.abc import Sequence

import click

from outbox_relay.cli import (
    applying,
    dead_letters,
    deliveries,
    event_types,
    events,
    health,
    portal_tokens,
    running,
    setup,
    subscriptions,
)
from outbox_relay.runtime.failure import explain
from outbox_relay.values.text import printable
from outbox_relay.version import VERSION


@click.group(
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    commands=[
        *setup.COMMANDS,
        *running.COMMANDS,
        *events.COMMANDS,
        *health.COMMANDS,
        subscriptions.subscription,
        event_types.event_type,
        deliveries.delivery,
        dead_letters.dlq,
        portal_tokens.portal_token,
        applying.apply,
    ],
)
@click.version_option(VERSION, prog_name="outbox-relay")
def cli() -> None:
    """A transactional outbox and webhook relay for Postgres.

    Settings come from OUTBOX_… variables: most commands need OUTBOX_DATABASE_URL.
    """


class Failure(Exception):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(printable(message))
        self.status = status


def execute(arguments: Sequence[str] | None, name: str, app: str | None = None) -> int:
    """`app` names a `Relay` as MODULE:RELAY, whose settings and handlers the commands then use."""
    try:
        return int(cli.main(arguments, prog_name=name, standalone_mode=False, obj=app) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        return 2
    except click.UsageError as error:
        raise Failure(error.format_message(), 2) from None
    except click.Abort:
        raise Failure("interrupted", 130) from None
    except BrokenPipeError:
        os._exit(141)
    except Exception as error:
        if not (message := explain(error)):
            raise
        raise Failure(message, 1) from None


def main() -> None:
    try:
        sys.exit(execute(None, "outbox-relay"))
    except Failure as failure:
        click.echo(f"error: {failure}", err=True)
        sys.exit(failure.status)
