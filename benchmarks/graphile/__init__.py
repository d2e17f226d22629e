"""Graphile Worker as a peer. It needs Node.js, and is installed here on first use."""

import shutil
import subprocess
from functools import cache
from pathlib import Path

from benchmarks.draining import EVENTS, peer_rate
from benchmarks.rig import PAYLOAD, Unavailable

FOLDER = Path(__file__).parent
WORKER = FOLDER / "worker.mjs"
ADD_JOBS = f"""
select count(*) from graphile_worker.add_jobs(array(
    select ('webhook', ({PAYLOAD})::json, null, null, null, null, null, null)
        ::graphile_worker.job_spec
    from generate_series(1, %(count)s)
))"""


@cache
def install():
    if not (shutil.which("node") and shutil.which("npm")):
        raise Unavailable("it needs node and npm")
    if not (FOLDER / "node_modules" / ".package-lock.json").exists():  # npm writes this last
        options = ["--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run(
            ["npm", "install", *options], cwd=FOLDER, check=True, stdout=subprocess.DEVNULL
        )


def drain(rig, count=EVENTS, path="/ok", limit=60, concurrency=24, local_queue=500):
    install()
    subprocess.run(["node", WORKER, "migrate", rig.url], check=True, timeout=60)
    rig.db.execute(ADD_JOBS, {"count": (count := rig.scaled(count)), "size": 500})
    rig.db.execute("analyze graphile_worker._private_jobs")
    # Node raises its own limit on open files.
    worker = rig.program("node", WORKER, "run", rig.url, rig.http + path, concurrency, local_queue)
    return peer_rate(rig, worker, count, limit)
