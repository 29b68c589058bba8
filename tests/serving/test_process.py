"""The back end of one machine, with the real predictor."""

import pytest

from modelyard import Settings
from modelyard.serving.process import ProcessServing, end_all
from modelyard.stores.folder import FolderStore
from tests.serving.behaviour import SleepAndAdapters


class TestProcess(SleepAndAdapters):
    @pytest.fixture
    def store(self, tmp_path):
        return FolderStore(tmp_path / "store")

    @pytest.fixture
    def deploying(self, store, tmp_path):
        self.home = tmp_path / "home"
        yield ProcessServing(Settings(home=self.home, engine="predictor"), "i1", store)
        end_all(self.home)

    @pytest.fixture
    def deleting(self, deploying):
        return deploying

    async def until_nothing_is_left_of(self, key):
        assert list(self.home.rglob(key)) == []
        assert [file.is_symlink() for file in self.home.rglob("two-0/*.safetensors")] == [True]
