import pytest

from modelyard import Client, Settings
from tests.gateway.harness import ADMIN, Site


@pytest.fixture
async def site(yard):
    async with Site(yard, evaluations=("profile", "score")) as site:
        await site.start_intake()
        yield site


@pytest.fixture(params=["nats", "http"])
def settings(request, site):
    return site.yard.settings if request.param == "nats" else Settings(url=site.url, key=ADMIN)


@pytest.fixture
async def client(settings):
    async with Client(settings=settings) as client:
        yield client
