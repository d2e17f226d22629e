"""`keygen`, `migrate`, `rekey`, `prune` and `sanitize`."""

import secrets

import click

from outbox_relay.cli.output import admin, json_option, progress, show
from outbox_relay.values.text import counted


@click.command()
def keygen() -> None:
    """Print a new value for OUTBOX_ENCRYPTION_KEY."""
    click.echo(secrets.token_hex(32))


@click.command()
@click.option("--sql", "print_sql", is_flag=True, help="Print the statements instead.")
@click.option(
    "--from", "from_version", type=int, metavar="N", help="With --sql: start at version N."
)
@click.option("--inbox", is_flag=True, help="Install only a receiver's inbox table.")
@json_option
def migrate(print_sql: bool, from_version: int | None, inbox: bool, as_json: bool) -> None:
    """Install or upgrade the schema."""
    from outbox_relay.db.schema import SCHEMA_VERSION, inbox_statements, migration_statements

    if print_sql:
        statements = inbox_statements() if inbox else migration_statements(from_version or 0)
        show(statements, as_json, lambda _: click.echo("".join(f"{s};\n\n" for s in statements)))
        return
    if from_version is not None:
        raise click.UsageError("--from goes with --sql; otherwise the database says where it is")
    found = admin().migrate(inbox_only=inbox)
    if inbox:
        show({"inbox": True}, as_json, "The inbox is installed.")
    else:
        now = max(found, SCHEMA_VERSION)
        state = "already at" if found == now else "now at"
        show({"from": found, "to": now}, as_json, f"The schema is {state} version {now}.")


@click.command()
@json_option
def rekey(as_json: bool) -> None:
    """Seal every secret with the first key in OUTBOX_ENCRYPTION_KEY."""
    with progress("rekeyed") as report:
        count = admin().rekey(progress=report)
    message = f"Rekeyed {counted(count, 'subscription')}. The older keys can go."
    show({"rekeyed": count}, as_json, message)


@click.command()
@click.option("--older-than", metavar="DURATION", help="For events, OUTBOX_RETENTION by default.")
@click.option("--inbox", is_flag=True, help="Trim a receiver's inbox instead.")
@json_option
def prune(older_than: str | None, inbox: bool, as_json: bool) -> None:
    """Delete finished events. Running relays do this by themselves."""
    with progress("pruned") as report:
        if not inbox:
            count = admin().prune(older_than, progress=report)
        elif older_than:
            count = admin().prune_inbox(older_than, progress=report)
        else:
            raise click.UsageError("--inbox needs --older-than: a later repeat would take effect")
    noun = "inbox row" if inbox else "event"
    show({"pruned": count}, as_json, f"Pruned {counted(count, noun)}.")


@click.command()
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@json_option
def sanitize(yes: bool, as_json: bool) -> None:
    """Make a restored copy safe for staging: drop queues, secrets and keys, and pause all."""
    from psycopg.conninfo import conninfo_to_dict

    operator = admin()
    if not yes:
        parts = conninfo_to_dict(operator.settings.database_url)
        where = f"{parts.get('dbname', 'the database')} on {parts.get('host', 'this machine')}"
        question = f"Drop every queue, secret and key in {where}, and pause every subscription?"
        click.confirm(question, abort=True, err=True)
    count = operator.sanitize()
    show({"paused": count}, as_json, f"Sanitized, and paused {counted(count, 'subscription')}.")


COMMANDS = [keygen, migrate, rekey, prune, sanitize]
