import pytest

from tests.gateway.harness import Site


@pytest.fixture
async def site(yard):
    async with Site(yard, evaluations=("profile", "score")) as site:
        yield site
