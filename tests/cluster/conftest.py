import pytest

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
async def cluster(plane, chart, s3, nats_server, tmp_path):
    async with open_cluster(plane, chart, s3, nats_server.url, tmp_path) as cluster:
        yield cluster
