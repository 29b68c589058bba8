import asyncio
import contextlib

import pytest

from modelyard.serving.kubernetes.api import Kubernetes
from tests.cluster.chart import render
from tests.cluster.cluster import open_cluster
from tests.cluster.control_plane import running_control_plane
from tests.stores.s3_server import running_s3


@pytest.fixture(scope="package")
def plane(tmp_path_factory):
    with running_control_plane(tmp_path_factory.mktemp("control-plane")) as plane:
        yield plane


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="session")
def chart():
    """As it renders with its default values."""
    return render()


@pytest.fixture
def backend():
    """A test gives another by parametrizing this name, as with `cluster.BOTH`."""
    return "kserve"


@pytest.fixture
async def cluster(plane, chart, s3, nats_server, tmp_path, backend, monkeypatch):
    watch = Kubernetes.until_changed

    async def briefly(self, seen, seconds):
        """A watch lasts whole seconds, and these tests would spend most of theirs in one."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds / 10):
                await watch(self, seen, seconds)

    monkeypatch.setattr(Kubernetes, "until_changed", briefly)
    async with open_cluster(plane, chart, s3, nats_server.url, tmp_path, backend) as cluster:
        yield cluster
