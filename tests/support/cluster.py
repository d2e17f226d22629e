"""A Postgres behind a proxy, which can crash, or fail over to a replica that lags."""

from contextlib import ExitStack

import psycopg

from outbox_relay.testing import ThrowawayPostgres, install_schema
from tests.support.outbox import Outbox, wait_until
from tests.support.sockets import Proxy


class Cluster(ExitStack):
    """`outbox` and its relays connect through the proxy, so their address never changes."""

    def __init__(self, receiver, directory):
        super().__init__()
        self._receiver, self._directory = receiver, directory

    def __enter__(self):
        with ExitStack() as stack:
            self._servers = stack.enter_context(ExitStack())
            self.primary = self._servers.enter_context(
                # A replica holds no slot, so the log that it has yet to get must be kept for it.
                ThrowawayPostgres(max_connections=200, fsync="off", wal_keep_size="256MB")
            )
            install_schema(self.primary.url)
            self._proxy = Proxy(stack, self.primary.url)
            self.outbox = stack.enter_context(
                Outbox(self._proxy.url, self._receiver, self._directory)
            )
            self.push(stack.pop_all())
        return self

    def cut_connections(self):
        self._proxy.cut()
        self._reconnect()

    def crash(self):
        self.primary.stop("immediate")
        self.primary.start()
        self._reconnect()

    def start_lagging_replica(self):
        """It streams up to this moment, and receives nothing that is committed afterwards."""
        replica = self._servers.enter_context(self.primary.replica())
        position = self.outbox.value("select pg_current_wal_lsn()::text")
        with psycopg.connect(replica.url, autocommit=True) as conn:

            def holds(condition):
                return conn.execute(f"select {condition}").fetchone()[0]

            wait_until(lambda: holds(f"pg_last_wal_receive_lsn() >= '{position}'"))
            conn.execute("alter system set primary_conninfo = ''")
            conn.execute("select pg_reload_conf()")
            wait_until(lambda: holds("not exists (select from pg_stat_wal_receiver)"))
        return replica

    def fail_over(self, replica, last_look=lambda conn: None):
        """Returns what `last_look` reads from the old primary, once no relay can reach it."""
        old = self.primary
        self._proxy.switch_to(replica.url)  # so relays meet a server that is still read-only
        with psycopg.connect(old.url) as conn:
            seen = last_look(conn)
        old.__exit__()
        replica.promote()
        self.primary = replica
        self._reconnect()
        return seen

    def _reconnect(self):
        self.outbox.db = self.outbox.connect(autocommit=True)
