"""An export stands alone in stock transformers, or is refused and leaves nothing."""

import asyncio
import contextlib
import shutil

import peft
import pytest
import torch
import transformers
from huggingface_hub import ModelCard

from modelyard import Client, Settings
from modelyard.client.connection import connect, path
from modelyard.client.login import Login
from modelyard.errors import PermanentError
from modelyard.stores import folder as folder_store
from modelyard.stores.folder import FolderStore
from tests import records
from tests.client.exporting.exports import (
    card_of,
    exported,
    folder_of,
    front_matter,
    refused,
    stored,
)
from tests.client.wire import Wire
from tests.gateway.harness import Site
from tests.quantizer.checkpoints import (
    assert_same_tensors,
    distance,
    edit_json,
    json_of,
    load,
    quantize,
)
from tests.stores.s3_server import running_s3
from tests.tiny_models import TURN_END, build_adapter, build_model
from tests.yard import Yard

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WEIGHTS = "model.safetensors"


async def test_a_quantized_model_runs_by_its_cards_example_with_the_sampling_that_won(
    shop, hub, out, tmp_path, monkeypatch
):
    model = build_model(tmp_path / "model", seed=2)
    edit_json(model / "config.json", _name_or_path=str(tmp_path))
    edit_json(model / "tokenizer_config.json", cache_dir="cache", saved_in=str(tmp_path))
    edit_json(model / "generation_config.json", num_beams=4)
    hub.publish("org/model", model)
    params = {"temperature": 0, "max_output_tokens": 9, "stopping_words": ["the end"]}
    record = await stored(
        shop, "org/model", scheme="w8a8", generation_params=params, developer_uid="alice"
    )
    result = await exported(shop.settings, record, out)

    assert result.files == {file.name: file.stat().st_size for file in out.iterdir()}
    assert (out / WEIGHTS).read_bytes() == (folder_of(record.artifact) / WEIGHTS).read_bytes()
    for private in (str(tmp_path), "alice", "cache_dir"):
        assert [f.name for f in out.iterdir() if private.encode() in f.read_bytes()] == []
    data = ModelCard.load(out / "README.md").data
    assert (data.base_model, data.base_model_relation) == ("org/model", "quantized")
    assert (data.library_name, data.license) == ("transformers", None)
    assert distance(load(out), load(model)) < 0.1

    monkeypatch.chdir(out)
    exec(card_of(out).split("```python")[1].split("```")[0], ran := {})
    settings, tokenizer = ran["model"].generation_config, ran["tokenizer"]
    assert settings.stop_strings == ["the end"]
    assert tokenizer.convert_ids_to_tokens(settings.eos_token_id) == ["</s>", TURN_END]
    greedy = {"do_sample": False, "max_new_tokens": 9, "tokenizer": tokenizer}
    assert torch.equal(ran["output"], ran["model"].generate(**ran["inputs"], **greedy))
    pipe = transformers.pipeline("text-generation", out)
    assert pipe(ran["messages"], tokenizer=tokenizer)[0]["generated_text"][-1]["content"]
    settings.save_pretrained(tmp_path / "saved")  # which refuses settings that disagree


async def test_an_attached_adapter_is_merged_though_its_folder_is_gone(shop, hub, model, tmp_path):
    hub.publish("org/base", model)
    lora = build_adapter(tmp_path / "lora", model)
    original = peft.PeftModel.from_pretrained(load(model), lora)
    edit_json(lora / "adapter_config.json", base_model_name_or_path="org/base")
    record = await stored(shop, lora, scheme="w4a16")
    await quantize(lora, tmp_path / "store" / "direct", "w4a16")
    assert record.attached
    shutil.rmtree(lora)
    hub.publish("org/base", build_model(tmp_path / "later", seed=1))

    settings = shop.settings.model_copy(update={"verify": False})
    await exported(settings, record, tmp_path / "packed")
    assert_same_tensors(tmp_path / "packed", tmp_path / "store" / "direct")
    assert distance(load(tmp_path / "packed"), original) < distance(load(model), original) / 2
    card = card_of(tmp_path / "packed")
    assert "measured on the adapter, attached to its base as w4a16" in card
    assert front_matter(card).items() >= {"base_model": "org/base"}.items()
    assert front_matter(card)["base_model_relation"] == "finetune"

    result = await exported(settings, record, tmp_path / "plain", scheme="none")
    assert "quantization_config" not in json_of(tmp_path / "plain" / "config.json")
    assert not [name for name in result.files if name.startswith(("adapter", "modelyard"))]
    assert distance(load(tmp_path / "plain"), original) < 0.02


