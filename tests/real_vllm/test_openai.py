import pytest

from tests.openai_behaviour import *  # noqa: F403


@pytest.fixture(scope="module")
def engine():
    return "vllm"
