"""The Django app, in processes of its own, since Django is set up once in each."""

import json
import re

import pytest

from outbox_relay import migration_statements
from tests.frameworks.conftest import copy_of_the_shop
from tests.support.outbox import ROOT, wait_until
from tests.upgrades.databases import differences_from_source

HANDLERS, SETTINGS = "shop/outbox_handlers.py", "shop/settings.py"
ON_PSYCOPG2 = """
    # Django takes psycopg2 only if it cannot import psycopg.
    import sys
    ours, sys.modules["psycopg"] = sys.modules.get("psycopg"), None
    import django.db.backends.postgresql.base as backend
    assert backend.Database.__name__ == "psycopg2"
    sys.modules.update(psycopg=ours) if ours else sys.modules.pop("psycopg")
"""
VARIANTS = {
    "psycopg": "",
    "psycopg2": ON_PSYCOPG2,
    "pool": 'DATABASES["default"]["OPTIONS"] = {"pool": True}',
}


@pytest.mark.parametrize("options", [[], ["--no-migrations"]])
def test_the_examples_tests_pass_and_leave_the_real_database_alone(shop, options):
    assert "3 passed" in shop.pytest(*options, database_url=shop.outbox.url)
    assert shop.outbox.count("pg_tables where schemaname in ('outbox', 'public')") == 0


def test_the_fixture_alone_gets_a_test_database_and_never_the_real_one(shop):
    shop.manage("migrate")
    shop.outbox.emit("real")
    shop.write("test_more.py", """
        import pytest
        from django.db import connection

        def test_alone(outbox):
            assert connection.settings_dict["NAME"].startswith("test_test_")

        def test_asked_for_too_late(request):
            with pytest.raises(pytest.fail.Exception, match="mark this test"):
                request.getfixturevalue("outbox")
    """)  # fmt: skip
    for test in ("test_alone", "test_asked_for_too_late"):
        assert "1 passed" in shop.pytest(f"test_more.py::{test}")
    assert shop.outbox.count("outbox.events") == 1


def test_djangos_own_runner(shop):
    shop.write("shop/tests.py", """
        from django import test
        from django.db import transaction
        from outbox_relay.django import emit
        from outbox_relay.django.testing import OutboxTestMixin
        from .models import Shipment

        class Steps(OutboxTestMixin):
            def test_one(self):
                with transaction.atomic():
                    emit("order.paid", {"id": 1}, key=1)
                self.outbox.assert_emitted("order.paid", key=1)
                assert self.outbox.run_handlers() == Shipment.objects.count() == 1
                with transaction.get_connection().cursor() as cursor:
                    assert cursor.execute("select count(*) from outbox.events").fetchone() == (1,)
            test_two = test_one

        class RolledBack(Steps, test.TestCase): ...
        class Committed(Steps, test.TransactionTestCase): ...
    """)  # fmt: skip
    assert "Ran 4 tests" in shop.manage("test", "shop")


def test_the_how_to_shows_the_examples_own_code():
    example = ROOT / "docs/examples/django_shop"
    lines = {line for path in example.rglob("*.py") for line in path.read_text().splitlines()}
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/how-to/django.md").read_text(), re.S)
    shown = [line for block in blocks[1:4] for line in block.splitlines() if line[:1] != "#"]
    assert len(shown) > 10
    assert [line for line in shown if line not in lines] == []


@pytest.mark.parametrize("found", [0, 1, 2])
def test_migrate_applies_what_is_lacking_and_declares_the_handlers(shop, found):
    with shop.outbox.db.transaction():
        for statement in migration_statements(0, found):
            shop.outbox.db.execute(statement)
    shop.manage("migrate", "shop")
    shop.manage("migrate")
    (row,) = json.loads(shop.manage("outbox", "subscription", "list", "--json"))
    assert (row["url"], row["event_types"]) == ("handler:ship", ["order.paid"])
    assert "No changes" in shop.manage("makemigrations", "--check")


def test_a_project_with_its_own_migration_follows_the_changelog(shop, new_database):
    own = shop.root / "shop/migrations/0002_outbox.py"
    head = (
        "from django.db import migrations\nfrom outbox_relay import migration_statements\n"
        "class Migration(migrations.Migration):\n    dependencies = [('shop', '0001_initial')]\n"
    )
    steps = "[migrations.RunSQL(migration_statements(n, n + 1)) for n in (0, 1)]"
    own.write_text(f"{head}    operations = {steps}")
    settings = (shop.root / SETTINGS).read_text()
    shop.write(SETTINGS, 'INSTALLED_APPS = ["shop"]')
    shop.manage("migrate")
    assert differences_from_source(shop.outbox.url) == []

    (shop.root / SETTINGS).write_text(settings)
    own.write_text(f"{head}    operations = []")
    for url in (shop.outbox.url, new_database()):
        shop.manage("migrate", PGDATABASE=url.rpartition("/")[2])
        assert differences_from_source(url) == []