async def test_a_base_that_has_changed_is_never_merged_into_unasked(shop, model, tmp_path, out):
    lora = build_adapter(tmp_path / "lora", model)
    record, plain = await stored(shop, lora, scheme="w8a8"), await stored(shop, lora, scheme="none")
    await quantize(lora, direct := tmp_path / "store" / "direct", "w8a8")
    moved = model.rename(tmp_path / "moved")
    assert "does not exist" in await refused(shop.settings, record, out)
    build_model(model, seed=1)
    assert "no longer holds" in await refused(shop.settings, record, out)

    same = await exported(shop.settings, record, out, base_model=str(moved))
    other = await exported(shop.settings, record, tmp_path / "other", base_model=str(model))
    assert_same_tensors(out, direct)
    assert [note for note in other.notes if note not in same.notes] == [other.notes[1]]
    assert "not known to be those" in card_of(other.path)
    assert "base_model" not in front_matter(card_of(out))
    await exported(shop.settings, plain, tmp_path / "sourceless", scheme="w8a8")
    assert_same_tensors(tmp_path / "sourceless", direct)


async def test_another_scheme_comes_from_the_very_weights_that_were_served(
    shop, model, tmp_path, out
):
    record = await stored(shop, model, scheme="fp8")
    plain = await stored(shop, model, scheme="none")
    result = await exported(shop.settings, record, tmp_path / "plain", scheme="none")
    assert_same_tensors(result.path, model)
    assert "measured on the model as fp8" in card_of(result.path)
    build_model(model, seed=1)
    assert "no longer holds" in await refused(shop.settings, record, out, scheme="none")
    assert "for an attached adapter" in await refused(shop.settings, record, out, base_model="a/b")
    assert "is no scheme" in await refused(shop.settings, record, out, scheme="int3")
    await exported(shop.settings, plain, out, scheme="fp8")
    assert_same_tensors(out, folder_of(record.artifact))


async def test_what_has_no_whole_artifact_is_refused_with_its_own_cure(shop, model, tmp_path, out):
    settings, record = shop.settings, await stored(shop, model)
    assert "not stored yet" in await refused(settings, records.pending(), out)
    assert "It failed before" in await refused(settings, await stored(shop, model / "no"), out)
    elsewhere = settings.model_copy(update={"home": tmp_path / "elsewhere"})
    assert "in another store" in await refused(elsewhere, record, out)
    file = folder_of(record.artifact) / WEIGHTS
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    assert f"{WEIGHTS} of model_v1 does not have the hash" in await refused(settings, record, out)
    await shop.until(record.submission_id, lambda _: not file.read_bytes().endswith(b"oops"))
    await shop.until(record.submission_id, lambda now: now.run_of("remake").state == "done")
    file.unlink()
    assert "missing from the store" in await refused(settings, record, out)
    record = await shop.client.teardown(record.submission_id, wait=True)
    assert "teardown removes its weights" in await refused(settings, record, out)


