import shutil
import subprocess
import sys
from textwrap import dedent

import pytest
from yarl import URL

from tests.support.outbox import ROOT, Outbox

SLOW_TO_LOAD = "cacheprovider", "schemathesis", "hypothesispytest", "xdist", "pytest_postgresql"


class Project:
    """A directory of an application's files, in which programs run against one database."""

    def __init__(self, outbox, root):
        self.outbox, self.root = outbox, root
        url = URL(outbox.url)
        self.variables = dict.fromkeys(outbox.settings) | {
            "PGHOST": url.host, "PGPORT": url.port, "PGDATABASE": url.name,
            "PGUSER": url.user, "PGPASSWORD": url.password,
            "encryption_key": outbox.settings["encryption_key"],
        }  # fmt: skip

    def write(self, name, text):
        with (self.root / name).open("a") as file:
            file.write("\n" + dedent(text))

    def python(self, *arguments, status=0, **variables):
        result = subprocess.run(
            [sys.executable, *arguments], cwd=self.root, text=True, timeout=150,
            env=self.outbox.environment(**self.variables | variables),
            stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        )  # fmt: skip
        assert result.returncode == status, result.stdout
        return result.stdout

    def manage(self, *arguments, **options):
        return self.python("manage.py", *arguments, **options)

    def pytest(self, *arguments, **options):
        unused = [f"-pno:{plugin}" for plugin in SLOW_TO_LOAD]
        return self.python("-m", "pytest", "-q", *unused, *arguments, **options)

    def start_relay(self, *arguments, **variables):
        command = sys.executable, self.root / "manage.py", "outbox", "run", *arguments
        return self.outbox.launch(*command, **self.variables | variables)


def copy_of_the_shop(outbox, directory):
    return Project(outbox, shutil.copytree(ROOT / "docs/examples/django_shop", directory / "site"))


@pytest.fixture
def shop(empty_url, receiver, tmp_path):
    """The manual's Django project, on an empty database."""
    with Outbox(empty_url, receiver, tmp_path) as outbox:
        yield copy_of_the_shop(outbox, tmp_path)


@pytest.fixture
def project(outbox, tmp_path):
    return Project(outbox, tmp_path)
