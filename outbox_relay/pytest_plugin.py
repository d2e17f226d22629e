"""The fixture `outbox`. Every pytest run loads this module, so it imports next to nothing."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from outbox_relay.testing.fixture import Outbox

_DJANGO_APP = "outbox_relay.django"


def _has_django_app() -> bool:
    registry = sys.modules.get("django.apps")
    return bool(registry and registry.apps.ready and registry.apps.is_installed(_DJANGO_APP))


def _asks_for_a_database(item: Any) -> bool:
    fixtures = {"db", "transactional_db", "live_server"} & {*item.fixturenames}
    return bool(fixtures or item.get_closest_marker("django_db"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """pytest-django makes a test database only if it sees, by now, that some test needs it."""
    for item in items:
        uses_ours = "outbox_tx" in getattr(item, "fixturenames", ()) and _has_django_app()
        if uses_ours and not _asks_for_a_database(item):
            from outbox_relay.django.conf import alias_of

            item.add_marker(pytest.mark.django_db(databases={"default", alias_of()}))


@pytest.fixture
def outbox_tx(request: pytest.FixtureRequest) -> Any:
    """The session or connection that the test writes through. Override it, unless on Django."""
    if not _has_django_app():
        pytest.fail(
            "the fixture `outbox` needs to know the test's transaction: define a fixture "
            f'`outbox_tx` that returns your session or connection, or add "{_DJANGO_APP}" to '
            "INSTALLED_APPS",
            pytrace=False,
        )
    if not _asks_for_a_database(request.node):
        pytest.fail("mark this test django_db, or it has no test database", pytrace=False)
    from outbox_relay.django.conf import connection_for

    request.getfixturevalue("db")
    return connection_for()


@pytest.fixture
def outbox_app() -> Any:
    """The `Relay` whose handlers `outbox.run_handlers()` runs. Override it, unless on Django."""
    return sys.modules[_DJANGO_APP].relay if _has_django_app() else None


@pytest.fixture
def outbox(outbox_tx: Any, outbox_app: Any) -> Iterator["Outbox"]:
    """Has `emitted()`, `assert_emitted(type, **fields)` and `run_handlers()`."""
    if getattr(outbox_tx, "vendor", None):
        from outbox_relay.django.testing import DjangoOutbox

        fixture: Outbox = DjangoOutbox(outbox_tx, outbox_app)
    else:
        from outbox_relay import testing

        fixture = testing.Outbox(outbox_tx, outbox_app)
    yield fixture
    fixture.close()
