import pytest

from tests.quantizer.conftest import hub, model  # noqa: F401


@pytest.fixture
async def shop(yard):
    """Submissions get their artifacts, and nothing serves them."""
    await yard.state.router.announce("http://127.0.0.1:9")
    await yard.start_all("quantizer", "deleter", verify=False)
    return yard


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "out"
