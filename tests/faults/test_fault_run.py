import pytest

from tests.faults.faults import FAULTS
from tests.faults.run import fault_run
from tests.faults.sabotage import SABOTAGE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

# For each sabotage: how many events, the faults that bring it out, and what must go wrong.
TRIALS = {
    "fencing": (1000, ["SIGSTOP"], ["twice"]),
    "order lock": (3000, ["connections cut"] * 2, ["broken invariants"]),
    "successor lock": (200, ["large batches"], ["broken invariants"]),
    "versions": (400, ["failover", "subscriptions changed"], ["misdelivered", "stale terms"]),
    "inbox": (1000, ["connections cut"] * 3, ["twice"]),
}


def test_nothing_goes_wrong_under_every_kind_of_fault():
    report = fault_run(events=4000, faults=len(FAULTS))
    assert not any(report["wrong"].values()), report
    assert report["events taken back by failovers"] > 0
    assert report["largest batch"] > 200


@pytest.mark.parametrize("sabotage", SABOTAGE)
def test_the_run_finds_a_missing_safeguard(sabotage):
    events, kinds, symptoms = TRIALS[sabotage]
    # Whether a run hits the race is up to the machine, so it gets a few.
    runs = (
        fault_run(events, len(kinds), seed, sabotage, kinds, is_light=True) for seed in range(8)
    )
    assert any(all(report["wrong"][symptom] for symptom in symptoms) for report in runs)
