"""The clients' own settings reach them."""

import os

import nkeys
import pytest

from tests.brokers.conftest import on
from tests.support.brokers import Nats
from tests.support.brokers.server import PASSWORD, USER


def delivers(outbox, url, topic, options):
    lines = [word for pair in options.items() for word in ("--option", "{}={}".format(*pair))]
    outbox.ok("subscription", "add", url, "--name", "s", "--topic", topic, *lines)
    return outbox.ok("subscription", "test", "s").startswith("Delivered")


@on("rabbitmq", "redis", "sqs")
def test_a_subscription_with_every_option(outbox, broker, topic, tmp_path, monkeypatch):
    (tmp_path / "config").write_text("[profile relay]\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    options = {
        "rabbitmq": {
            "certfile": broker.cert,
            "keyfile": broker.key,
            "capath": tmp_path,
            "auth": "plain",
            "heartbeat": 5,
            "name": "relay",
            "exchange": "amq.topic",
        },
        "redis": {
            "ssl_certfile": broker.cert,
            "ssl_keyfile": broker.key,
            "ssl_password": "unused",
            "username": "default",
            "password": PASSWORD,
            "nomkstream": "yes",
        },
        "sqs": {"profile_name": "relay", "aws_session_token": "dummy"},
    }[broker.name]
    assert delivers(outbox, broker.secure["url"], topic, broker.secure["options"] | options)
    assert len(broker.read(topic)) == 1


@on("nats")
@pytest.mark.parametrize("login", ["password", "token", "token in the url", "nkey"])
def test_nats_logins_with_a_client_certificate(outbox, broker, login):
    seed = nkeys.encode_seed(os.urandom(32), nkeys.PREFIX_BYTE_USER)
    public = nkeys.from_seed(bytearray(seed)).public_key.decode()
    rule, options = {
        "password": (f'user: {USER}, password: "12345"', {"user": USER, "password": 12345}),
        "token": ("token: s3cret", {"token": "s3cret"}),
        "token in the url": ("token: s3cret", {}),
        "nkey": (f"users: [{{nkey: {public}}}]", {"nkeys_seed_str": seed.decode()}),
    }[login]
    with Nats() as server:
        server.create("orders")
        server.go_away()
        server.write(
            "settings",
            f"listen: 127.0.0.1:{server.port}\njetstream {{ store_dir: data }}\n"
            f'authorization {{ {rule} }}\ntls {{ cert_file: "{server.cert}", '
            f'key_file: "{server.key}", ca_file: "{server.ca}", verify: true }}\n',
        )
        server.come_back()
        options |= {"cafile": server.ca, "certfile": server.cert, "keyfile": server.key}
        options |= {"tls_hostname": "127.0.0.1", "inbox_prefix": "_relay", "name": "relay"}
        url = f"nats://{'s3cret@' * ('url' in login)}127.0.0.1:{server.port}"
        assert delivers(outbox, url, "orders", options)


@on("redis")
def test_an_update_keeps_the_options_that_it_does_not_name(outbox, broker, topic):
    url = f"rediss://127.0.0.1:{broker.tls_port}/1"
    assert delivers(outbox, url, topic, {"password": PASSWORD, "ssl_ca_certs": broker.ca})
    outbox.ok("subscription", "update", "s", "--option", "client_name=relay")
    assert outbox.ok("subscription", "test", "s").startswith("Delivered")
    assert len(outbox.admin.subscriptions.show("s")["option_names"]) == 3
    outbox.ok("subscription", "update", "s", "--clear", "options")
    assert outbox.admin.subscriptions.show("s")["option_names"] == []
