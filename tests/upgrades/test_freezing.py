"""Changing a function is one edit and one command, now and after this version is released."""

import pytest

from outbox_relay import migration_statements
from sql.freeze import FROZEN, frozen_copy
from tests.upgrades.databases import VERSION, differences_from_source, run

FROZEN_IN_DRAFT = FROZEN.relative_to(FROZEN.parents[3])
MADE_UP = "sql/functions/made_up.sql"
BEFORE = """
create type outbox.inner_pair as (a integer);
create type outbox.outer_pair as (pair outbox.inner_pair);
create type outbox.unwanted_pair as (a integer);
create function outbox.takes_pair(pair outbox.outer_pair) returns integer language sql return 1;
create function outbox.calls_taker() returns integer language sql return outbox.takes_pair(null);
create function outbox.callee(a integer) returns integer language sql return a;
create function outbox.caller() returns integer language sql return outbox.callee(1);
create function outbox.callers_caller() returns integer language sql return outbox.caller();
create function outbox.unwanted() returns integer language sql return 1;
create function outbox.calls_unwanted() returns integer language sql return outbox.unwanted();
create function outbox.body() returns text language sql return 'keep or replace';
"""
AFTER = """
create type outbox.inner_pair as (a integer, b text);
create type outbox.outer_pair as (pair outbox.inner_pair);
create function outbox.takes_pair(pair outbox.outer_pair) returns integer language sql return 1;
create function outbox.calls_taker() returns integer language sql return outbox.takes_pair(null);
create function outbox.callee(a integer, b integer = 0) returns integer language sql return a + b;
create function outbox.caller() returns integer language sql return outbox.callee(1);
create function outbox.callers_caller() returns integer language sql return outbox.caller();
create function outbox.calls_unwanted() returns integer language sql return outbox.added();
create function outbox.added() returns integer language sql return 2;
create function outbox.body() returns text language sql return 'add or replace';
"""
EDITS = {
    "a body": (r"'outbox', 'sweep'", "'outbox', 'sweep' || ''"),
    "a signature": (r"patterns\(event_type text\)", "patterns(event_type text, spare text = '')"),
    "a type": (r"(create type outbox.want as \()", r"\1spare text, "),
    "a new function": (
        r"(create function outbox.new_id)",
        r"create function outbox.spare() returns uuid language sql return outbox.new_id();\n\1",
    ),
    "a removed function": (r"(?s)create function outbox.try_to_sleep.*?;", ""),
}


def migrate(blank, release):
    blank.ok("migrate", **release.variables)
    assert differences_from_source(blank.url, release) == []


def test_the_frozen_copy_is_up_to_date():
    is_current = FROZEN.read_text(encoding="utf-8") == frozen_copy()
    assert is_current, "sql/functions/ has changed; run `python -m sql.freeze`"


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_reaches_databases_through_the_command(old, draft, edit):
    draft.edit_functions(*EDITS[edit])
    draft.freeze()
    migrate(old, draft)
    assert (draft.root / FROZEN_IN_DRAFT).read_text() != FROZEN.read_text()


def test_the_same_edits_make_the_next_version(blank, draft):
    run(blank.url, *migration_statements())
    draft.begin_next_version()
    for edit in EDITS.values():
        draft.edit_functions(*edit)
    draft.freeze()
    migrate(blank, draft)
    assert (draft.root / FROZEN_IN_DRAFT).read_text() == FROZEN.read_text()
    assert blank.value("select max(version) from outbox.migrations") == VERSION + 1


def test_what_depends_on_a_change_is_made_again_with_its_privileges(blank, draft, roles):
    draft.write(MADE_UP, BEFORE)
    draft.freeze()
    migrate(blank, draft)
    blank.db.execute(f"grant execute on function outbox.caller to {roles.names['shop']}")
    privileges = "select proacl::text from pg_proc where proname = 'caller'"
    granted = blank.value(privileges)

    for functions in (AFTER, BEFORE):  # the second brings back what the first has removed
        draft.begin_next_version()
        draft.write(MADE_UP, functions)
        draft.freeze()
        migrate(blank, draft)
        assert blank.value(privileges) == granted


def test_a_statement_that_would_not_be_copied_is_refused(draft):
    draft.write(MADE_UP, "revoke execute on function outbox.new_id from public;\n")
    with pytest.raises(AssertionError, match=r"made_up.sql may only create .*: revoke execute"):
        draft.freeze()
