"""`event-type …`"""

from typing import IO, Any

import click

from outbox_relay.cli.output import admin, json_option, print_table, show
from outbox_relay.values.text import counted, decode_file


@click.group("event-type")
def event_type() -> None:
    """Keep the catalogue of the types that tenants may see. NAME may be a pattern like order.*"""


@event_type.command()
@click.argument("name")
@click.option("--description")
@click.option("--schema", type=click.File("rb"), help="A file with the payload's JSON Schema.")
@click.option("--example", type=click.File("rb"), help="A file with a payload.")
@json_option
def publish(name: str, description: str | None, as_json: bool, **files: IO[bytes] | None) -> None:
    """Publish a type, or change what is said of it."""
    texts: Any = {
        option: file and decode_file(file.read(), file.name) for option, file in files.items()
    }
    row = admin().event_types.publish(name, description=description, **texts)
    show(row, as_json, f"Published {row['name']}.")


@event_type.command()
@click.argument("name")
@click.option("--force", is_flag=True, help="Cut subscriptions off, and discard what they queued.")
@json_option
def unpublish(name: str, force: bool, as_json: bool) -> None:
    """Hide a type from tenants again."""
    cut_off = admin().event_types.unpublish(name, force=force)
    message = f"Unpublished {name}, which cut off {counted(len(cut_off), 'subscription')}."
    show({"cut_off": cut_off}, as_json, message)


@event_type.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the published types."""
    rows = admin().event_types.list()
    show(rows, as_json, lambda _: print_table(rows, "name", "description", empty="None published."))
