import subprocess
from contextlib import closing
from pathlib import Path

from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic
from cryptography.hazmat.primitives import serialization

from outbox_relay.testing.postgres import free_port
from tests.support.brokers.server import LOGIN, PASSWORD, USER, Missing, Received, Server, program

JARS = Path(__file__).parent / "target" / "dependency"
PARTITIONS = 4
_SETTINGS = """
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:{controller}
controller.listener.names=CONTROLLER
listeners=PLAINTEXT://127.0.0.1:{port},SASL_SSL://127.0.0.1:{tls},CONTROLLER://127.0.0.1:{controller}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT
log.dirs=data
auto.create.topics.enable=false
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
group.initial.rebalance.delay.ms=0
broker.session.timeout.ms=3000
broker.heartbeat.interval.ms=500
log.cleaner.dedupe.buffer.size=4000000
ssl.keystore.type=PEM
ssl.keystore.location=keystore
sasl.enabled.mechanisms=PLAIN
listener.name.sasl_ssl.plain.sasl.jaas.config=\
    org.apache.kafka.common.security.plain.PlainLoginModule required user_{user}="{password}";
"""


class Kafka(Server):
    def prepare(self, stack):
        if not JARS.exists():
            raise Missing("Kafka is not downloaded; see docs/contributing.md")
        key = serialization.load_pem_private_key(Path(self.key).read_bytes(), None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        self.write("keystore", key.decode() + Path(self.cert).read_text())
        ports = {"port": self.port, "tls": self.tls_port, "controller": free_port()}
        self.write("settings", _SETTINGS.format(user=USER, password=PASSWORD, **ports))
        formatting = ["format", "-c", "settings", "-t", "A" * 21 + "g"]
        subprocess.run(
            [*self._java(), "kafka.tools.StorageTool", *formatting],
            cwd=self.directory,
            check=True,
            capture_output=True,
        )
        self.client = {"bootstrap.servers": f"127.0.0.1:{self.port}", "log_level": 0}
        self.plain = {"url": f"kafka://127.0.0.1:{self.port}"}
        options = {"ssl.ca.location": self.ca}
        self.secure = {"url": f"kafka://{LOGIN}@127.0.0.1:{self.tls_port}", "options": options}
        self.wrong_login = self.secure | {"options": options | {"sasl.password": "not this"}}
        self.untrusted = self.secure | {"options": None}

    def _java(self):
        quick_start = [] if self.for_speed else ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
        return [program("java"), "-Xmx1g", *quick_start, "-cp", f"{JARS}/*"]

    def command(self):
        return [*self._java(), "kafka.Kafka", "settings"]

    def create(self, topic, **config):
        admin = AdminClient(self.client)
        admin.create_topics([NewTopic(topic, PARTITIONS, config=config)])[topic].result()

    def consumer(self):
        return closing(
            Consumer(
                self.client
                | {
                    "group.id": "none",
                    "enable.auto.commit": False,
                    "fetch.wait.max.ms": 100,
                    "enable.partition.eof": True,
                }
            )
        )

    def read(self, topic):
        found, ended = [], set()
        with self.consumer() as consumer:
            consumer.assign([TopicPartition(topic, n, OFFSET_BEGINNING) for n in range(PARTITIONS)])
            while len(ended) < PARTITIONS:
                for record in consumer.consume(1000, 0.1):
                    if not record.error():
                        headers = {name: value.decode() for name, value in record.headers()}
                        found.append(Received(record.value(), headers, record))
                    elif record.error().name() == "_PARTITION_EOF":
                        ended.add(record.partition())
        return found
