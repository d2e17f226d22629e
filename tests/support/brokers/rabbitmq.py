import asyncio
import subprocess

import aio_pika

from outbox_relay.testing.postgres import free_port
from tests.support.brokers.server import LOGIN, PASSWORD, USER, Received, Server, program

_SETTINGS = """
listeners.tcp.default = 127.0.0.1:{0.port}
listeners.ssl.default = 127.0.0.1:{0.tls_port}
ssl_options.cacertfile = {0.ca}
ssl_options.certfile = {0.cert}
ssl_options.keyfile = {0.key}
default_user = {user}
default_pass = {password}
max_message_size = 1048576
"""


class RabbitMq(Server):
    def prepare(self, stack):
        self._program = program("rabbitmq-server", "/usr/lib/rabbitmq/bin")
        directory, names_port = str(self.directory), str(free_port())
        names = subprocess.Popen([program("epmd"), "-address", "127.0.0.1", "-port", names_port])
        stack.enter_context(names)
        stack.callback(names.kill)
        settings = _SETTINGS.format(self, user=USER, password=PASSWORD)
        self.environment = {
            "HOME": directory,
            "ERL_EPMD_PORT": names_port,
            "RABBITMQ_NODENAME": "rabbit@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_MNESIA_BASE": directory,
            "RABBITMQ_LOG_BASE": directory,
            "RABBITMQ_CONFIG_FILE": self.write("rabbitmq.conf", settings),
            "RABBITMQ_ENABLED_PLUGINS_FILE": self.write("plugins", "[]."),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}",
        }
        self.plain = {"url": f"amqp://{LOGIN}@127.0.0.1:{self.port}"}
        self.untrusted = {"url": f"amqps://{LOGIN}@127.0.0.1:{self.tls_port}/"}
        self.secure = self.untrusted | {"options": {"cafile": self.ca}}
        self.wrong_login = {"url": f"amqp://{USER}:not%20this@127.0.0.1:{self.port}"}

    def command(self):
        return [self._program]

    def _on_channel(self, work):
        async def run():
            async with await aio_pika.connect(self.plain["url"]) as connection:
                return await work(await connection.channel())

        return asyncio.run(run())

    def create(self, topic, **arguments):
        async def declare(channel):
            await (await channel.declare_queue(topic, durable=True, arguments=arguments)).bind(
                "amq.topic", topic
            )

        self._on_channel(declare)

    def read(self, topic):
        async def peek(channel):  # unacknowledged, they return to the queue
            queue, arrived = await channel.declare_queue(topic, durable=True), asyncio.Queue()
            await queue.consume(arrived.put)
            found = [await arrived.get() for _ in range(queue.declaration_result.message_count)]
            return [Received(message.body, message.headers, message) for message in found]

        return self._on_channel(peek)
