"""`status` and `doctor`."""

import time
from typing import TYPE_CHECKING, Any

import click

from outbox_relay.cli.output import admin, cell, json_option, print_table, say, show
from outbox_relay.values.jsonable import to_json
from outbox_relay.values.text import counted

if TYPE_CHECKING:
    from outbox_relay.admin.records import Status, SubscriptionHealth

_MOST_ROWS = 30


@click.command()
@click.option("--watch", is_flag=True, help="Refresh every two seconds.")
@json_option
def status(watch: bool, as_json: bool) -> None:
    """Show the backlog, rates, relays and each subscription's health."""
    operator = admin()
    if not watch:
        show(operator.status(), as_json, _print_status)
        return
    while True:
        current = operator.status()
        if as_json:
            click.echo(to_json(current))
        else:
            click.clear()
            _print_status(current)
        time.sleep(2)


def _print_status(status: "Status") -> None:
    relays, subscriptions = status["relays"], status["subscriptions"]
    polling = sum(not relay["listening"] for relay in relays)
    running = f"{len(relays)} running" + (f", {polling} without LISTEN" if polling else "")
    oldest = cell("seconds", status["oldest_due_seconds"])
    say(f"Relays        {running if relays else 'none running: start `outbox-relay run`'}")
    backlog = f"{status['backlog']:,} ({status['unrouted']:,} unrouted)"
    say(f"Backlog       {backlog}, oldest due {oldest}")
    say(
        f"Last minute   {status['delivered_per_second']:,.1f}/s delivered, "
        f"{status['failed_per_second']:,.1f}/s failed, "
        f"mean latency {cell('seconds', status['mean_latency_seconds'])}"
    )
    say(f"Dead letters  {status['dead_letters']:,}")
    say("")
    rows = [
        {**row, "subscription": row["name"] or row["id"], "why": _why(row)}
        | {"pending": row["pending"] + row["unrouted"]}
        for row in subscriptions[:_MOST_ROWS]
    ]
    columns = ["subscription", "health", "pending", "oldest_due_seconds", "dead_letters"]
    columns += ["concurrency", "why"]
    print_table(rows, *columns, empty="No subscriptions: add one with `subscription add`.")
    if len(subscriptions) > _MOST_ROWS:
        say(f"… and {len(subscriptions) - _MOST_ROWS:,} more, none of them worse.")


def _why(row: "SubscriptionHealth") -> str | None:
    failures = row["consecutive_failures"]
    last = f", the last: {row['last_error']}" if row["last_error"] else ""
    streak = f"{counted(failures, 'failure')} in a row{last}" if failures else None
    disabled = row["auto_disabled_reason"] and row["auto_disabled_reason"] + last
    held = row["held_until"] and f"held by Retry-After until {cell('', row['held_until'])}"
    limited = row["limited_by"] if row["pending"] else None
    return row["fault"] or disabled or held or streak or limited


@click.command()
@click.option("--long-transaction", default="5m", show_default=True, help="What counts as long.")
@json_option
def doctor(long_transaction: str, as_json: bool) -> int:
    """Find what is wrong, and say how to mend it."""
    findings = admin().doctor(long_transaction)

    def for_people(_: Any) -> None:
        for finding in findings:
            if finding["ok"]:
                say(f"ok       {finding['check']}")
            else:
                say(f"problem  {finding['check']}: {finding['detail']}")
                say(f"         mend: {finding['mend']}")

    show(findings, as_json, for_people)
    return 0 if all(finding["ok"] for finding in findings) else 1


COMMANDS = [status, doctor]
