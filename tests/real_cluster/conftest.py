"""Fixtures of the tests on a real node. `python -m tests.real_cluster` starts that, and them."""

import os
import subprocess

import pytest

from tests import real_model
from tests.hub_standin import HubStandin
from tests.real_cluster import node, programs
from tests.real_cluster.installation import NAMESPACE, Installation
from tests.real_cluster.namespaces import ADDRESS

pytest.register_assert_rewrite("tests.real_cluster.keepsakes")
_FIGURES = pytest.StashKey[list]()
_ACCOUNT = f"""
kubectl -n {NAMESPACE} get pods
kubectl -n {NAMESPACE} get events --field-selector type=Warning | tail -n 20
for pod in $(kubectl -n {NAMESPACE} get pods -o name); do
  kubectl -n {NAMESPACE} logs $pod --all-containers --prefix --tail 25
done
"""


@pytest.fixture(scope="session", autouse=True)
def _beside_a_node():
    if "MODELYARD_TEST_NODE" not in os.environ:
        pytest.exit("These tests need their node. Run them with `make test-cluster`.")


@pytest.fixture(scope="session")
def hub(tiny_llama, tmp_path_factory):
    from tests.tiny_models import build_model

    with HubStandin(host=ADDRESS) as hub:
        hub.publish(real_model.MODEL, programs.REAL_MODEL.resolve())
        hub.publish("tiny/first", tiny_llama)
        hub.publish("tiny/second", build_model(tmp_path_factory.mktemp("second"), seed=1))
        yield hub


@pytest.fixture
def yard(hub, tmp_path):
    """Not yet installed."""
    with Installation(tmp_path, hub) as yard:
        yield yard


@pytest.fixture
def report(request):
    """Takes a line for the run's summary."""
    return request.config.stash.setdefault(_FIGURES, []).append


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """The node is gone when a failure is read, so its report holds the pods' logs."""
    outcome = yield
    if outcome.failed:
        environment = os.environ | {"KUBECONFIG": str(node.KUBECONFIG)}
        said = subprocess.run(
            ["sh", "-c", _ACCOUNT], env=environment, capture_output=True, text=True, check=False
        )
        outcome.sections.append(("The cluster", said.stdout))
    return outcome


def pytest_terminal_summary(terminalreporter, config):
    for line in config.stash.get(_FIGURES, ()):
        terminalreporter.write_line(line)
