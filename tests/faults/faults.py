"""What the fault run does to a system at work. Each fault takes the stage and the run's dice."""

import signal
import time

from outbox_relay import InvalidInput
from tests.faults.actors.consumers import COUNTED, LARGE_BATCH, PLACED, Consumer, new_secret
from tests.faults.actors.relays import LEASE
from tests.support.future_schema import migrate_to_next_version

_NEW_TENANTS_EVENTS = 100  # more than one relay's first claim, so that several load its settings


def kill_relay(stage, pick):
    pick.choice(stage.relays.processes).kill()


def terminate_relay(stage, pick):
    pick.choice(stage.relays.processes).terminate()


def freeze_relay(stage, pick):
    victim = pick.choice(stage.relays.processes)
    victim.send_signal(signal.SIGSTOP)
    time.sleep(LEASE * pick.uniform(0.5, 2))
    victim.send_signal(signal.SIGCONT)


def crash_postgres(stage, _):
    stage.receivers_postgres.stop("immediate")
    stage.cluster.crash()
    stage.receivers_postgres.start()


def cut_connections(stage, _):
    stage.cluster.cut_connections()


def send_large_batches(stage, _):
    """Enough for a full batch of each key, with more waiting behind it. Later faults hit them."""
    applied = stage.gathering_receiver.applied
    before = applied.total()
    stage.emit(stage.warehouse.tenant, COUNTED, list(range(8)) * (LARGE_BATCH * 3 // 2))
    stage.wait_until(lambda: applied.total() > before)


def change_subscriptions(stage, pick):
    for change in (_move_url, _resize_batches, _rotate_secret, _pause_and_resume):
        consumer = pick.choice(stage.steady_webhooks)
        change(stage, stage.subscriptions_of(consumer), consumer, pick)
        stage.wait_for_effects(20)


def _move_url(stage, subscriptions, consumer, _):
    with consumer.changing(path=consumer.terms.path + 1):
        subscriptions.update(consumer.name, url=stage.receiver.url_of(consumer))


def _resize_batches(_, subscriptions, consumer, pick):
    size = pick.choice([size for size in (1, 5, 20) if size != consumer.terms.batch_size])
    with consumer.changing(batch_size=size):
        subscriptions.update(consumer.name, batch_size=size)


def _rotate_secret(_, subscriptions, consumer, pick):
    with consumer.changing(secret=new_secret()) as terms:
        subscriptions.rotate_secret(
            consumer.name, secret=terms.secret, grace=pick.choice(["0s", "1h"])
        )


def _pause_and_resume(stage, subscriptions, consumer, _):
    with consumer.changing(active=False):
        subscriptions.pause(consumer.name)
    _try_to_give_its_backlog_away(stage, consumer)
    stage.wait_for_effects(20)
    with consumer.changing(active=True):
        subscriptions.resume(consumer.name)


def _try_to_give_its_backlog_away(stage, consumer):
    tenant = None if consumer.tenant == "*" else consumer.tenant
    (event_id,) = stage.emit(tenant, (consumer.types or [PLACED])[0], [None])
    unrouted = f"outbox.unrouted join outbox.events on seq = event_seq where id = '{event_id}'"
    stage.wait_until(lambda: not stage.outbox.count(unrouted))
    subscriptions = stage.outbox.admin.subscriptions
    try:
        subscriptions.update(subscriptions.show(consumer.name)["id"], tenant="stranger")
    except InvalidInput as refusal:
        if "its new tenant may not see" in str(refusal):
            return
        raise
    raise AssertionError(f"{consumer.name} and its backlog were given to another tenant")


def fail_over(stage, _):
    """The lag takes back events, and a subscription whose number another tenant then gets."""
    replica = stage.cluster.start_lagging_replica()
    forgotten = _serve_new_tenant(stage)
    stage.wait_until(lambda: stage.receiver.applied[forgotten.name] >= _NEW_TENANTS_EVENTS)
    number = stage.number_of(forgotten)

    committed = stage.cluster.fail_over(replica, last_look=_produced_ids)
    stage.taken_back |= committed - _produced_ids(stage.outbox.db)
    assert stage.number_of(_serve_new_tenant(stage)) == number


def _serve_new_tenant(stage):
    name = f"tenant-{len(stage.consumers)}"
    consumer = Consumer(name, name, self_service=True)
    stage.subscribe(consumer)
    stage.emit(name, PLACED, [None] * _NEW_TENANTS_EVENTS)
    return consumer


def _produced_ids(conn):
    return {event_id for (event_id,) in conn.execute("select event_id from produced")}


def migrate(stage, _):
    migrate_to_next_version(stage.outbox.db)


def kill_brokers(stage, _):
    for broker in stage.brokers.values():
        broker.go_away()
    stage.wait_for_effects(20)
    for broker in stage.brokers.values():
        broker.come_back()


def freeze_brokers(stage, pick):
    for broker in stage.brokers.values():
        broker.freeze(LEASE * pick.uniform(1.1, 2))


BROKER_FAULTS = {"brokers killed": kill_brokers, "brokers frozen": freeze_brokers}
FAULTS = {
    "SIGKILL": kill_relay,
    "SIGSTOP": freeze_relay,
    "SIGTERM": terminate_relay,
    "Postgres stopped": crash_postgres,
    "connections cut": cut_connections,
    "large batches": send_large_batches,
    "subscriptions changed": change_subscriptions,
    "failover": fail_over,
    "migration": migrate,
}
