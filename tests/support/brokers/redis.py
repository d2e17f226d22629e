from contextlib import suppress

import redis

from tests.support.brokers.server import PASSWORD, Received, Server, program


class Redis(Server):
    def prepare(self, stack):
        login = ":p%40ss%2Fword"
        self.plain = {
            "url": f"redis://{login}@127.0.0.1:{self.port}/1",
            "options": {"nomkstream": True},
        }
        self.untrusted = {"url": f"rediss://{login}@127.0.0.1:{self.tls_port}/1"}
        self.secure = self.untrusted | {"options": {"ssl_ca_certs": self.ca}}
        self.wrong_login = {"url": f"redis://:not%20this@127.0.0.1:{self.port}"}

    def command(self):
        return [
            program("redis-server"), "--bind", "127.0.0.1", "--port", self.port,
            "--requirepass", PASSWORD, "--appendonly", "yes", "--proto-max-bulk-len", "1mb",
            "--tls-port", self.tls_port, "--tls-cert-file", self.cert, "--tls-key-file", self.key,
            "--tls-auth-clients", "no",
        ]  # fmt: skip

    def _is_up(self):
        with suppress(redis.RedisError), redis.from_url(self.plain["url"]) as client:
            return super()._is_up() and client.ping()

    def create(self, topic):
        with redis.from_url(self.plain["url"]) as client:
            client.xgroup_create(topic, "group", mkstream=True)

    def read(self, topic):
        with redis.from_url(self.plain["url"], decode_responses=True) as client:
            entries = client.xrange(topic)
        return [Received(fields.pop("body").encode(), fields) for _, fields in entries]
