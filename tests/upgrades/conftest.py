import pytest

from tests.support.outbox import Outbox
from tests.upgrades import releases
from tests.upgrades.databases import Roles, install_version_1


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    if not releases.has_history():
        pytest.skip(f"release 0.1.0 needs git, and a clone that has commit {releases.FIRST_COMMIT}")
    return releases.unpack_first_release(tmp_path_factory.mktemp("first_release"))


@pytest.fixture
def draft(tmp_path):
    return releases.Draft(tmp_path / "draft")


@pytest.fixture
def roles(postgres):
    return Roles(postgres.url)


@pytest.fixture
def blank(empty_url, receiver, tmp_path):
    """An outbox whose database has no schema yet."""
    with Outbox(empty_url, receiver, tmp_path) as made:
        yield made


@pytest.fixture
def old(blank):
    """An outbox on schema version 1, which the test is to migrate."""
    install_version_1(blank.url)
    yield blank
    assert blank.violations() == []
