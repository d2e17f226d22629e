import re
from datetime import UTC, datetime, timedelta

import pytest

from outbox_relay import InvalidInput, Settings
from outbox_relay.values.times import format_duration, parse_duration, parse_moment
from tests.support.outbox import ROOT


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("500ms", 0.5), (" 10S ", 10), ("1h30m", 5400), ("1.5 hours", 5400), ("7d", 604800), ("0", 0)],
)
def test_durations_as_people_write_them(text, seconds):
    assert (
        parse_duration(text)
        == parse_duration(format_duration(seconds))
        == timedelta(seconds=seconds)
    )


@pytest.mark.parametrize(
    "text",
    [
        "2027-01-31T09:00Z",
        "2027-01-31 09:00:00 UTC",
        "2027-01-31t10:00+01:00",
        "20270131T090000z",
        "2027-01-31 04:00:00 -0500",
        "Sun, 31 Jan 2027 09:00:00 GMT",
    ],
)
def test_times_as_people_write_them(text):
    assert parse_moment(text) == datetime(2027, 1, 31, 9, tzinfo=UTC)


def test_a_relative_time_works_and_an_ambiguous_one_is_refused():
    assert (datetime.now(UTC) - parse_moment("6 hours ago")).total_seconds() == pytest.approx(
        21600, abs=60
    )
    for text, cause in (("2027-01-31 09:00", "no time zone"), ("01/02/2027", "not a time")):
        with pytest.raises(InvalidInput, match=cause):
            parse_moment(text)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TICK", "3"),
        ("TICK", "0"),
        ("LEASE", "ten"),
        ("RETENTION", "-1d"),
        ("RETENTION", "999999999w"),
        ("RETRY_SCHEDULE", "1s,x"),
        ("RETRY_SCHEDULE", ","),
        ("MAX_ATTEMPTS", "0"),
        ("CLAIM_SIZE", "many"),
        ("ALLOW_NETWORKS", "localhost"),
        ("METRICS_ADDRESS", "9464"),
        ("ENCRYPTION_KEY", "hush"),
        ("DATABASE_URL", "mysql://me:hush@db/x"),
        ("TRACE_URL", "javascript:{trace_id}"),
    ],
)
def test_a_bad_value_is_named_and_no_secret_is_echoed(monkeypatch, name, value):
    monkeypatch.setenv("OUTBOX_DATABASE_URL", "postgresql:///x")
    monkeypatch.setenv(f"OUTBOX_{name}", value)
    with pytest.raises(InvalidInput, match=f"^OUTBOX_{name}: ") as refused:
        Settings()
    assert "hush" not in str(refused.value)


def test_a_sqlalchemy_url_is_accepted_and_secrets_stay_out_of_the_repr():
    settings = Settings(database_url=" postgresql+asyncpg://me:hush@db/x\n", admin_token="hush")
    assert settings.database_url == "postgresql://me:hush@db/x"
    assert "hush" not in repr(settings)


def test_every_setting_is_in_the_reference():
    reference = (ROOT / "docs/reference/settings.md").read_text()
    assert [
        name for name in Settings.model_fields if f"`OUTBOX_{name.upper()}`" not in reference
    ] == []


def test_the_defaults_are_those_in_the_reference():
    reference = (ROOT / "docs/reference/settings.md").read_text()
    stated = dict(re.findall(r"^\| `OUTBOX_(\w+)` \| `?(\d[\w,]*)`? \|", reference, re.MULTILINE))
    assert len(stated) == 15
    given = {name.lower(): value for name, value in stated.items()}
    assert Settings(database_url="postgresql://", **given) == Settings(database_url="postgresql://")
