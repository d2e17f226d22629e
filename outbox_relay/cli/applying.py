"""`apply`"""

import sys
from typing import IO, TYPE_CHECKING

import click

from outbox_relay.cli.output import admin, json_option, say, show
from outbox_relay.values.jsonable import to_json
from outbox_relay.values.text import counted, decode_file

if TYPE_CHECKING:
    from outbox_relay.admin.records import Change

_SIGNS = {"add": "+", "update": "~", "remove": "-"}
_LONGEST_VALUE = 200


@click.command()
@click.argument("file", type=click.File("rb"))
@click.option("--dry-run", is_flag=True, help="Only print the differences.")
@click.option("--prune", is_flag=True, help="Remove what apply made and the file no longer has.")
@click.option("--force", is_flag=True, help="Let --prune drop queues, and cut subscriptions off.")
@json_option
def apply(file: IO[bytes], as_json: bool, **options: bool) -> None:
    """Make the subscriptions and event types match a YAML file, all or nothing."""
    from outbox_relay.cli.yaml_file import read_manifest

    changes = admin().apply(read_manifest(decode_file(file.read(), "the file")), **options)

    def for_people(_: object) -> None:
        for change in changes:
            _print_change(change)
        did = "Would make" if options["dry_run"] else "Made"
        say(f"{did} {counted(len(changes), 'change')}." if changes else "Nothing to change.")

    show(changes, as_json, for_people)


def _print_change(change: "Change") -> None:
    say(f"{_SIGNS[change['action']]} {change['what']} {change['name']}")
    for field, values in change["fields"].items():
        before, after = (to_json(value, ascii_only=False)[:_LONGEST_VALUE] for value in values)
        was = (
            "" if change["action"] == "add" else "changed: " if before == after else f"{before} → "
        )
        say(f"    {field}: {was}{after}")
    if "secret" in change and sys.stdout.isatty():
        say(f"    Its secret, shown only this once: {change['secret']}")
    elif "secret" in change:  # this is likely to be a build's log
        say("    Its new secret is not shown here; `subscription rotate-secret` gives one.")
