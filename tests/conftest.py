import os
import shutil
import tempfile
import uuid
from contextlib import ExitStack, contextmanager

import psycopg
import pytest
from hypothesis import HealthCheck, settings
from pytest_postgresql.janitor import DatabaseJanitor

from outbox_relay.testing import RecordingReceiver, ThrowawayPostgres, install_schema
from tests.support.outbox import Outbox
from tests.support.pgbouncer import run_pgbouncer

MEMORY = "/dev/shm"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# The developer's own settings must not lead a test to their database, collector or cloud.
for name in list(os.environ):
    if name.startswith(("OUTBOX_", "OTEL_", "AWS_", "PG")) and name != "OUTBOX_POSTGRES_BIN":
        del os.environ[name]
os.environ["no_proxy"] = os.environ["NO_PROXY"] = "*"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull
# Or each of several hundred child processes would compile the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def janitor(server, name, **more):
    login = {"user": "postgres", "password": server.password}
    return DatabaseJanitor(host="127.0.0.1", port=server.port, dbname=name, **login, **more)


@contextmanager
def in_memory_if_there_is_room(server):
    """Gives a tablespace. On a disk, making and dropping databases takes a fifth of the run."""
    if not os.access(MEMORY, os.W_OK) or shutil.disk_usage(MEMORY).free < 2e9:
        yield "pg_default"
        return
    with tempfile.TemporaryDirectory(dir=MEMORY) as directory:
        shutil.chown(directory, server.data.stat().st_uid)
        run(server, f"create tablespace memory location '{directory}'")
        yield "memory"


def run(server, statement):
    with psycopg.connect(server.url, autocommit=True) as conn:
        conn.execute(statement)


@pytest.fixture(scope="session")
def postgres():
    with (
        ThrowawayPostgres(fsync="off", max_prepared_transactions=2) as server,
        in_memory_if_there_is_room(server) as tablespace,
    ):
        run(server, f"create database migrated tablespace {tablespace}")
        install_schema(server.url.removesuffix("postgres") + "migrated")
        yield server


@pytest.fixture
def new_database(postgres):
    with ExitStack() as stack:

        def create(**options):
            name = f"test_{uuid.uuid4().hex}"
            stack.enter_context(janitor(postgres, name, **options))
            return postgres.url.removesuffix("postgres") + name

        yield create


@pytest.fixture
def empty_url(new_database):
    return new_database()


@pytest.fixture
def receiver():
    with RecordingReceiver() as server:
        yield server


@pytest.fixture
def outbox(new_database, receiver, tmp_path):
    with Outbox(new_database(template_dbname="migrated"), receiver, tmp_path) as made:
        yield made
        assert made.violations() == []


@pytest.fixture
def own_server(receiver, tmp_path):
    """An outbox on a Postgres of its own, `.server`, that a test may stop."""
    with ThrowawayPostgres() as server:
        install_schema(server.url)
        with Outbox(server.url, receiver, tmp_path) as made:
            made.server = server
            yield made
            assert made.violations() == []


@pytest.fixture
def pgbouncer_url(outbox):
    with run_pgbouncer(outbox.url) as url:
        yield url
