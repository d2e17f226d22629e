import pytest

from tests.faults import actors
from tests.faults.checker import check
from tests.faults.run import FAULTS, fault_run

pytestmark = pytest.mark.timeout(300)


def test_nothing_is_lost_phantom_twice_or_out_of_order():
    report = fault_run(events=5000, faults=10)
    assert not any(report["wrong"].values()), report
    assert report["events"] >= 5000
    assert set(report["faults"]) == set(FAULTS)


@pytest.mark.parametrize(
    ("sabotage", "kinds", "symptom"),
    [
        ("fencing", ["SIGSTOP"], "twice"),
        ("order lock", ["connections cut"], "lost"),
        ("inbox", ["connections cut"], "twice"),
    ],
)
def test_the_checker_catches_a_missing_safeguard(sabotage, kinds, symptom):
    # Whether a run hits the race is up to the machine, so it gets a few.
    runs = (
        fault_run(2000, 2 if sabotage == "fencing" else 6, seed, sabotage, kinds)
        for seed in range(6)
    )
    assert any(report["wrong"][symptom] for report in runs)


def test_the_checker_sees_phantoms_and_disorder(outbox):
    outbox.db.execute(actors.TABLES)
    first, second = outbox.emit_many([1, 2], "to.webhook")
    outbox.db.execute("insert into produced values (%s, 1, 1)", [first])
    for event_id, n in ((second, 2), (first, 1)):
        outbox.db.execute(actors.EFFECT, ["single", event_id, 1, n])
    assert check(outbox.db) == {"lost": 0, "phantom": 1, "twice": 0, "out of order": 1}
