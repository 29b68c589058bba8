"""A damaged artifact is never served: it is made again, or its submissions fail and say why."""

import json
import os
import shutil

import pytest

from modelyard.errors import ModelyardError, PermanentError
from modelyard.inference.models import open_chat_models
from modelyard.schemas.artifact import MANIFEST_NAME, StoredFile
from modelyard.serving.process import end_all
from modelyard.stores.folder import FolderStore
from modelyard.stores.manifests import read_manifest, write_manifest
from tests.artifacts import finish, flip_a_bit
from tests.gateway.harness import HELLO
from tests.tiny_models import build_adapter, build_model
from tests.waiting import eventually, is_gone


@pytest.fixture
async def submit(farm, yard):
    """With a real quantizer."""

    async def submit(name, source, **fields):
        await yard.client.submit(source, submission_id=name, **fields)
        return await farm.pass_the_check(name)

    await farm.start()
    await yard.start("quantizer")
    return submit


@pytest.fixture
def source(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "run")


def file_of(yard, artifact, pattern="*.safetensors"):
    [file] = yard.settings.home.glob(f"artifacts/*/{artifact.key}/{pattern}")
    return file


async def remade(yard, name):
    return await yard.until(name, lambda r: r.run_of("remake") and r.is_settled)


async def test_a_shared_artifact_that_changes_under_its_service_is_made_from_any_users_source(
    farm, yard, submit, source, tiny_llama
):
    first, second = await submit("first", source), await submit("second", tiny_llama)
    whole = (file := file_of(yard, first.artifact)).read_bytes()
    await yard.client.deactivate("second", wait=True)
    shutil.rmtree(source)
    flip_a_bit(file)
    record = await remade(yard, "first")
    assert (record.status, record.artifact, record.generation) == ("deployed", first.artifact, 1)
    assert file.read_bytes() == whole
    assert await farm.weights_of(record) == second.artifact.key
    log = "\n".join(await yard.log("first"))
    assert f"is damaged: {file.name}" in log
    assert "again, from the same source weights" in log
    assert str(tiny_llama) not in log


async def test_rot_is_found_at_the_next_load_and_a_changed_source_never_takes_its_place(
    yard, submit, source, tiny_llama
):
    before = await submit("a", source)
    flip_a_bit(file_of(yard, before.artifact), unseen=True)
    build_model(source, seed=99)
    end_all(yard.settings.home)
    for generation in (1, 2):
        record = await yard.until("a", lambda r: r.status == "failed" and r.is_settled)
        assert (record.error.code, record.generation) == ("cannot_remake", generation)
        assert f"{source} now gives other weights" in record.error.message
        if generation == 2:
            shutil.copytree(tiny_llama, source, dirs_exist_ok=True)
        await yard.client.redeploy("a")
    record = await yard.until("a", lambda record: record.endpoint)
    assert (record.artifact.key, record.artifact.reused) == (before.artifact.key, False)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
async def test_a_damaged_adapter_is_made_again_for_its_own_submission(
    yard, submit, tiny_llama, tmp_path, monkeypatch
):
    async def accepted(*_):
        """The stand-in knows no adapters."""

    monkeypatch.setattr("modelyard.serving.adapters.refusal_of", accepted)
    record = await submit("a", build_adapter(tmp_path / "lora", tiny_llama), adapter="attach")
    whole = (file := file_of(yard, record.attached)).read_bytes()
    base = file_of(yard, record.weights).stat()
    flip_a_bit(file)
    assert (await remade(yard, "a")).is_serving
    [laid] = yard.settings.home.glob(f"services/*/*/adapters/*/{file.name}")
    assert laid.read_bytes() == whole
    assert file_of(yard, record.weights).stat().st_ino == base.st_ino


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
async def test_a_merge_that_cannot_be_made_again_to_the_byte_gives_way_to_a_fresh_one(
    yard, submit, tiny_llama, tmp_path
):
    lora = build_adapter(tmp_path / "lora", tiny_llama)
    before = await submit("a", lora, adapter="merge")
    await yard.client.deactivate("a", wait=True)
    file = file_of(yard, before.artifact, MANIFEST_NAME)
    manifest = json.loads(file.read_text())
    manifest["files"][file_of(yard, before.artifact).name]["hash"] = "as another device made it"
    file.write_text(json.dumps(manifest))
    file_of(yard, before.artifact).unlink()
    fresh = (await submit("b", lora, adapter="merge")).artifact
    assert (fresh.key, fresh.reused) == (f"{before.artifact.digest}-1", False)
    assert file.exists(), "it still has a user"
    await yard.client.redeploy("a")
    assert (await yard.until("a", lambda record: record.endpoint)).artifact.key == fresh.key
    await yard.publish("submission.audit", {})
    await eventually(lambda: not file.parent.exists())


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
async def test_a_merge_whose_manifest_is_lost_is_taken_back_only_with_the_same_bytes(
    yard, submit, tiny_llama, tmp_path, monkeypatch
):
    before = await submit("a", build_adapter(tmp_path / "lora", tiny_llama), adapter="merge")
    file = file_of(yard, before.artifact, MANIFEST_NAME)
    file.unlink()
    end_all(yard.settings.home)
    record = await remade(yard, "a")
    assert (record.is_serving, record.artifact.key) == (True, before.artifact.key)

    monkeypatch.setattr("modelyard.stores.manifests.contents_of", lambda _: "another device's")
    file.unlink()
    end_all(yard.settings.home)
    record = await yard.until("a", lambda r: r.status == "failed" and r.is_settled)
    assert (record.error.code, file.exists()) == ("not_the_same", False)
    await yard.client.redeploy("a")
    record = await yard.until("a", lambda record: record.endpoint)
    assert record.artifact.key != before.artifact.key


