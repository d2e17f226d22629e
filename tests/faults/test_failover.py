import pytest

from tests.support.cluster import Cluster
from tests.support.outbox import wait_until


@pytest.fixture
def cluster(receiver, tmp_path):
    with Cluster(receiver, tmp_path) as made:
        yield made
        assert made.outbox.violations() == []


def test_a_subscription_lost_in_a_failover_gets_nothing_meant_for_its_successor(cluster, receiver):
    """The successor has the same number, and its events fit its tenant: only the cache is wrong."""
    outbox = cluster.outbox
    relay = outbox.spawn(lease="1s", tick="200ms")
    replica = cluster.start_lagging_replica()

    outbox.subscribe("/acme", tenant="acme")
    number = outbox.value("select number from outbox.subscriptions")
    outbox.emit("for acme", tenant="acme")
    outbox.wait_until_idle()
    wait_until(lambda: outbox.count("outbox.relays where routing_floor = 2"))

    cluster.fail_over(replica)
    assert outbox.count("outbox.events") == 0
    outbox.subscribe("/globex", tenant="globex")
    assert outbox.rows("select number from outbox.subscriptions") == [(number,)]
    outbox.emit("for globex", tenant="globex")
    assert outbox.rows("select seq from outbox.events") == [(1,)]  # below the relay's old floor
    wait_until(lambda: relay.poll() is not None or outbox.is_idle())

    assert "has failed" not in outbox.log.read_text()  # a restart would have emptied the cache
    assert [(request.path, request.json["data"]) for request in receiver.requests] == [
        ("/acme", "for acme"),
        ("/globex", "for globex"),
    ]
