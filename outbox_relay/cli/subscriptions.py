"""`subscription …`"""

import sys
from typing import TYPE_CHECKING, Any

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
from outbox_relay.cli.setting_options import read_options, setting_options
from outbox_relay.values.text import counted

if TYPE_CHECKING:
    from outbox_relay.admin.records import Subscription

_named = click.argument("reference", metavar="SUBSCRIPTION")
_named_or_all = click.argument("reference", metavar="[SUBSCRIPTION]", required=False)
_owner = click.option("--tenant", help="The customer who manages it, if it is given by name.")


def _report(verb: str, row: "Subscription", as_json: bool) -> None:
    def for_people(_: Any) -> None:
        say(f"{verb} {row['name'] or row['url']} ({row['id']}).")
        if "secret" in row and row["public_key"]:
            say(f"Its public key, for the receiver: {row['public_key']}")
        elif "secret" in row and row["kind"] == "webhook":  # nothing else is signed
            say(f"Its secret, shown only this once: {row['secret']}")

    show(row, as_json, for_people)


@click.group()
def subscription() -> None:
    """Manage who gets which events. SUBSCRIPTION is a name or an id."""


@subscription.command()
@click.argument("address", metavar="URL", required=False)
@setting_options
@json_option
def add(address: str | None, url: str | None, as_json: bool, **options: Any) -> None:
    """Subscribe https://…, handler:NAME, or a broker such as kafka://HOST:9092."""
    if bool(address) == bool(url):
        raise click.UsageError("give one URL to subscribe")
    _report(
        "Added", admin().subscriptions.add(address or url or "", **read_options(options)), as_json
    )


@subscription.command("list")
@click.argument("search", required=False)
@click.option("--tenant")
@click.option("--health", help="stopped, disabled, circuit-open, failing, paused or healthy.")
@json_option
def list_(search: str | None, as_json: bool, **filters: Any) -> None:
    """List subscriptions, or those that mention SEARCH."""
    columns = ["id", "name", "url", "event_types", "tenant", "self_service"]
    columns += ["health", "pending", "dead_letters"]
    rows = admin().subscriptions.list(search, **filters)
    show(rows, as_json, lambda _: print_table(rows, *columns, empty="No subscriptions."))


@subscription.command("show")
@_named
@json_option
def show_(reference: str, as_json: bool) -> None:
    """Show a subscription's settings and health."""
    row = admin().subscriptions.show(reference)
    show(
        row,
        as_json,
        lambda _: print_fields(
            {**row, "cursor": None, "operator_limits": row["operator_limits"] or None}
        ),
    )


@subscription.command()
@_named
@click.option("--clear", multiple=True, metavar="COLUMN", help="Unset a column, such as filter.")
@click.option("--grace", metavar="DURATION", help="For the old certificate or kind of signature.")
@setting_options
@json_option
def update(reference: str, clear: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Change a subscription. --header replaces all of its headers; the value *** keeps one."""
    fields = {name.replace("-", "_").lower(): None for name in clear} | read_options(options)
    if not fields:
        raise click.UsageError("say what to change; --help lists the options")
    _report("Updated", admin().subscriptions.update(reference, **fields), as_json)


@subscription.command()
@_named_or_all
@click.option("--all", "everything", is_flag=True, help="Every active one, handlers too.")
@json_option
def pause(reference: str | None, everything: bool, as_json: bool) -> None:
    """Stop sending. Events queue."""
    if _is_one(reference, everything):
        _report("Paused", admin().subscriptions.pause(reference or ""), as_json)
    else:
        _report_count("Paused", admin().subscriptions.pause_all(), as_json)


@subscription.command()
@_named_or_all
@click.option("--all", "everything", is_flag=True, help="Those that `pause --all` has paused.")
@click.option("--skip-backlog", is_flag=True, help="Discard what has queued, and send what is new.")
@json_option
def resume(reference: str | None, everything: bool, skip_backlog: bool, as_json: bool) -> None:
    """Send again after a pause or after being disabled, starting now."""
    if _is_one(reference, everything):
        theirs, name = admin().subscriptions, reference or ""
        if skip_backlog and sys.stdin.isatty():
            waiting = counted(theirs.show(name)["pending"], "pending delivery")
            click.confirm(f"Discard its backlog, of {waiting} so far?", abort=True, err=True)
        row = theirs.resume(name, skip_backlog=skip_backlog)
        _report("Skipped the backlog of, and resumed," if skip_backlog else "Resumed", row, as_json)
    elif skip_backlog:
        raise click.UsageError("--skip-backlog is for one subscription at a time")
    else:
        _report_count("Resumed", admin().subscriptions.resume_all(), as_json)


def _is_one(reference: str | None, everything: bool) -> bool:
    if (reference is not None) == everything:
        raise click.UsageError("give one SUBSCRIPTION, or --all")
    return not everything


def _report_count(verb: str, count: int, as_json: bool) -> None:
    show({"count": count}, as_json, f"{verb} {counted(count, 'subscription')}.")


@subscription.command()
@_named
@click.option("--since", required=True, metavar="TIME", help="When its outage began.")
@dry_run_option
@json_option
def recover(reference: str, as_json: bool, **options: Any) -> None:
    """Send again what has failed or expired, retry the rest, and undo a disabling."""
    with progress("resent") as report:
        count = admin().subscriptions.recover(reference, progress=report, **options)
    message = f"Resent {counted(count, 'delivery')}, and made due what was waiting."
    if options["dry_run"]:
        message = f"Would resend {counted(count, 'delivery')}."
    show({"count": count, "dry_run": options["dry_run"]}, as_json, message)
    if not options["dry_run"]:
        _warn_if_inactive(admin().subscriptions.show(reference))


def _warn_if_inactive(row: "Subscription") -> None:
    if not row["active"]:
        click.echo(f"It is {row['health']}: nothing is sent until you resume it.", err=True)


@subscription.command()
@_named
@json_option
def retry(reference: str, as_json: bool) -> None:
    """Make waiting retries due now."""
    row = admin().subscriptions.retry(reference)
    _report("Retrying", row, as_json)
    _warn_if_inactive(row)


@subscription.command("rotate-secret")
@_named
@click.option("--secret", help="Generated if left out; - reads standard input.")
@click.option("--grace", default="24h", show_default=True, help="For the old one; 0 revokes.")
@_owner
@json_option
def rotate_secret(reference: str, as_json: bool, **options: Any) -> None:
    """Set a new secret. The old one keeps signing for a while."""
    row = admin().subscriptions.rotate_secret(reference, **read_options(options))
    _report("Rotated the secret of", row, as_json)


@subscription.command()
@_named
@json_option
def test(reference: str, as_json: bool) -> int:
    """Send one test event from here, and show the answer."""
    result = admin().subscriptions.test(reference)
    took = cell("seconds", result["seconds"])
    if result["delivered"]:
        answer = f": HTTP {result['status']}" if result["status"] else ""
        show(result, as_json, f"Delivered{answer} in {took}.")
        return 0
    show(result, as_json, f"Failed after {took}: {result['error']} {result['response'] or ''}")
    return 1


@subscription.command()
@_named
@click.option("--force", is_flag=True, help="Discard its queue and dead letters.")
@_owner
@json_option
def remove(reference: str, as_json: bool, **options: Any) -> None:
    """Delete a subscription."""
    _report("Removed", admin().subscriptions.remove(reference, **options), as_json)
