import shutil
import subprocess

import pytest
import yaml

from outbox_relay import Settings, __version__
from tests.support.compose import compose_up
from tests.support.otlp import exported_to
from tests.support.outbox import ROOT, http, wait_until


def test_the_compose_stack_gives_one_trace_from_the_shop_to_the_warehouse(
    outbox, empty_url, receiver
):
    ports = compose_up(outbox, empty_url, receiver.url)

    def retried_order():
        spans = exported_to(receiver)
        failed = {span.trace_id for span in spans if span.attributes.get("error.type") == "503"}
        traces = ([span for span in spans if span.trace_id == trace_id] for trace_id in failed)
        return next((trace for trace in traces if len(trace) == 6), None)

    request, send, first, refused, second, accepted = trace = wait_until(retried_order, 60)
    assert [(span.service, span.name) for span in trace] == [
        ("shop", "POST /orders"),
        ("shop", "send order.paid"),
        *[("outbox-relay", "deliver order.paid"), ("warehouse", "POST /webhooks")] * 2,
    ]
    parents = [span.parent for span in (send, first, refused, second, accepted)]
    assert parents == [request.id, send.id, first.id, send.id, second.id]

    deployment = next(yaml.safe_load_all((ROOT / "deploy/kubernetes/relay.yaml").read_text()))
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert http(f"http://127.0.0.1:{ports[0]}{container[probe]['httpGet']['path']}")[0] == 200
    assert container["image"].endswith(f":{__version__}")
    longest_request = Settings(database_url="dbname=x").total_timeout.total_seconds()
    assert (
        deployment["spec"]["template"]["spec"]["terminationGracePeriodSeconds"]
        > longest_request + 11
    )


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
@pytest.mark.parametrize("command", ["check config prometheus.yml", "test rules alerts_test.yml"])
def test_the_prometheus_files(command):
    result = subprocess.run(
        ["promtool", *command.split()],
        cwd=ROOT / "deploy/prometheus",
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


PODS = {
    document["metadata"]["name"]: document["spec"]["template"]["spec"]
    for path in sorted((ROOT / "deploy/kubernetes").glob("*.yaml"))
    for document in yaml.safe_load_all(path.read_text())
    if document["kind"] != "PodDisruptionBudget"
}
RESTRICTED = {
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,  # more than the standard asks
}


@pytest.mark.parametrize("pod", PODS.values(), ids=PODS)
def test_every_pod_meets_the_restricted_pod_security_standard(pod):
    assert not pod.keys() & {"hostNetwork", "hostPID", "hostIPC"}
    for volume in pod.get("volumes", []):
        assert volume.keys() <= {"name", "emptyDir", "configMap", "secret", "projected"}
    for container in pod["containers"] + pod.get("initContainers", []):
        assert pod["securityContext"] | container["securityContext"] == RESTRICTED
        assert not any("hostPort" in port for port in container.get("ports", []))
