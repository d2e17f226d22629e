"""Each of the fault run's checks fires on the smallest history that is wrong in its way."""

import uuid

import pytest

from tests.faults.actors import effects, producers
from tests.faults.actors.consumers import PAID, UNPUBLISHED, Consumer
from tests.faults.checker import check


class History:
    def __init__(self, conn):
        self._conn = conn
        conn.execute(producers.TABLES + effects.TABLE)

    def event(self, n=0, tenant="acme", type=PAID, committed=True):
        event_id = uuid.uuid4()
        if committed:
            self._conn.execute("insert into produced values (%s, %s, %s)", [event_id, tenant, type])
        return event_id, {"tenant": tenant, "type": type, "key": 1, "n": n}

    def apply(self, *events):
        effects.record(self._conn, "consumer", events)

    def wrongs(self, tenant="acme", self_service=False, taken_back=()):
        consumer = Consumer("consumer", tenant, self_service=self_service)
        counts = check(self._conn, [consumer], taken_back)
        return {name: count for name, count in counts.items() if count}


@pytest.fixture
def history(outbox):
    return History(outbox.db)


def test_an_event_is_lost_only_to_those_who_are_owed_it(history):
    history.event(type=UNPUBLISHED)
    assert history.wrongs() == history.wrongs(tenant="*") == {"lost": 1}
    assert history.wrongs(tenant=None) == history.wrongs(self_service=True) == {}


def test_repeats_and_disorder(history):
    first, second = history.event(1), history.event(2)
    history.apply(second, first, first)
    assert history.wrongs() == {"twice": 1, "out of order": 1}


def test_an_uncommitted_event_is_a_phantom_unless_a_failover_took_it_back(history):
    vanished = history.event(2, committed=False)
    history.apply(vanished, history.event(1))
    assert history.wrongs() == {"phantom": 1, "out of order": 1}
    assert history.wrongs(taken_back=[vanished[0]]) == {}


@pytest.mark.parametrize(
    ("event", "consumer"),
    [
        ({"tenant": "globex"}, {}),
        ({"tenant": None}, {}),
        ({}, {"tenant": None}),
        ({"type": UNPUBLISHED}, {"self_service": True}),
    ],
)
def test_a_misdelivery_counts_even_if_a_failover_took_the_event_back(history, event, consumer):
    leaked = history.event(**event, committed=False)
    history.apply(leaked)
    assert history.wrongs(**consumer, taken_back=[leaked[0]]) == {"misdelivered": 1}
