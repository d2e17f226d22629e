"""`emit`, `event`, `events`, `replay` and `erase`."""

import io
import os
import sys
import time
from collections.abc import Callable
from typing import IO, Any

import click

from outbox_relay.cli.output import (
    admin,
    cell,
    dry_run_option,
    json_option,
    print_fields,
    print_table,
    progress,
    say,
    show,
)
from outbox_relay.values.jsonable import to_json
from outbox_relay.values.text import counted

_PAYLOAD_SHOWN = 2000
_TIME_HELP = "2027-01-31T09:00Z, or 6h for six hours ago."


def time_options(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--until", metavar="TIME", help=_TIME_HELP)(command)
    return click.option("--since", metavar="TIME", help=_TIME_HELP)(command)


def _pairs(_: object, __: object, given: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in pair for pair in given):
        raise click.BadParameter("write it as NAME=VALUE")
    return dict(pair.split("=", 1) for pair in given)


@click.command()
@click.argument("type", required=False)
@click.argument("payload", required=False)
@click.option(
    "--file", "-f", type=click.File("rb"), help="JSON or JSON Lines; - is standard input."
)
@click.option("--key")
@click.option("--tenant")
@click.option("--idempotency-key")
@click.option("--deliver-at", metavar="TIME", help="Such as 2027-01-31T09:00Z.")
@click.option(
    "--metadata", multiple=True, callback=_pairs, metavar="NAME=VALUE", help="Repeatable."
)
@json_option
def emit(
    type: str | None, payload: str | None, file: IO[bytes] | None, as_json: bool, **labels: Any
) -> None:
    """Emit events in one transaction, and print their ids.

    With a TYPE, each JSON value of the input is a payload. Without, each is an event like
    {"type": …, "payload": …, "key": …}, or an array of them.
    """
    from outbox_relay.cli.event_input import emit_all, read_events

    if payload is not None and file:
        raise click.UsageError("give a PAYLOAD or --file, not both")
    settings = admin().settings
    if payload not in (None, "-"):
        file = io.BytesIO(os.fsencode(payload or ""))
    elif not file and sys.stdin.isatty():
        raise click.UsageError("give a PAYLOAD, a --file, or JSON on standard input")
    events = read_events(file or sys.stdin.buffer, None if type == "-" else type, labels)
    with progress("emitted") as report:
        ids = emit_all(settings, events, report)
    show(ids, as_json, lambda _: click.echo("\n".join(map(str, ids))))


@click.command()
@click.argument("reference", metavar="ID_OR_KEY")
@click.option("--limit", default=20, show_default=True, help="Of a key's newest events.")
@json_option
def event(reference: str, limit: int, as_json: bool) -> None:
    """Tell an event's whole story, found by id, key or idempotency key."""

    def for_people(stories: list[dict[str, Any]]) -> None:
        for place, story in enumerate(reversed(stories)):
            if place:
                say("")
            print_story(story)

    show(admin().events.stories(reference, limit=limit), as_json, for_people)


def print_story(story: dict[str, Any]) -> None:
    payload = story["payload"]
    if len(payload) > _PAYLOAD_SHOWN:
        payload = f"{payload[:_PAYLOAD_SHOWN]}… (--json shows it all)"
    print_fields(story | {"payload": payload, "deliveries": None})
    for delivery in story["deliveries"]:
        print_delivery(delivery)


def print_delivery(delivery: dict[str, Any]) -> None:
    state = "dead letter" if delivery["status"] == "failed" else delivery["status"]
    if delivery["dead_letter_id"]:
        state += f" {delivery['dead_letter_id']}"
    if delivery["error_code"]:
        state += f": {delivery['last_error']}"
    if delivery["waiting"]:
        state += f": {delivery['waiting']}"
    if delivery["next_attempt_at"]:
        state += f" (due {cell('', delivery['next_attempt_at'])})"
    name = delivery["subscription_name"] or delivery["subscription_id"] or "a subscription"
    say(f"→ {name}{'' if delivery['kind'] else ' (removed)'}: {state}")
    for attempt in delivery["history"]:
        when, took = cell("", attempt["started_at"]), cell("seconds", attempt["seconds"])
        success = f"HTTP {attempt['status']}" if attempt["status"] else "delivered"
        result = "  ".join(filter(None, [attempt["error"] or success, attempt["response"]]))
        replayed = "  (a replay)" if attempt["is_replay"] else ""
        say(f"    {when}  attempt {attempt['attempt']}  {took}  {result}{replayed}")


@click.command()
@click.option("--type", help="A name, or order.*")
@click.option("--key")
@click.option("--tenant")
@click.option("--subscription", metavar="NAME_OR_ID", help="Those with a delivery to it.")
@click.option(
    "--status", help="unrouted, unmatched, pending, retrying, delivered, failed or discarded."
)
@time_options
@click.option("--limit", default=50, show_default=True)
@click.option("--before", "cursor", type=int, metavar="SEQ", help="For the next page.")
@click.option("--follow", "-f", is_flag=True, help="Oldest first, and go on as more come.")
@json_option
def events(follow: bool, cursor: int | None, as_json: bool, **filters: Any) -> None:
    """List events, newest first."""
    columns = ["created_at", "id", "type", "key", "tenant", "status"]
    if not follow:
        rows = admin().events.search(cursor=cursor, **filters)
        show(rows, as_json, lambda _: print_table(rows, *columns, empty="No events."))
        if len(rows) == filters["limit"] and not as_json:
            say(f"For older ones, add --before {rows[-1]['seq']}")
        return
    if cursor is not None:
        raise click.UsageError("give --follow or --before, not both")
    for found in admin().events.follow(**filters):
        row: Any
        for row in found:
            say(to_json(row) if as_json else "  ".join(cell(name, row[name]) for name in columns))
        time.sleep(0 if len(found) >= 1000 else 0.5)


@click.command()
@click.argument("ids", nargs=-1)
@click.option("--subscription", metavar="NAME_OR_ID", help="Only to this subscription.")
@click.option("--type", help="A name, or order.*")
@click.option("--key")
@click.option("--tenant")
@time_options
@click.option("--all", is_flag=True, help="Every kept event.")
@click.option("--new-ids", is_flag=True, help="Get past a receiver's inbox.")
@dry_run_option
@json_option
def replay(ids: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Send kept events again, to the subscriptions that match them now."""
    with progress("replayed") as report:
        count = admin().events.replay(ids or None, progress=report, **options)
    message = f"Queued {counted(count, 'delivery')}."
    if options["dry_run"]:
        message = f"Would go through {counted(count, 'event')}."
    show({"count": count, "dry_run": options["dry_run"]}, as_json, message)


@click.command()
@click.argument("ids", nargs=-1)
@click.option("--tenant")
@click.option("--key")
@click.option("--yes", "-y", is_flag=True, help="Do not ask, on a terminal.")
@dry_run_option
@json_option
def erase(ids: tuple[str, ...], yes: bool, dry_run: bool, as_json: bool, **labels: Any) -> None:
    """Delete every trace of some events, delivered or not."""
    theirs = admin().events
    if not (yes or dry_run) and sys.stdin.isatty():
        count = theirs.erase(ids or None, dry_run=True, **labels)
        click.confirm(f"Erase {counted(count, 'event')} for good?", abort=True, err=True)
    with progress("erased") as report:
        count = theirs.erase(ids or None, dry_run=dry_run, progress=report, **labels)
    message = f"{'Would erase' if dry_run else 'Erased'} {counted(count, 'event')}."
    show({"count": count, "dry_run": dry_run}, as_json, message)


COMMANDS = [emit, event, events, replay, erase]
