"""`submit` on a training run's folder."""

import json

import pytest

from modelyard.client import watching
from modelyard.errors import PermanentError
from tests.client.runs import save_checkpoint, save_run


async def test_all_and_watch_submit_each_checkpoint_once(command, tmp_path, monkeypatch):
    run = str(save_run(tmp_path / "pirate", 5, 10))
    with pytest.raises(PermanentError, match="its 2 checkpoints add --all"):
        await command("submit", run)
    first = json.loads((await command("submit", run, "--all", "--json")).stdout)
    assert [(each["step"], each["eval_loss"]) for each in first] == [(5, 0.2), (10, 0.1)]

    monkeypatch.setattr(watching, "QUIET_SECONDS", 0)
    save_checkpoint(tmp_path / "pirate", 15, max_steps=15)
    watched = json.loads((await command("submit", run, "--watch", "--json")).stdout)
    assert [each["submission_id"] for each in watched] == [f"pirate-{n}_v1" for n in (5, 10, 15)]
