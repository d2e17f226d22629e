"""`subscription …`"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from outbox_relay.cli.output import admin, cell, json_option, print_fields, print_table, say, show
from outbox_relay.text import decode_file

Command = Callable[..., None]
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_LISTS = ("event_types", "pinned_cert_sha256")


def _value(flags: str, metavar: str, help: str, **more: Any) -> Callable[[Command], Command]:
    return click.option(*flags.split(), metavar=metavar, help=help, **more)


def _switch(name: str, help: str) -> Callable[[Command], Command]:
    return click.option(f"--{name}/--no-{name}", default=None, help=help)


_FIELD_OPTIONS: list[Callable[[Command], Command]] = [
    _value("--name", "NAME", "A name to use in commands."),
    _value("--description", "TEXT", "Free text."),
    _value("--event-types --type event_types", "TYPES", "Names, or order.*", multiple=True),
    _value("--filter", "JSON", "What the payload must contain."),
    _value("--tenant", "TENANT", "Get this tenant's events; * for all."),
    _value("--starting-seq", "N", "Backfill kept events from here; 0 for all."),
    _value("--secret", "SECRET", "Generated if left out; - reads standard input."),
    _value("--envelope", "NAME", "standard, event or raw."),
    _value("--body-signature", "STYLE", "hex or sha256."),
    _value("--header-prefix", "PREFIX", "Such as X-Webhook."),
    _value("--header headers", "'NAME: VALUE'", "An extra request header.", multiple=True),
    _switch("active", "Off, events queue."),
    _switch("self-service", "On, its tenant manages it, and it gets only published types."),
    _switch("ordered", "Keep each key's events in order."),
    _switch("hold-on-dead-letter", "Stop a key at its dead letter."),
    _switch("retry-client-errors", "Off, a 4xx is a dead letter at once."),
    _value("--batch-size", "N", "Events a request."),
    _value("--timeout", "DURATION", "For a request."),
    _value("--max-attempts", "N", "Before a dead letter."),
    _value("--retry-schedule", "DURATIONS", "Such as 5s,1m,1h."),
    _value("--rate-limit", "N", "Requests a second."),
    _value("--max-in-flight", "N", "Requests at once."),
    _value("--client-cert client_cert_pem", "FILE", "A client certificate, in PEM.", type=_FILE),
    _value("--client-key-ref", "REF", "file:///PATH or kms://ARN."),
    _value("--client-key client_key_pem", "FILE", "The key to encrypt with KMS.", type=_FILE),
    _value("--ca ca_pem", "FILE", "The only CAs to trust, in PEM.", type=_FILE),
    _value("--pin pinned_cert_sha256", "SHA256", "Of the server's certificate.", multiple=True),
    json_option,
]
_named = click.argument("reference", metavar="SUBSCRIPTION")


def _field_options(command: Command) -> Command:
    for option in reversed(_FIELD_OPTIONS):
        command = option(command)
    return command


def _fields(options: dict[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in options.items() if value is not None and value != ()}
    for name, value in fields.items():
        if isinstance(value, Path):
            fields[name] = decode_file(value.read_bytes(), str(value))
        elif name in _LISTS:
            fields[name] = ",".join(value)
        elif name == "secret" and value == "-":
            fields[name] = sys.stdin.readline().rstrip("\r\n")
    return fields


def _report(verb: str, row: dict[str, Any], as_json: bool) -> None:
    def for_people(_: Any) -> None:
        say(f"{verb} {row['name'] or row['url']} ({row['id']}).")
        if "secret" in row and not row["url"].startswith("handler:"):  # a handler verifies nothing
            say(f"Its secret, shown only this once: {row['secret']}")

    show(row, as_json, for_people)


@click.group()
def subscription() -> None:
    """Manage who gets which events. SUBSCRIPTION is a name or an id."""


@subscription.command()
@click.argument("address", metavar="URL", required=False)
@click.option("--url", hidden=True)
@_field_options
def add(address: str | None, url: str | None, as_json: bool, **options: Any) -> None:
    """Subscribe https://…, http://… or handler:NAME."""
    if bool(address) == bool(url):
        raise click.UsageError("give one URL to subscribe")
    _report("Added", admin().subscriptions.add(address or url or "", **_fields(options)), as_json)


@subscription.command("list")
@click.argument("search", required=False)
@json_option
def list_(search: str | None, as_json: bool) -> None:
    """List subscriptions, or those that mention SEARCH."""
    columns = ("id", "name", "url", "event_types", "tenant", "health", "pending", "dead_letters")
    rows = admin().subscriptions.list(search)
    show(rows, as_json, lambda _: print_table(rows, *columns, empty="No subscriptions."))


@subscription.command("show")
@_named
@json_option
def show_(reference: str, as_json: bool) -> None:
    """Show a subscription's settings and health."""
    row = admin().subscriptions.show(reference)
    show(row, as_json, lambda _: print_fields(row | {"cursor": None}))


@subscription.command()
@_named
@click.option("--url", help="Later attempts go here.")
@click.option("--clear", multiple=True, metavar="COLUMN", help="Unset a column, such as filter.")
@click.option("--grace", metavar="DURATION", help="How long the old certificate is a fallback.")
@_field_options
def update(reference: str, clear: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Change a subscription. --header replaces all of its headers."""
    fields = {name.replace("-", "_").lower(): None for name in clear} | _fields(options)
    if not fields:
        raise click.UsageError("say what to change; --help lists the options")
    _report("Updated", admin().subscriptions.update(reference, **fields), as_json)


@subscription.command()
@_named
@json_option
def pause(reference: str, as_json: bool) -> None:
    """Stop sending. Events queue."""
    _report("Paused", admin().subscriptions.pause(reference), as_json)


@subscription.command()
@_named
@json_option
def resume(reference: str, as_json: bool) -> None:
    """Send again after a pause or after being disabled, starting now."""
    _report("Resumed", admin().subscriptions.resume(reference), as_json)


@subscription.command()
@_named
@json_option
def retry(reference: str, as_json: bool) -> None:
    """Make waiting retries due now."""
    row = admin().subscriptions.retry(reference)
    _report("Retrying", row, as_json)
    if not row["active"]:
        click.echo(f"It is {row['health']}: nothing is sent until you resume it.", err=True)


@subscription.command("rotate-secret")
@_named
@click.option("--secret", help="Generated if left out; - reads standard input.")
@click.option("--grace", default="24h", show_default=True, help="For the old one; 0 revokes.")
@json_option
def rotate_secret(reference: str, as_json: bool, **options: Any) -> None:
    """Set a new secret. The old one keeps signing for a while."""
    row = admin().subscriptions.rotate_secret(reference, **_fields(options))
    _report("Rotated the secret of", row, as_json)


@subscription.command()
@_named
@json_option
def test(reference: str, as_json: bool) -> int:
    """Send one signed test event from here, and show the answer."""
    result = admin().subscriptions.test(reference)
    took = cell("seconds", result["seconds"])
    if result["delivered"]:
        show(result, as_json, f"Delivered: HTTP {result['status']} in {took}.")
        return 0
    show(result, as_json, f"Failed after {took}: {result['error']} {result['response'] or ''}")
    return 1


@subscription.command()
@_named
@click.option("--force", is_flag=True, help="Discard its queue and dead letters.")
@json_option
def remove(reference: str, force: bool, as_json: bool) -> None:
    """Delete a subscription."""
    _report("Removed", admin().subscriptions.remove(reference, force=force), as_json)
