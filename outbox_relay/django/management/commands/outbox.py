"""`manage.py outbox …`: every command of `outbox-relay`, on the project's settings and handlers."""

import sys
from argparse import REMAINDER, ArgumentParser
from contextlib import redirect_stdout
from typing import Any

from django.core.management import BaseCommand, CommandError

from outbox_relay.cli import Failure, execute


class Command(BaseCommand):  # type: ignore[misc]
    help = "Runs the relay, and operates the outbox."

    def create_parser(self, prog_name: str, subcommand: str, **options: Any) -> Any:
        return super().create_parser(prog_name, subcommand, add_help=False, **options)

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("-h", "--help", action="store_true")
        parser.add_argument("args", nargs=REMAINDER)

    def print_help(self, *_: str) -> None:
        self.handle(help=True)

    def handle(self, *arguments: str, **options: Any) -> None:
        # Django has acted on these already, wherever they stood.
        theirs = ArgumentParser(add_help=False, allow_abbrev=False)
        theirs.add_argument("--settings")
        theirs.add_argument("--pythonpath")
        ours = ["--help"] if options["help"] else theirs.parse_known_args(arguments)[1]
        try:
            with redirect_stdout(options.get("stdout") or sys.stdout):
                status = execute(ours, "manage.py outbox", "outbox_relay.django.worker:relay")
        except Failure as failure:
            message = str(failure).replace("`outbox-relay ", "`manage.py outbox ")
            raise CommandError(message, returncode=failure.status) from None
        if status:
            sys.exit(status)
