"""Everything that the fault run starts: databases, receivers, subscriptions and relays."""

import tempfile
from pathlib import Path

import psycopg

from outbox_relay import Admin
from outbox_relay.testing import ThrowawayPostgres
from tests.faults.actors import effects, producers
from tests.faults.actors.brokers import TOPIC, start_brokers
from tests.faults.actors.consumers import (
    COUNTED,
    HANDLERS,
    LARGE_BATCH,
    PAID,
    PUBLISHED,
    Consumer,
    steady_webhooks,
)
from tests.faults.actors.receivers import GatheringReceiver, Receiver
from tests.faults.actors.relays import Relays
from tests.faults.sabotage import apply_sabotage
from tests.support.cluster import Cluster
from tests.support.outbox import wait_until

_PATIENCE = 600  # seconds, for the backlog of a long run


class Stage:
    def __init__(self, stack, seed, sabotage, brokers, is_light):
        self.brokers = start_brokers(stack, brokers)
        self.receivers_postgres = stack.enter_context(ThrowawayPostgres(fsync="off"))
        inbox_url = self.receivers_postgres.url
        Admin(database_url=inbox_url).migrate(inbox_only=True)
        with psycopg.connect(inbox_url) as conn:
            conn.execute(effects.TABLE)
        self.receiver, self.gathering_receiver = self.receivers = [
            stack.enter_context(kind(inbox_url, seed, use_inbox=sabotage != "inbox"))
            for kind in (Receiver, GatheringReceiver)
        ]

        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.cluster = stack.enter_context(Cluster(None, directory))
        self.outbox = self.cluster.outbox
        self.outbox.db.execute(producers.TABLES + effects.TABLE)
        if sabotage:
            apply_sabotage(self.outbox.db, sabotage)

        self.consumers = []
        self.taken_back = set()  # the ids of events that were committed, and lost in a failover
        self._add_subscriptions(HANDLERS[:1] if is_light else HANDLERS)
        self.relays = Relays(self.outbox, "handler" if is_light else "all_handlers")
        self.producers = producers.Producers(self.cluster, seed)

    def _add_subscriptions(self, handlers):
        for name in PUBLISHED:
            self.outbox.admin.event_types.publish(name)
        self.steady_webhooks = steady_webhooks()
        for consumer in self.steady_webhooks:
            self.subscribe(consumer)
        self.warehouse = Consumer("warehouse", "warehouse", [COUNTED], batch_size=LARGE_BATCH)
        self.subscribe(self.warehouse, self.gathering_receiver, timeout="30s")
        for name, broker in self.brokers.items():
            self.consumers.append(Consumer(name, "*", [PAID]))
            self.outbox.subscribe(**broker.plain, topic=TOPIC, event_types=[PAID])
        for name in handlers:
            self.consumers.append(Consumer(name, "*", [PAID]))
            self.outbox.subscribe(f"handler:{name}", tenant="*", event_types=[PAID], timeout="30s")

    def subscribe(self, consumer, receiver=None, **fields):
        receiver = receiver or self.receiver
        receiver.consumers[consumer.name] = consumer
        self.consumers.append(consumer)
        self.subscriptions_of(consumer).add(
            receiver.url_of(consumer), name=consumer.name, tenant=consumer.tenant,
            event_types=consumer.types, secret=consumer.terms.secret,
            batch_size=consumer.terms.batch_size, **fields,
        )  # fmt: skip

    def subscriptions_of(self, consumer):
        """As its owner manages them: the tenant, or the operator."""
        admin = self.outbox.tenant(consumer.tenant) if consumer.self_service else self.outbox.admin
        return admin.subscriptions

    def number_of(self, consumer):
        query = "select number from outbox.subscriptions where name = %s"
        return self.outbox.value(query, consumer.name)

    def emit(self, tenant, type, keys):
        with psycopg.connect(self.cluster.primary.url) as conn:
            return producers.emit(conn, tenant, type, keys)

    def wait_until(self, condition):
        """Restarts relays meanwhile."""

        def holds():
            self.relays.restart_the_dead()
            self.producers.raise_any_failure()
            return condition()

        try:
            wait_until(holds, _PATIENCE)
        except BaseException as error:  # pytest's time-out too
            error.add_note(self.outbox.log.read_text()[-3000:])
            raise

    def wait_for_effects(self, count):
        goal = self.receiver.applied.total() + count
        self.wait_until(lambda: self.receiver.applied.total() >= goal)
