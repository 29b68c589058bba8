import pytest

from tests.gateway.browser import watched_page
from tests.gateway.harness import Site


@pytest.fixture
async def site(yard):
    async with Site(yard, evaluations=("profile", "score")) as site:
        yield site


@pytest.fixture
async def page():
    async with watched_page() as page:
        yield page
