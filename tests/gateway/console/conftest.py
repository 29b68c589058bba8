"""All these tests share one browser, and so one event loop. Each gets a profile of its own."""

import pytest_asyncio

from tests.gateway.browser import chromium, watched_page
from tests.gateway.harness import Site
from tests.yard import Yard


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def browser(_isolated):
    async with chromium() as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="session")
async def page(browser):
    async with watched_page(browser) as page:
        yield page


@pytest_asyncio.fixture(loop_scope="session")
async def yard(nats_server, tmp_path):
    async with Yard(nats_server.url, tmp_path / "home") as yard:
        yield yard


@pytest_asyncio.fixture(loop_scope="session")
async def site(yard):
    async with Site(yard, evaluations=("profile", "score")) as site:
        yield site