async def test_a_model_whose_damage_cannot_be_mended_fails_once_a_chat_needs_its_tokenizer(
    farm, yard, submit, source
):
    record = await submit("a", source)
    shutil.rmtree(source)
    flip_a_bit(file_of(yard, record.artifact, "tokenizer.json"), unseen=True)
    await farm.admin.send("POST", "/models/a/chat", HELLO)
    record = await remade(yard, "a")
    assert (record.is_serving, record.error.code) == (True, "cannot_remake")

    async def failed():
        await farm.admin.send("POST", "/models/a/chat", HELLO)
        return (await yard.client.status("a")).status == "failed"

    await eventually(failed)


async def test_a_damaged_tokenizer_is_never_used(farm, yard, submit, tiny_llama):
    record = await submit("a", tiny_llama)
    flip_a_bit(file_of(yard, record.artifact, "tokenizer.json"))
    assert "is damaged" in (await farm.admin.send("POST", "/models/a/chat", HELLO)).text
    assert (await remade(yard, "a")).is_serving
    assert (await farm.admin.post("/models/a/chat", HELLO))["model_output"] == record.artifact.key


async def test_a_chat_that_finds_no_artifact_never_blames_the_model(
    yard, submit, tiny_llama, tmp_path
):
    async def refusal(settings):
        async with open_chat_models(settings, yard.state) as models:
            with pytest.raises(ModelyardError) as raised:
                await models.acquire(record)
        return raised.value.code

    record = await submit("a", tiny_llama)
    elsewhere = yard.settings.model_copy(update={"home": tmp_path / "elsewhere"})
    assert await refusal(elsewhere) == "other_store"
    assert not (await yard.client.status("a")).run_of("remake")

    shutil.rmtree(file_of(yard, record.artifact, MANIFEST_NAME).parent)
    assert await refusal(yard.settings) == "remaking"
    assert (await remade(yard, "a")).is_serving

    await yard.client.teardown("a")
    await yard.until("a", lambda record: record.status == "torndown")
    assert await refusal(yard.settings) == "not_deployed"


async def test_a_service_whose_state_is_cut_short_is_replaced_and_not_leaked(farm, yard):
    await farm.start()
    before = await farm.deploy("a")
    [state] = yard.settings.home.glob("services/*/*/service.json")
    pid = json.loads(state.read_text())["process"]["pid"]
    os.truncate(state, 0)
    record = await yard.until("a", lambda r: r.run_of("restore") and r.is_settled)
    assert await farm.weights_of(record) == before.artifact.key
    assert is_gone(pid)


async def test_a_merge_that_comes_out_with_other_bytes_does_not_pass_for_the_first(tmp_path):
    await finish(store := FolderStore(tmp_path), "m", {"weights": b"first"})
    first = await read_manifest(store, "m")
    other = {"files": {"weights": StoredFile(bytes=5, hash="other")}, "devices": {"merge": "cuda"}}
    with pytest.raises(PermanentError, match="to the byte"):
        await write_manifest(store, "m", first.model_copy(update=other))
    assert await read_manifest(store, "m") == first
