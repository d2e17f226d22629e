import ssl
import sys
import urllib.request
from collections import defaultdict

import boto3

from outbox_relay.testing.postgres import free_port
from tests.support.brokers.server import Received, Server
from tests.support.sockets import Proxy


class Sqs(Server):
    """moto. It keeps its queues in memory, so a restart only takes away the way to it."""

    def prepare(self, stack):
        self.tls_port = self.port
        self._proxy = Proxy(stack, f"https://127.0.0.1:{self.port}")
        self._received = defaultdict(list)
        login = {"aws_access_key_id": "dummy", "aws_secret_access_key": "not this"}
        options = login | {"endpoint_url": self._proxy.url, "verify": self.ca}
        self.untrusted = {
            "url": "sqs://eu-west-1",
            "options": login | {"endpoint_url": self._proxy.url},
        }
        self.plain = self.secure = self.wrong_login = self.untrusted | {"options": options}
        direct = options | {"endpoint_url": f"https://127.0.0.1:{self.port}"}
        self.client = boto3.session.Session().client("sqs", "eu-west-1", **direct)

    def command(self):
        tls = "--ssl-cert", self.cert, "--ssl-key", self.key
        return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", self.port, *tls]

    def check_logins(self, on):
        url, trust = f"https://127.0.0.1:{self.port}", ssl.create_default_context(cafile=self.ca)
        request = urllib.request.Request(
            f"{url}/moto-api/reset-auth", b"0" if on else b"inf", {"Content-Type": "text/plain"}
        )
        urllib.request.urlopen(request, context=trust).close()

    def go_away(self):
        self._proxy.switch_to(f"https://127.0.0.1:{free_port()}")

    def come_back(self):
        self._proxy.switch_to(f"https://127.0.0.1:{self.port}")

    def create(self, topic):
        fifo = {"FifoQueue": "true"} if topic.endswith(".fifo") else {}
        self.client.create_queue(QueueName=topic, Attributes=fifo)

    def read(self, topic):
        queue = {"QueueUrl": self.client.get_queue_url(QueueName=topic)["QueueUrl"]}
        everything = {"MessageAttributeNames": ["All"], "AttributeNames": ["All"]}
        while found := self.client.receive_message(
            **queue, **everything, MaxNumberOfMessages=10
        ).get("Messages"):
            for message in found:
                headers = {n: v["StringValue"] for n, v in message["MessageAttributes"].items()}
                self._received[topic].append(Received(message["Body"].encode(), headers, message))
            handles = [
                {"Id": str(n), "ReceiptHandle": m["ReceiptHandle"]} for n, m in enumerate(found)
            ]
            self.client.delete_message_batch(**queue, Entries=handles)
        return self._received[topic]
