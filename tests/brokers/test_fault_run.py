import pytest

from tests.faults.faults import BROKER_FAULTS
from tests.faults.run import fault_run
from tests.support.brokers import Missing


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_effects_through_brokers_are_exactly_once_and_in_order():
    kinds = [*BROKER_FAULTS, "SIGKILL", "connections cut"]
    try:
        report = fault_run(2000, len(kinds), kinds=kinds, brokers=["kafka", "redis"], is_light=True)
    except Missing as reason:
        pytest.skip(str(reason))
    assert not any(report["wrong"].values()), report