def test_the_schema_belongs_to_the_role_that_django_assumes(shop):
    shop.outbox.db.execute(f'create role "owner of {shop.root.parent.name}" superuser')
    role = f"owner of {shop.root.parent.name}"
    shop.write(SETTINGS, f'DATABASES["default"]["OPTIONS"] = {{"assume_role": "{role}"}}')
    shop.manage("migrate")
    assert shop.outbox.rows(
        "select distinct tableowner from pg_tables where schemaname = 'outbox'"
    ) == [(role,)]


def test_manage_py_has_every_command(shop):
    shop.manage("migrate")
    assert "Usage: manage.py outbox" in shop.manage("outbox", "--help")
    assert "subscription" in shop.manage("help", "outbox")
    assert "--drain" in shop.manage("outbox", "run", "--help")
    assert "No such command" in shop.manage("outbox", "nonsense", status=2)
    assert "CommandError: no event has" in shop.manage("outbox", "event", "x", status=1)
    shop.manage("outbox", "emit", "order.paid", '{"id": 7}', "--settings", "shop.settings")
    shop.manage("outbox", "run", "--drain", "--workers", "2")
    assert shop.outbox.rows("select order_id from shop_shipment") == [(7,)]
    shop.manage("outbox", "doctor", status=1)  # no relay is running


@pytest.mark.parametrize(
    ("file", "text", "status", "message"),
    [
        (SETTINGS, 'OUTBOX["LEESE"] = "5s"', 1, "E001) OUTBOX has 'LEESE'"),
        (SETTINGS, 'OUTBOX["lease"] = "soon"', 1, "OUTBOX_LEASE: 'soon' is not a duration"),
        (SETTINGS, 'OUTBOX["DATABASE"] = "other"', 1, "DATABASES has no 'other'"),
        (SETTINGS, 'OUTBOX["DATABASE_URL"] = "dbname=x"', 1, "takes no DATABASE_URL"),
        (
            SETTINGS,
            'DATABASES["default"]["ENGINE"] = "django.db.backends.sqlite3"',
            1,
            "needs Postgres",
        ),
        (SETTINGS, "OUTBOX = {}", 0, 'W001) OUTBOX has no "ENCRYPTION_KEY"'),
        (HANDLERS, '@relay.handler("a")\nasync def a(event): ...', 1, "a must be a `def`"),
        (
            HANDLERS,
            '@relay.handler("a")\ndef a(event: "Event[Lost]"): ...',
            1,
            "E002) the handler a",
        ),
    ],
)
def test_checks_name_what_is_wrong(shop, file, text, status, message):
    shop.write(file, text)
    assert message in shop.manage("check", status=status, encryption_key=None)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_orm_has_its_effects_once_through_failures_and_a_restart(own_server, tmp_path, variant):
    shop = copy_of_the_shop(own_server, tmp_path)
    shop.write(SETTINGS, VARIANTS[variant])
    shop.write(HANDLERS, """
        import time
        from django.db import Error, connection, transaction
        from outbox_relay import RetryLater

        @relay.handler("trouble", types="trouble", timeout="2s", retry_schedule="0")
        def trouble(event):
            Shipment.objects.create(order_id=event.payload)
            if event.attempt == 1:
                transaction.commit()
            if event.attempt == 2:
                connection.cursor().execute("commit")
            if event.attempt == 3:
                transaction.set_rollback(True)
            if event.attempt == 4:
                time.sleep(3)
                transaction.on_commit(lambda: Shipment.objects.create(order_id=-1))
            transaction.on_commit(lambda: 1 / 0)

        @relay.handler("loose", types="loose", transactional=False, retry_schedule="0")
        def loose(event):
            assert not connection.in_atomic_block
            Shipment.objects.create(order_id=event.payload)

        @relay.handler("async", types="async", transactional=False, retry_schedule="0")
        async def awaited(event):
            try:
                await Shipment.objects.acreate(order_id=event.payload)
            except Error:
                raise RetryLater(0) from None
    """)  # fmt: skip
    shop.manage("migrate")
    relay = shop.start_relay()
    own_server.emit(0, type="trouble")
    for restart in range(2):
        own_server.emit({"id": 1})
        own_server.emit(2, type="loose")
        own_server.emit(3, type="async")
        own_server.wait_until_idle(60)
        if not restart:
            own_server.server.stop("fast")
            own_server.server.start()
            own_server.db = own_server.connect(autocommit=True)
    relay.terminate()
    assert relay.wait(30) == 0
    assert own_server.value("select array_agg(order_id order by order_id) from shop_shipment") == [
        0,
        1,
        1,
        2,
        2,
        3,
        3,
    ]
    story = own_server.admin.events.story(
        own_server.value("select id from outbox.events where seq = 1")
    )
    codes = [attempt["error_code"] for attempt in story["deliveries"][0]["history"]]
    assert codes == ["HANDLER_ERROR"] * 3 + ["HANDLER_TIMEOUT", None]


