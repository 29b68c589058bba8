import shutil

import pytest
import torch

from tests.tiny_models import build_model


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("llama"), max_position_embeddings=8192)


@pytest.fixture
def own_llama(llama, tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(llama, tmp_path / "modèle à moi")


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny models gain nothing from threads, which would only fight the other test worker."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
