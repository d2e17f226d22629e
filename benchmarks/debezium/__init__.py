"""Debezium's outbox router as a peer, in Kafka Connect, on the same Postgres and Kafka broker.

It needs Java and Maven, and is downloaded here on first use. Both sides are measured at the topic.
"""

import json
import random
import shutil
import subprocess
import time
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

from benchmarks import brokers
from benchmarks.live import BODY, percentiles, run_pgbench
from benchmarks.rig import PAYLOAD, Unavailable, peak_megabytes, wait_until
from outbox_relay.testing.postgres import free_port
from tests.support.brokers.kafka import PARTITIONS

FOLDER = Path(__file__).parent
JARS = FOLDER / "target" / "dependency"
EVENTS = 300_000
# Text passes through as it is, which is Debezium's quickest way.
_TABLE = """
create table outboxevent (
    id uuid primary key default gen_random_uuid(), aggregatetype text not null default 'order',
    aggregateid text not null, type text not null default 'order.paid', payload text
);
create publication dbz_publication for table outboxevent
"""
_WORKER = """
bootstrap.servers=127.0.0.1:{kafka}
listeners=http://127.0.0.1:{rest}
offset.storage.file.filename={files}/offsets-{topic}
plugin.discovery=service_load
key.converter=org.apache.kafka.connect.storage.StringConverter
value.converter=org.apache.kafka.connect.storage.StringConverter
producer.acks=all
producer.enable.idempotence=true
producer.batch.size=262144
producer.linger.ms={linger}
"""
_CONNECTOR = """
name=outbox
connector.class=io.debezium.connector.postgresql.PostgresConnector
database.hostname=127.0.0.1
database.port={postgres.port}
database.user=postgres
database.password={postgres.password}
database.dbname=postgres
plugin.name=pgoutput
topic.prefix=peer
table.include.list=public.outboxevent
snapshot.mode=no_data
max.batch.size=8192
max.queue.size=32768
poll.interval.ms={poll}
transforms=outbox
transforms.outbox.type=io.debezium.transforms.outbox.EventRouter
transforms.outbox.route.topic.replacement={topic}
"""
_TUNING = {"drain": {"linger": 10, "poll": 10}, "latency": {"linger": 0, "poll": 1}}
_EMIT = {
    "relay": "select outbox.emit('order.paid', {payload}, key => {key})",
    "debezium": "insert into outboxevent (payload, aggregateid) values ({payload}, {key})",
}


@cache
def install():
    if not (shutil.which("java") and shutil.which("mvn")):
        raise Unavailable("it needs java and mvn")
    if not JARS.exists():
        subprocess.run(["mvn", "-q", "-B", "dependency:copy-dependencies"], cwd=FOLDER, check=True)


@contextmanager
def prepared(rig, who, tuning):
    """Gives a consumer at the topic's start, and a function that starts the sender."""
    from confluent_kafka import OFFSET_BEGINNING, TopicPartition

    kafka, topic = brokers.started(rig, "kafka")
    if who == "relay":
        rig.subscribe(kafka.plain["url"], topic=topic, envelope="raw")
        start = rig.relay
    else:
        install()
        rig.db.execute(f"drop publication if exists dbz_publication; {_TABLE}")
        rig.db.execute("select pg_create_logical_replication_slot('debezium', 'pgoutput')")
        facts = _TUNING[tuning] | {"kafka": kafka.port, "rest": free_port(), "topic": topic}
        for name, text in (("worker", _WORKER), ("connector", _CONNECTOR)):
            (rig.files / name).write_text(
                text.format(postgres=rig.postgres, files=rig.files, **facts)
            )
        java = "java", "-Xmx1g", "-XX:+UseParallelGC", "-cp", f"{JARS}/*"
        main = "org.apache.kafka.connect.cli.ConnectStandalone"
        start = partial(rig.program, *java, main, rig.files / "worker", rig.files / "connector")
    partitions = [TopicPartition(topic, n, OFFSET_BEGINNING) for n in range(PARTITIONS)]
    try:
        with kafka.consumer() as consumer:
            yield consumer, partitions, start
    finally:
        wait_until(lambda: not rig.value("select count(*) from pg_replication_slots where active"))
        rig.db.execute("select pg_drop_replication_slot(slot_name) from pg_replication_slots")


def _published(consumer, partitions):
    return sum(consumer.get_watermark_offsets(partition)[1] for partition in partitions)


def drain(rig, who):
    """From a fifth of the backlog on, so that neither start-up nor a cold JVM counts."""
    count = rig.scaled(EVENTS)
    with prepared(rig, who, "drain") as (consumer, partitions, start):
        for _ in range(count // 1000):
            if who == "relay":
                rig.fill(1000, key="n")
            else:
                rows = f"select n, {PAYLOAD} from generate_series(0, 999) n"
                rig.db.execute(
                    f"insert into outboxevent (aggregateid, payload) {rows}", {"size": 500}
                )
        with start() as sender:
            marks = []
            for goal in (count // 5, count // 1000 * 1000):
                while (published := _published(consumer, partitions)) < goal:
                    rig.check_running(sender)
                    time.sleep(0.1)
                marks.append((published, time.monotonic()))
            (first, began), (last, ended) = marks
            return {"rate": (last - first) / (ended - began), "MB": peak_megabytes(sender.pid)}


def live(rig, who):
    """The producers' commit rate, which also warms the sender up; then commit to consumer."""
    with prepared(rig, who, "latency") as (consumer, partitions, start), start() as sender:
        rig.db.execute(_EMIT[who].format(payload="'{}'", key="'first'"))
        wait_until(lambda: rig.check_running(sender) or _published(consumer, partitions))
        statement = _EMIT[who].format(payload=f"'{BODY}'", key="floor(random() * 1000)::text")
        run_pgbench(rig, statement, 16, 5)
        commits = run_pgbench(rig, statement, 16, 5)
        table = "outbox.events" if who == "relay" else "outboxevent"
        total = rig.value(f"select count(*) from {table}")
        behind = total - _published(consumer, partitions)
        wait_until(lambda: _published(consumer, partitions) >= total)
        for partition in partitions:
            partition.offset = consumer.get_watermark_offsets(partition)[1]
        consumer.assign(partitions)
        latencies = []
        for key in range(rig.scaled(200)):
            time.sleep(random.uniform(0.03, 0.06))
            payload = json.dumps({"sent": time.time(), "pad": "x" * 465})
            rig.db.execute(_EMIT[who].format(payload="%s::text", key="%s::text"), [payload, key])
            while not (record := consumer.poll(10)) or record.error():
                rig.check_running(sender)
            latencies.append(time.time() - json.loads(record.value())["sent"])
        return percentiles(latencies) | {"commits": commits, "left behind": behind}


CASES = {
    f"{who}, {name}": partial(case, who=who)
    for name, case in (("drain", drain), ("live", live))
    for who in _EMIT
}
RATIOS = [
    (f"relay, {case}", f"debezium, {case}", figure)
    for case, figure in (
        ("drain", "rate"),
        ("drain", "MB"),
        ("live", "p50 ms"),
        ("live", "commits"),
    )
]
