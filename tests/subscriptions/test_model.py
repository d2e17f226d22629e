import shutil
import subprocess
import sys

from outbox_relay.subscriptions.model import FIELDS
from tests.support.outbox import ROOT

NEW_FIELD = """
    token: Annotated[str | None, Setting(REQUEST, "A new token", "Newly added.", sealed="values")]
"""
USE_IT = """
import sys
from click.testing import CliRunner
from starlette.testclient import TestClient
from outbox_relay import Admin, InvalidInput
from outbox_relay.cli import cli
from outbox_relay.web import console_app

added = CliRunner().invoke(cli, ["subscription", "add", "handler:h", "--token", "hush"])
assert added.exit_code == 0, added.exception
with TestClient(console_app(Admin(), "t"), headers={"Authorization": "Bearer t"}) as web:
    assert "A new token" in web.get("/subscriptions/new").text
    assert "Newly added." in web.get("/api/openapi.json").text
    assert web.post("/api/subscriptions", json={"url": "handler:h", "token": "hush"}).is_success
    assert "token" not in web.get("/api/subscriptions").text
try:
    Admin(tenant="t").subscriptions.add("http://a.test", token="hush")
except InvalidInput as error:
    print(error)
"""


def test_a_new_setting_takes_only_its_column_and_its_field(outbox, tmp_path):
    shutil.copytree(ROOT / "outbox_relay", tmp_path / "outbox_relay")
    model = tmp_path / "outbox_relay/subscriptions/model.py"
    heading = "class WriteOnly(TypedDict, total=False):"
    model.write_text(model.read_text().replace(heading, heading + NEW_FIELD))
    outbox.db.execute("alter table outbox.subscriptions add token text")
    command = [sys.executable, "-c", USE_IT]
    shown = subprocess.check_output(command, cwd=tmp_path, env=outbox.environment(), text=True)
    assert shown == "a tenant cannot set token\n"
    assert outbox.count("outbox.subscriptions where outbox.is_sealed(token)") == 2


def test_the_fields_agree_with_the_table_and_the_manual(outbox):
    outbox.db.execute("insert into outbox.subscriptions (url) values ('handler:h')")
    row = outbox.value("select to_jsonb(s) from outbox.subscriptions s")
    manual = (ROOT / "docs/reference/sql.md").read_text()
    stored = FIELDS.keys() - {"client_key_pem"}
    assert [name for name in stored if name not in row or f"`{name}`" not in manual] == []
    for name in stored - {"url", "secret", "starting_seq"}:
        assert (row[name] or None) == FIELDS[name].setting.default, name
