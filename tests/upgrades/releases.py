"""Other releases of this package: the first, from the repository's history, and made-up ones."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).with_name("programs")
FIRST_COMMIT = "f40912f"


class Release:
    """A source tree. A process that is given `variables` imports the package from it."""

    def __init__(self, root=ROOT):
        self.root = root
        self.variables = {"PYTHONPATH": f"{root}{os.pathsep}{PROGRAMS}", "PYTHONSAFEPATH": "1"}

    def python(self, *arguments):
        command, environment = [sys.executable, *arguments], os.environ | self.variables
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout


def has_history():
    command = ["git", "-C", ROOT, "cat-file", "-e", FIRST_COMMIT]
    return shutil.which("git") and subprocess.run(command, capture_output=True).returncode == 0


def unpack_first_release(directory):
    command = ["git", "-C", ROOT, "archive", FIRST_COMMIT, "outbox_relay", "sql", "docs/examples"]
    archive = subprocess.run(command, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-xC", directory], input=archive, check=True)
    release = Release(directory)
    assert release.python("-c", "import outbox_relay as o; print(o.__version__)") == "0.1.0\n"
    return release


class Draft(Release):
    """A copy of this tree, to change as a contributor would."""

    def __init__(self, directory):
        super().__init__(directory)
        for name in ("outbox_relay", "sql"):
            shutil.copytree(ROOT / name, directory / name, symlinks=True)

    def write(self, path, text):
        (self.root / path).write_text(text)

    def edit(self, files, pattern, replacement):
        """Changes the one place in these files that matches."""
        texts = {path: path.read_text() for path in self.root.glob(files)}
        (path,) = (path for path, text in texts.items() for _ in re.finditer(pattern, text))
        path.write_text(re.sub(pattern, replacement, texts[path]))

    def edit_functions(self, pattern, replacement):
        self.edit("sql/functions/*.sql", pattern, replacement)

    def begin_next_version(self, oldest_release=None):
        """Returns the new migration's directory."""
        version = len(list(self.root.glob("sql/migrations/0*"))) + 1
        self.edit(
            "outbox_relay/**/*.py", r"(?m)^SCHEMA_VERSION = .*", f"SCHEMA_VERSION = {version}"
        )
        oldest = f"'{oldest_release}'" if oldest_release else r"\1"
        self.edit_functions(
            rf"values \({version - 1}, ('[\d.]+')\)", f"values ({version}, {oldest})"
        )
        if oldest_release:
            self.edit("outbox_relay/version.py", r'VERSION = ".*"', f'VERSION = "{oldest_release}"')
        directory = self.root / f"sql/migrations/{version:04}"
        directory.mkdir()
        return directory

    def freeze(self):
        self.python("-m", "sql.freeze")
