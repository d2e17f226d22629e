"""Tables for people, JSON for scripts, and progress on long work."""

import pkgutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

import click

from outbox_relay.values.jsonable import to_json
from outbox_relay.values.text import printable
from outbox_relay.values.times import format_duration

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

    from outbox_relay.admin import Admin

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
dry_run_option = click.option("--dry-run", is_flag=True, help="Only count.")
_COLOURS = {
    "green": ("healthy", "delivered", "ok"),
    "yellow": ("paused", "failing", "pending", "unrouted", "circuit open"),
    "red": ("stopped", "disabled", "failed", "problem"),
}
_STYLES = {word: colour for colour, words in _COLOURS.items() for word in words}


def admin() -> "Admin":
    from outbox_relay.admin import Admin

    app = click.get_current_context().obj
    return Admin(pkgutil.resolve_name(app).settings if app else None)


def show(value: Any, as_json: bool, for_people: Callable[[Any], None] | str) -> None:
    if as_json:
        click.echo(to_json(value, indent=2))
    elif isinstance(for_people, str):
        say(for_people)
    else:
        for_people(value)


def say(line: str) -> None:
    click.echo(printable(line))


def cell(name: str, value: Any) -> str:
    if value is None or value == []:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, datetime):
        return value.astimezone(UTC).strftime("%Y-%m-%d %H:%M:%SZ")
    if isinstance(value, timedelta):
        return format_duration(value.total_seconds())
    if name.endswith("seconds"):
        return format_duration(value)
    if isinstance(value, dict) or name == "filter":
        return to_json(value)
    if isinstance(value, list):
        return ", ".join(cell("", item) for item in value)
    return printable(str(value))


def table(rows: Sequence[Mapping[str, Any]], *columns: str) -> "Table":
    from rich.table import Table
    from rich.text import Text

    result = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        heading = column.removesuffix("_seconds").replace("_", " ").upper()
        result.add_column(heading, overflow="fold", no_wrap=column.endswith("id"))
    for row in rows:
        texts = [(column, cell(column, row[column])) for column in columns]
        # As Text, so that nothing in a value is read as markup.
        result.add_row(*(Text(text, _style(column, text)) for column, text in texts))
    return result


def _style(column: str, text: str) -> str:
    return _STYLES.get(text, "") if column in ("health", "status", "result") else ""


def console() -> "Console":
    from rich.console import Console

    return Console(width=None if sys.stdout.isatty() else 10_000)


def print_table(rows: Sequence[Mapping[str, Any]], *columns: str, empty: str = "None.") -> None:
    if not rows:
        say(empty)
        return
    screen = console()
    with screen.capture() as captured:
        screen.print(table(rows, *columns))
    click.echo("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_fields(row: Mapping[str, Any]) -> None:
    shown = {name: value for name, value in row.items() if value not in (None, [])}
    width = max(map(len, shown))
    for name, value in shown.items():
        text = "(set)" if name.endswith("_pem") else cell(name, value)
        say(f"{name:<{width}}  {text}")


@contextmanager
def progress(verb: str) -> Iterator[Callable[[int, int | None], None]]:
    """On standard error: redrawn in place on a terminal, and a line a second elsewhere."""
    live = sys.stderr.isatty()
    shown_at, drawn = time.monotonic(), False

    def report(done: int, total: int | None) -> None:
        nonlocal shown_at, drawn
        if time.monotonic() - shown_at >= (0.1 if live else 1):
            shown_at, drawn = time.monotonic(), live
            line = f"{verb} {done:,}" + (f" of {total:,} ({done / total:.0%})" if total else "")
            click.echo(f"\r{line}" if live else line, nl=not live, err=True)

    try:
        yield report
    finally:
        if drawn:
            click.echo("\r\033[K", nl=False, err=True)
