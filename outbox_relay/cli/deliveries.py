"""`delivery …`"""

from typing import Any

import click

from outbox_relay.cli.events import print_delivery, time_options
from outbox_relay.cli.output import admin, json_option, print_table, say, show


@click.group()
def delivery() -> None:
    """Read the delivery log, and send again. EVENT is an id, and SUBSCRIPTION a name or an id."""


@delivery.command("list")
@click.option("--subscription", metavar="NAME_OR_ID")
@click.option("--status", help="pending, retrying, delivered, failed or discarded.")
@click.option("--type", help="A name, or order.*")
@time_options
@click.option("--limit", default=50, show_default=True)
@click.option("--before", "cursor", metavar="CURSOR", help="For the next page.")
@json_option
def list_(as_json: bool, **filters: Any) -> None:
    """List deliveries, newest event first."""
    rows = admin().deliveries.list(**filters)

    def for_people(_: Any) -> None:
        named = [
            {**r, "subscription": r["subscription_name"] or r["subscription_id"]} for r in rows
        ]
        columns = ["at", "event_id", "type", "subscription", "status", "attempts", "last_error"]
        print_table(named, *columns, empty="No deliveries.")
        if len(rows) == filters["limit"]:
            say(f"For older ones, add --before {rows[-1]['cursor']}")

    show(rows, as_json, for_people)


@delivery.command("show")
@click.argument("event")
@click.argument("subscription")
@json_option
def show_(event: str, subscription: str, as_json: bool) -> None:
    """Show a delivery's request, without secrets, and every attempt."""

    def for_people(found: Any) -> None:
        if request := found["request"]:
            headers = [f"{name}: {value}" for name, value in request["headers"].items()]
            for line in (f"To {request['to']}", *headers, "", request["body"], ""):
                say(line)
        print_delivery(found)

    show(admin().deliveries.show(event, subscription), as_json, for_people)


@delivery.command()
@click.argument("event")
@click.argument("subscription")
@click.option("--new-id", is_flag=True, help="Get past a receiver's inbox, or run a handler again.")
@json_option
def resend(event: str, subscription: str, new_id: bool, as_json: bool) -> None:
    """Make a delivery due now, whether it succeeded, is dead, or waits for a retry."""
    result = admin().deliveries.resend(event, subscription, new_id=new_id)
    state = ": ".join(filter(None, [result["status"], result["waiting"] or result["last_error"]]))
    show(result, as_json, f"Resent. It is now {state}.")
