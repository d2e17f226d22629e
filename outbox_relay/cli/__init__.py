"""The `outbox-relay` command. Each command imports what it needs when it runs, so help is quick."""

import os
import sys
from typing import NoReturn

import click

from outbox_relay.cli import (
    dead_letters,
    event_types,
    events,
    health,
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
        dead_letters.dlq,
    ],
)
@click.version_option(VERSION, prog_name="outbox-relay")
def cli() -> None:
    """A transactional outbox and webhook relay for Postgres.

    Settings come from OUTBOX_… variables: most commands need OUTBOX_DATABASE_URL.
    """


def main() -> None:
    try:
        sys.exit(cli.main(prog_name="outbox-relay", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        sys.exit(2)
    except click.UsageError as error:
        _fail(error.format_message(), 2)
    except click.Abort:
        _fail("interrupted", 130)
    except BrokenPipeError:
        os._exit(141)
    except Exception as error:
        if not (message := explain(error)):
            raise
        _fail(message, 1)


def _fail(message: str, status: int) -> NoReturn:
    click.echo(f"error: {printable(message)}", err=True)
    sys.exit(status)
