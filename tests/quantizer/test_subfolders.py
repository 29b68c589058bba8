"""An adapter or a checkpoint in a subfolder is not used, and is named."""

import pytest

from modelyard.client import uploading
from tests.quantizer.checkpoints import copy_of, edit_json, plan_for, refusal


async def test_a_folders_are_named_and_change_no_digest(model, adapter, tiny_llama):
    digest = (await plan_for(model)).digest
    copy_of(tiny_llama, model / "a-run" / "checkpoint-5")
    copy_of(adapter, model / "adapter")
    copy_of(adapter, model / ".cache")
    plan = await plan_for(model)
    assert plan.digest == digest
    assert "in adapter/, a-run/checkpoint-5/ is not used. To submit" in plan.notes[0]


async def test_a_second_adapter_is_named_but_not_the_base_that_is_used(model, adapter):
    copy_of(adapter, adapter / "second")
    base = copy_of(model, adapter / "base")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    assert "in second/ is not used" in (await plan_for(adapter)).notes[0]


@pytest.mark.parametrize("sizes_in_info", [True, False])
async def test_a_repos_are_named_with_how_to_fetch_them(model, adapter, hub, sizes_in_info):
    hub.sizes_in_info = sizes_in_info
    copy_of(adapter, model / "adapter")
    hub.publish("org/model", model)
    (note,) = (await plan_for("org/model")).notes
    assert "adapter/" in note
    assert "hf download org/model" in note


async def test_a_folder_with_nothing_else_is_refused_with_their_names(model, tmp_path):
    copy_of(model, tmp_path / "run" / "checkpoint-5")
    assert "checkpoint-5/" in await refusal(tmp_path / "run")


def test_an_upload_names_them(model, adapter, caplog):
    copy_of(adapter, model / "adapter")
    uploading._needed(model, has_base=False)
    assert "in adapter/ is not used" in caplog.text
