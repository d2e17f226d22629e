import asyncio

import nats

from tests.support.brokers.server import LOGIN, PASSWORD, USER, Received, Server, program

_SETTINGS = """
listen: 127.0.0.1:{0.port}
jetstream {{ store_dir: data }}
authorization {{ users: [
    {{ user: {user}, password: "{password}", permissions: {{ publish: {{ deny: "*.denied" }} }} }}
] }}
tls {{ cert_file: "{0.cert}", key_file: "{0.key}" }}
allow_non_tls: true
"""


class Nats(Server):
    def prepare(self, stack):
        self.tls_port = self.port
        self.write("settings", _SETTINGS.format(self, user=USER, password=PASSWORD))
        self.plain = {"url": f"nats://{LOGIN}@127.0.0.1:{self.port}"}
        self.secure = self.plain | {"options": {"cafile": self.ca}}
        self.untrusted = self.plain | {"options": {"tls": "true"}}
        self.wrong_login = self.plain | {"options": {"password": "not this"}}

    def command(self):
        return [program("nats-server"), "-c", "settings"]

    def connect(self):
        return nats.connect(f"127.0.0.1:{self.port}", user=USER, password=PASSWORD)

    def _on_jetstream(self, work):
        async def run():
            async with await self.connect() as connection:
                return await work(connection.jetstream())

        return asyncio.run(run())

    def create(self, topic, **config):
        name = topic.replace(".", "_")
        self._on_jetstream(lambda js: js.add_stream(name=name, subjects=[topic], **config))

    def read(self, topic):
        async def replay(js):
            count = (await js.stream_info(topic.replace(".", "_"))).state.messages
            subscription = await js.subscribe(topic, ordered_consumer=True)
            found = [await subscription.next_msg(10) for _ in range(count)]
            return [Received(message.data, message.headers) for message in found]

        return self._on_jetstream(replay)
