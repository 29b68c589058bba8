"""The node itself: it reaches nothing outside, and leaves nothing."""

import os
import signal
import subprocess
import sys

import pytest

from tests.real_cluster import node
from tests.real_cluster.installation import until
from tests.real_cluster.namespaces import ADDRESS, SERVICES, on_node
from tests.real_cluster.traces import traces


def on_the_node(*command):
    return subprocess.run(on_node(*command), capture_output=True, text=True, check=True).stdout


def test_the_nodes_only_routes_lead_to_its_pods_and_services():
    routes = [line.split()[0] for line in on_the_node("ip", "route").splitlines()]
    assert sorted(routes) == [ADDRESS.removesuffix("1") + "0/24", SERVICES]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
def test_a_run_that_is_interrupted_leaves_nothing_of_its_node_or_its_pods(ending):
    folder = node.FOLDER / "inner"
    before = traces(folder)
    with subprocess.Popen(
        [sys.executable, "-m", "tests.real_cluster", "--keep"],
        env=os.environ | {"MODELYARD_TEST_NODE": str(folder)},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as run:
        try:
            assert "The node started" in run.stdout.readline()
            kubectl = ["nsenter", "--net", "--target", (folder / "pid").read_text(), "kubectl"]
            kubectl.append(f"--kubeconfig={folder}/kubeconfig")
            # A pod is refused until its ServiceAccount has been made.
            until(lambda: not subprocess.call([*kubectl, "run", "idle", f"--image={node.PAUSE}"]))
            subprocess.check_call(
                [*kubectl, "wait", "pod/idle", "--for=condition=Ready", "--timeout=5m"]
            )
            assert any("kubepods/besteffort/pod" in trace for trace in traces(folder) - before)
        finally:
            os.killpg(run.pid, ending)
    until(lambda: traces(folder) <= before, 60)
