"""However a database came to this version, it has the same schema."""

import pytest

from outbox_relay import migration_statements
from outbox_relay.testing import install_schema
from tests.upgrades.databases import (
    CURRENT,
    differences_from_source,
    dump_schema,
    install_version_1,
    run,
)


@pytest.mark.parametrize("migrator", ["owner", "superuser"])
def test_a_migrated_database_equals_a_fresh_one_with_its_owners_and_grants(
    postgres, new_database, roles, first_release, migrator
):
    fresh, migrated = new_database(), new_database()
    install_schema(roles.hand_over(fresh))
    run(fresh, f"grant execute on function outbox.emit_of_version_1 to {roles.names['shop']}")
    roles.grant(fresh, CURRENT)
    install_version_1(owner_url := roles.hand_over(migrated))
    roles.grant(migrated, first_release)
    install_schema(owner_url if migrator == "owner" else migrated)
    assert dump_schema(postgres, migrated) == dump_schema(postgres, fresh)
    assert differences_from_source(migrated) == differences_from_source(fresh) == []


def test_the_migrators_default_privileges_open_nothing(old, roles):
    stranger = roles.names["shop"]
    defaults = [
        f"alter default privileges grant all on {kind} to {stranger}"
        for kind in ("tables", "sequences", "routines")
    ]
    run(old.url, *defaults, *migration_statements(1))
    assert old.count(f"pg_shdepend where refobjid = '{stranger}'::regrole and deptype = 'a'") == 3


def test_only_the_owner_may_execute_what_runs_as_the_owner(outbox):
    definers = "pg_proc where pronamespace = 'outbox'::regnamespace and prosecdef"
    assert outbox.count(definers)
    is_public = "has_function_privilege('public', oid, 'execute')"
    assert outbox.rows(f"select proname from {definers} and {is_public}") == []
