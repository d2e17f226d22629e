import pytest

from outbox_relay import destinations
from outbox_relay.destinations.contract import Destination, Kind, Result
from tests.support.outbox import wait_until

KIND_IN_SQL = """
create or replace function outbox.destination_problem(s outbox.subscriptions) returns text
language sql return null
"""


@pytest.fixture
def files(outbox, monkeypatch, tmp_path):
    """A new kind of destination, which appends each payload to a file."""

    class File(Destination):
        host = "disk"

        def __init__(self, path):
            self._path = path

        async def send(self, batch, trace):
            with self._path.open("ab") as file:
                file.write(batch[0].payload)
            return Result("done")

    class Files(Kind):
        abilities = ("file",)

        def __init__(self, resources):
            self._directory = tmp_path

        async def open(self, subscription):
            return File(self._directory / subscription.settings["url"].removeprefix("file:"))

    outbox.db.execute(KIND_IN_SQL)
    return lambda: monkeypatch.setitem(destinations.KINDS, "file", Files)


def test_a_new_kind_takes_one_line_and_only_relays_that_have_it_claim(outbox, files, tmp_path):
    outbox.subscribe("file:out")
    first, _ = outbox.emit_many([1, 2], key=lambda _: "k")
    with outbox.running():
        outbox.wait_until_routed()
        wait_until(lambda: outbox.count("outbox.live_relays"))
        waiting = outbox.admin.events.story(first)["deliveries"][0]["waiting"]
    assert waiting == "no running relay has file"
    files()
    outbox.deliver()
    assert (tmp_path / "out").read_text() == "12"


def test_an_exception_in_one_destination_stops_no_other(outbox, receiver, files):
    files()
    outbox.subscribe("file:no/such/directory", max_attempts=2)
    outbox.subscribe()
    outbox.emit()
    outbox.deliver()
    (letter,) = outbox.admin.dead_letters.list()
    assert (letter["error_code"], letter["attempts"]) == ("RELAY_ERROR", 2)
    assert len(receiver.requests) == 1