async def test_out_is_never_overwritten_and_never_looks_whole_before_it_is(
    shop, model, tmp_path, monkeypatch
):
    record, out = await stored(shop, model), tmp_path / "clone"
    (out / ".git").mkdir(parents=True)
    stream, stalled = FolderStore.stream, asyncio.Event()

    async def stalling(store, key, name, offset):
        async for chunk in stream(store, key, name, offset):
            yield chunk
        if name == WEIGHTS and not stalled.is_set():
            stalled.set()
            await asyncio.Future()

    monkeypatch.setattr(FolderStore, "stream", stalling)
    first = asyncio.create_task(exported(shop.settings, record, out))
    await stalled.wait()
    killed = shutil.copytree(out, tmp_path / "killed")
    assert list(killed.rglob(WEIGHTS))
    assert list(killed.glob("[!.]*")) == []
    with pytest.raises(PermanentError, match="Another export is writing"):
        await exported(shop.settings, record, out)
    first.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await first
    assert [each.name for each in out.iterdir()] == [".git"]

    result = await exported(shop.settings, record, killed)
    assert {each.name for each in killed.iterdir()} == {".git", *result.files}
    with pytest.raises(PermanentError, match="will not overwrite"):
        await exported(shop.settings, record, killed)
    with pytest.raises(PermanentError, match="Not a directory"):
        await exported(shop.settings, record, killed / WEIGHTS)


async def test_a_developer_with_only_a_url_and_a_key_exports_their_own_from_s3(
    nats_server, hub, model, tmp_path, out
):
    hub.publish("org/base", model)
    lora = build_adapter(tmp_path / "lora", model)
    edit_json(lora / "adapter_config.json", base_model_name_or_path="org/base")
    await quantize(lora, direct := tmp_path / "store" / "direct")
    (tmp_path / "s3").mkdir()
    with running_s3(tmp_path / "s3") as s3:
        yard = Yard(nats_server.url, tmp_path / "home", **s3.settings())
        async with yard, Site(yard) as site:
            await yard.start("quantizer")
            alice, bob = (
                Settings(url=site.url, key=each.key, home=tmp_path / "laptop")
                for each in (site.alice, site.bob)
            )
            async with Client(settings=alice) as client:
                name = (await stored(yard, lora, client, scheme="w8a8")).submission_id
                record = await client.status(name)
            assert record.attached
            shutil.rmtree(lora)
            with pytest.raises(PermanentError, match="not your submission"):
                await exported(bob, record, out)
            await exported(alice, record, out)
            await exported(yard.settings, record, tmp_path / "by-the-operator")
    assert_same_tensors(out, direct)
    assert card_of(out) == card_of(tmp_path / "by-the-operator")
    assert "upload" not in card_of(out)


async def test_the_routes_give_an_owner_only_listed_files_and_go_on_after_a_cut(
    shop, model, tmp_path, monkeypatch
):
    record = await stored(shop, build_adapter(tmp_path / "lora", model), developer_uid="alice")
    other = await stored(shop, build_model(tmp_path / "other", seed=1), developer_uid="bob")
    own, base, others = (
        path("models", record.submission_id, "artifacts", each.digest)
        for each in (record.artifact, record.weights, other.artifact)
    )
    async with Site(shop) as site, Wire(site.url) as wire:
        assert (await site.admin.get(own))["base_model"] == str(model)
        assert "base_model" not in await site.alice.get(own)
        for caller, route, status in [
            (site.bob, f"{own}/config.json", 403),
            (site.vera, own, 403),
            (site.alice, f"{others}/config.json", 404),
            (site.alice, f"{own}/modelyard-manifest.json", 404),
            (site.alice, own + path(f"../{other.artifact.key}/config.json"), 404),
            (site.alice, f"{own}/config.json?offset=999999", 400),
        ]:
            assert (await caller.send("GET", route)).status == status, route

        stream, offsets, arrived = FolderStore.stream, [], asyncio.Event()

        async def cut_once(store, key, name, offset):
            offsets.append(offset)
            async for chunk in stream(store, key, name, offset):
                yield chunk
                if not wire.cuts:
                    await arrived.wait()
                    wire.cut()

        monkeypatch.setattr(folder_store, "CHUNK_BYTES", 4096)
        monkeypatch.setattr(FolderStore, "stream", cut_once)
        received = b""
        async with connect(Login(wire.url, site.alice.key)) as gateway:
            async for chunk in gateway.download(f"{base}/{WEIGHTS}"):
                received += chunk
                arrived.set()
    assert received == (folder_of(record.weights) / WEIGHTS).read_bytes()
    assert offsets == [0, 4096]