def test_a_handler_that_never_returns_keeps_neither_a_connection_nor_the_process(shop):
    shop.write(HANDLERS, """
        import time
        @relay.handler("stuck", types="*", timeout="1s", max_attempts=1, transactional=False)
        def stuck(event):
            Shipment.objects.count()
            time.sleep(999)
    """)  # fmt: skip
    shop.manage("migrate")
    shop.outbox.emit(type="a")
    relay = shop.start_relay()
    wait_until(lambda: shop.outbox.count("outbox.dead_letters"))
    wait_until(lambda: not shop.outbox.count("pg_stat_activity where query ~ '^SELECT COUNT'"))
    relay.terminate()
    assert relay.wait(30) == 0


@pytest.mark.parametrize("variant", ["psycopg", "psycopg2"])
def test_an_applications_tests(shop, variant):
    shop.write(SETTINGS, VARIANTS[variant])
    shop.write(
        SETTINGS,
        'DATABASES["other"] = DATABASES["default"] | {"NAME": DATABASES["default"]["NAME"] + "_2"}',
    )
    shop.write(HANDLERS, """
        from contextlib import suppress
        from django.db import IntegrityError
        from outbox_relay.django import emit

        @relay.handler("pay", types="order.placed", filter={"paid": True})
        def pay(event):
            emit("order.paid", {"id": event.payload["id"]}, metadata=event.metadata)
            if event.payload["id"] == 13 and event.attempt == 1:
                raise ValueError("unlucky")

        @relay.handler("swallow", types="swallow")
        def swallow(event):
            with suppress(IntegrityError):
                Shipment.objects.create(order_id=None)

        @relay.handler("async", types="later", transactional=False)
        async def awaited(event):
            await Shipment.objects.acreate(order_id=event.payload)
    """)  # fmt: skip
    shop.write("test_more.py", """
        import asyncio, io
        from datetime import timedelta
        import pytest
        from django.core.management import call_command
        from django.db import transaction
        from django.utils import timezone
        from outbox_relay import InvalidInput, NotInTransaction
        from outbox_relay.django import cancel, emit, get_admin, relay, reschedule
        from shop.models import Shipment

        made_at_import = get_admin()

        def test_handlers_chain_fail_loudly_and_run_once(outbox):
            emit("order.placed", {"id": 13, "paid": True}, metadata={"a": "b"})
            emit("order.placed", {"id": 14, "paid": False})
            with pytest.raises(ValueError, match="unlucky"):
                outbox.run_handlers()
            assert outbox.emitted("order.paid") == []
            assert [outbox.run_handlers(), outbox.run_handlers()] == [2, 0]
            outbox.assert_emitted("order.paid", metadata={"a": "b"})
            assert Shipment.objects.get().order_id == 13

        def test_a_swallowed_database_error_fails_as_it_would_in_a_relay(outbox):
            emit("swallow", None)
            with pytest.raises(transaction.TransactionManagementError):
                outbox.run_handlers()

        def test_scheduled_events(outbox):
            tomorrow = timezone.now() + timedelta(days=1)
            ids = [emit("later", n, deliver_at=tomorrow) for n in range(3)]
            assert cancel(ids[0]) and reschedule(ids[1], timezone.now())
            assert [outbox.run_handlers(), outbox.run_handlers(scheduled=True)] == [1, 1]
            assert sorted(Shipment.objects.values_list("order_id", flat=True)) == [1, 2]

        @pytest.mark.parametrize("again", [1, 2])
        def test_admin_rolls_back_with_the_test(outbox, again):
            made_at_import.event_types.publish("*")
            get_admin(tenant=7).subscriptions.add("https://example.com", name="once")
            assert len(get_admin(tenant=7).subscriptions.list()) == 1
            with pytest.raises(InvalidInput):
                get_admin(tenant=None)
            with pytest.raises(InvalidInput, match="transaction=True"):
                outbox.deliver_until_idle()

        def test_without_a_database_nothing_is_reached():
            for reach in (made_at_import.status, lambda: asyncio.run(relay.declare()),
                          lambda: call_command("outbox", "status")):
                with pytest.raises(RuntimeError, match="Database access not allowed"):
                    reach()

        @pytest.mark.parametrize("again", [1, 2])
        @pytest.mark.django_db(transaction=True, databases=["default", "other"])
        def test_with_commits(outbox, again):
            with pytest.raises(NotInTransaction):
                emit("a", 1)
            with transaction.atomic(), transaction.atomic("other"):
                emit("order.paid", {"id": 1})
                emit("elsewhere", again, using="other")
            assert [event.type for event in outbox.emitted()] == ["order.paid"]
            assert outbox.run_handlers() == Shipment.objects.count() == 1
            assert len(made_at_import.events.search()) == 1
            assert get_admin(using="other").events.search()[0]["type"] == "elsewhere"
            call_command("outbox", "status", "--json", stdout=(shown := io.StringIO()))
            assert '"unrouted": 1' in shown.getvalue()
    """)  # fmt: skip
    assert "8 passed" in shop.pytest("test_more.py")
