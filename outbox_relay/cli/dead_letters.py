"""`dlq …`"""

from collections.abc import Callable
from typing import Any

import click

from outbox_relay.cli.events import print_story, time_options
from outbox_relay.cli.output import (
    admin,
    dry_run_option,
    json_option,
    print_table,
    progress,
    say,
    show,
)
from outbox_relay.values.text import counted


def _selection(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        json_option,
        time_options,
        click.option("--error-code", metavar="CODE"),
        click.option("--subscription", metavar="NAME_OR_ID"),
        click.argument("ids", nargs=-1),
    ):
        command = option(command)
    return command


@click.group()
def dlq() -> None:
    """Inspect, replay or discard dead letters. An ID is a dead letter's or its event's."""


@dlq.command("list")
@_selection
@click.option("--all", "replayed", is_flag=True, help="Include those already replayed.")
@click.option("--limit", default=50, show_default=True)
@click.option("--before", "cursor", type=int, metavar="ID", help="For the next page.")
def list_(ids: tuple[str, ...], as_json: bool, **filters: Any) -> None:
    """List dead letters, newest first."""
    rows = admin().dead_letters.list(ids or None, **filters)

    def for_people(_: Any) -> None:
        columns = ["id", "event_id", "type", "subscription", "attempts", "error", "created_at"]
        named = [
            {**r, "subscription": r["subscription_name"] or r["subscription_id"]} for r in rows
        ]
        extra = ["replayed_at"] if filters["replayed"] else []
        print_table(named, *columns, *extra, empty="No dead letters.")
        if len(rows) == filters["limit"]:
            say(f"For older ones, add --before {rows[-1]['id']}")

    show(rows, as_json, for_people)


@dlq.command("show")
@click.argument("id")
@json_option
def show_(id: str, as_json: bool) -> None:
    """Show a dead letter's event, payload and attempts."""
    show(admin().dead_letters.show(id), as_json, lambda letter: print_story(letter["event"]))


@dlq.command()
@_selection
@click.option("--all", is_flag=True, help="Every dead letter.")
@dry_run_option
def replay(ids: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Send dead letters again, with fresh attempts."""
    with progress("replayed") as report:
        count = admin().dead_letters.replay(ids or None, progress=report, **options)
    _report("replay", count, options["dry_run"], as_json)


@dlq.command()
@_selection
@click.option("--all", is_flag=True, help="Every dead letter.")
@dry_run_option
def discard(ids: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Give up on dead letters."""
    with progress("discarded") as report:
        count = admin().dead_letters.discard(ids or None, progress=report, **options)
    _report("discard", count, options["dry_run"], as_json)


def _report(verb: str, count: int, dry_run: bool, as_json: bool) -> None:
    did = f"Would {verb}" if dry_run else f"{verb.capitalize()}ed"
    show({"count": count, "dry_run": dry_run}, as_json, f"{did} {counted(count, 'dead letter')}.")
