"""The commands that keep running: `run`, `listen`, `console`, `portal` and `demo`."""

import click

_prefix = click.option(
    "--prefix", default="", metavar="PATH", help="For a proxy that does not strip its path."
)


@click.command()
@click.option("--workers", type=click.IntRange(1, 256), default=1, metavar="N", help="Processes.")
@click.option("--drain", is_flag=True, help="Exit once nothing is due.")
@click.option("--app", metavar="MODULE:RELAY", help="A Relay with Python handlers.")
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    envvar="OUTBOX_LOG_LEVEL",
)
def run(workers: int, drain: bool, app: str | None, log_level: str) -> None:
    """Deliver events, until SIGTERM or Ctrl-C."""
    from outbox_relay.relay.workers import Job, run_here, supervise

    job = Job(app or click.get_current_context().obj, drain, log_level)
    if workers == 1:
        run_here(job)
    else:
        supervise(job, workers)


@click.command()
@click.option("--address", default="127.0.0.1:9000", show_default=True, metavar="HOST:PORT")
@click.option("--secret", envvar="OUTBOX_LISTEN_SECRET", help="Generated and shown if left out.")
@click.option("--status", type=click.IntRange(200, 599), default=200, help="What to answer.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON line a request.")
def listen(address: str, secret: str | None, status: int, as_json: bool) -> None:
    """Receive webhooks locally: verify each and print it."""
    from outbox_relay.cli.servers import serve_listener

    serve_listener(address, secret, status, as_json)


@click.command()
@click.option("--address", default="127.0.0.1:8080", show_default=True, metavar="HOST:PORT")
@_prefix
def console(address: str, prefix: str) -> None:
    """Serve the web console, and its JSON API under /api."""
    from outbox_relay.cli.servers import serve_console

    serve_console(address, prefix)


@click.command()
@click.option("--address", default="127.0.0.1:8081", show_default=True, metavar="HOST:PORT")
@_prefix
def portal(address: str, prefix: str) -> None:
    """Serve customers their endpoints and deliveries, and a JSON API under /api."""
    from outbox_relay.cli.servers import serve_portal

    serve_portal(address, prefix)


@click.command()
@click.option("--console", "with_console", is_flag=True, help="Stay, with console and portal.")
def demo(with_console: bool) -> None:
    """See it work, on a throwaway Postgres. Needs no configuration."""
    from outbox_relay.demo import run_demo

    run_demo(with_console)


COMMANDS = [run, listen, console, portal, demo]
