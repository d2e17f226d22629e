import re
import subprocess
import sys
from typing import get_type_hints

from pydantic import TypeAdapter

from outbox_relay.admin import records
from tests.support.outbox import ROOT

USER_CODE = """
from datetime import timedelta
from outbox_relay import Admin

admin = Admin(tenant=7)
added = admin.subscriptions.add("u", event_types=["a"], timeout="5s", headers={"A": "b"})
secret: str = added["secret"]
changed = admin.subscriptions.update(added["id"], url="u", retry_schedule=[timedelta(1)], filter={})
timeout: timedelta | None = changed["timeout"]
for story in admin.events.stories("k"):
    attempts: int = story["deliveries"][0]["attempts"]
backlog: int = admin.status()["backlog"]

admin.subscriptions.add("u", event_typs=["a"])  # wrong
admin.subscriptions.add("u", batch_size="lots")  # wrong
admin.subscriptions.update("s", timeout=[1])  # wrong
admin.dead_letters.replay(subscripton="s")  # wrong
added["secrett"]  # wrong
admin.dead_letters.list()[0]["error_cod"]  # wrong
"""


def test_a_type_checker_rejects_exactly_the_mistakes(tmp_path):
    (tmp_path / "user.py").write_text(USER_CODE)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "user.py"]
    shown = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    wrong = {n for n, line in enumerate(USER_CODE.split("\n"), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"user.py:(\d+): error", shown))) == wrong, shown


def test_results_have_the_keys_and_types_that_they_declare(outbox, receiver):
    receiver.respond = 500
    added = outbox.subscribe(max_attempts=1)
    assert added.keys() == get_type_hints(records.Subscription).keys()
    outbox.emit()
    outbox.start()
    outbox.wait_until_idle()
    admin = outbox.admin
    for record, result in (
        (records.Status, admin.status()),
        (records.DeadLetterStory, admin.dead_letters.show(1)),
        (records.Event, admin.events.search()[0]),
        (records.TestResult, admin.subscriptions.test(added["id"])),
        (records.EventType, admin.event_types.publish("a")),
        (records.HistoryStep, admin.history()[-1]),
        (records.Finding, admin.doctor()[0]),
    ):
        assert TypeAdapter(record).validate_python(result, strict=True) == result


def test_no_message_of_admin_names_a_flag():
    sources = [*(ROOT / "outbox_relay/admin").glob("*.py"), *(ROOT / "sql/functions").glob("*.sql")]
    assert [path.name for path in sources if re.search(r"--[a-z]", path.read_text())] == []
