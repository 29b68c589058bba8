"""A folder that is sent through the gateway, from its first piece to its removal."""

import asyncio
import contextlib
import json
import logging
import os
from datetime import timedelta
from unittest import mock

import pytest

from modelyard import Client
from modelyard.client import uploading
from modelyard.errors import ModelyardError
from modelyard.schemas.stages import now
from modelyard.schemas.upload import PIECE_BYTES, hash_piece
from modelyard.state import uploads
from modelyard.stores.opening import open_store
from tests.client.test_transports import refusal
from tests.client.wire import Wire
from tests.gateway.harness import Site
from tests.quantizer.checkpoints import edit_json, quantize, train
from tests.stores.s3_server import running_s3
from tests.tiny_models import build_model
from tests.waiting import eventually
from tests.yard import Yard

PIECES = 12


@pytest.fixture
def folder(tmp_path):
    """It has a checkpoint's names, which is all that matters before the quantizer."""
    (folder := tmp_path / "Checkpoint 500").mkdir()
    (folder / "model.safetensors").write_bytes(os.urandom(PIECES * PIECE_BYTES - 5))
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture
async def alice(site):
    async with Client(url=site.url, key=site.alice.key) as client:
        yield client


async def stored(yard):
    async with open_store(yard.settings, yard.state.installation) as store:
        return {key for key in await store.keys() if key.startswith("upload-")}


async def files_of(yard, record):
    return (await yard.state.uploads.get(record.submission.upload_id)).files


def offer(data=b"weights", name="model.safetensors"):
    return {"files": {name: {"size": len(data), "pieces": [hash_piece(data)]}}}


@pytest.mark.parametrize("store", ["folder", "s3"])
async def test_an_upload_gives_the_folders_artifact_and_goes_with_its_last_user(
    store, nats_server, tmp_path, caplog
):
    caplog.set_level(logging.INFO, "modelyard.client")
    model = build_model(tmp_path / "Run 7", vocab_size=20_000, max_shard_size="6MB")
    needed = {file.name for file in model.iterdir()}
    assert max(file.stat().st_size for file in model.iterdir()) > PIECE_BYTES
    for name in ("optimizer.pt", "pytorch_model.bin", "model-00009-of-00009.safetensors"):
        (model / name).write_bytes(b"not needed")
    await quantize(model, tmp_path / "expected")
    with contextlib.ExitStack() as servers:
        where = servers.enter_context(running_s3(tmp_path)).settings() if store == "s3" else {}
        async with (
            Yard(nats_server.url, tmp_path / "home", allow_folders=False, **where) as yard,
            Site(yard) as site,
            Client(url=site.url, key=site.alice.key) as alice,
            open_store(yard.settings, yard.state.installation) as artifacts,
        ):
            await site.start_intake()
            first = await alice.submit(model, scheme="w8a8")
            assert (first.submission_id, first.model_repo) == ("run-7_v1", "upload:Run 7")
            assert (await files_of(yard, first)).keys() == needed
            assert "optimizer.pt, pytorch_model.bin" in caplog.text
            await alice.resubmit("run-7_v1", model_name="Second")

            await yard.start("deleter")
            await alice.teardown("run-7_v1", wait=True)  # while the second is still queued
            await yard.start("quantizer", **{"home": tmp_path / "another pod"} if where else {})
            second = await alice.wait("run-7_v2", lambda record: record.stage != "quantize")
            assert second.error is None
            for file in (tmp_path / "expected").glob("*.safetensors"):
                assert await artifacts.read(second.artifact.key, file.name) == file.read_bytes()

            await alice.teardown("run-7_v2", wait=True)
            assert await artifacts.keys() == set()
            for again in (alice.redeploy("run-7_v2"), alice.resubmit("run-7_v2")):
                code, message = await refusal(again)
                assert (code, "Submit the folder again" in message) == ("upload_gone", True)
            failed = await yard.client.redeploy("run-7_v2", wait=True)
            assert failed.error.code == "upload_gone"


async def test_a_gateway_needs_only_the_right_to_put_objects_besides_reading(
    nats_server, folder, tmp_path
):
    with running_s3(tmp_path) as s3:
        where, reading = s3.settings(), ("s3:ListBucket", "s3:GetObject")
        s3.client.create_bucket(Bucket=where["s3_bucket"])
        async with Yard(nats_server.url, tmp_path / "home", **where) as yard:

            async def submit(*rights):
                with mock.patch.dict(os.environ, s3.keys_for(*rights)):
                    async with Site(yard) as site, Client(url=site.url, key=site.bob.key) as bob:
                        await site.start_intake()
                        return await bob.submit(folder)

            with pytest.raises(ModelyardError, match=r"store_forbidden.*Ask the operator"):
                await submit(*reading)
            assert (await submit(*reading, "s3:PutObject")).submission_id == "checkpoint-500_v1"


async def test_an_upload_outlasts_a_cut_and_a_restart_across_replicas(site, folder):
    other, _ = await site.start_gateway()
    async with Wire(site.url, other) as wire, Client(url=wire.url, key=site.alice.key) as alice:
        wire.cut_at = 5 * PIECE_BYTES
        submitting = asyncio.create_task(alice.submit(folder))
        await eventually(lambda: wire.cuts)
        await site.replica.stop()
        await site.start_gateway(gateway_port=int(site.url.rpartition(":")[2]))
        record = await submitting
    key = (await files_of(site.yard, record))["model.safetensors"].key
    [place] = [each for each in site.yard.artifacts() if each.name == key]
    whole = b"".join((place / str(number)).read_bytes() for number in range(PIECES))
    assert whole == (folder / "model.safetensors").read_bytes()


async def test_a_command_that_is_run_again_sends_only_what_is_missing(site, folder, monkeypatch):
    monkeypatch.setattr(uploading, "LONG_PATIENCE_SECONDS", 0)
    async with Wire(site.url) as wire, Client(url=wire.url, key=site.alice.key) as alice:
        wire.cut_at, wire.stays_down = 9 * PIECE_BYTES, True
        with pytest.raises(ModelyardError, match="broke"):
            await alice.submit(folder)
        wire.stays_down, wire.sent = False, 0
        await alice.submit(folder)
        assert 2 * PIECE_BYTES < wire.sent < 8 * PIECE_BYTES

        wire.sent = 0
        edit_json(folder / "config.json", mended=True)
        await alice.submit(folder)
        assert wire.sent < 20_000
    assert len(await stored(site.yard)) == 3


async def test_a_developer_cannot_use_fill_or_learn_of_anothers_upload(site, alice, folder):
    hers = await alice.submit(folder)
    upload_id = hers.submission.upload_id
    taken = await site.bob.send("POST", "/models/submit", {"model_repo": f"upload:x@{upload_id}"})
    filled = await site.bob.send("PUT", f"/uploads/{upload_id}/config.json/0", data=b"{}")
    assert taken.refusal == filled.refusal == (403, "forbidden")
    assert upload_id not in json.dumps(await site.bob.get("/leaderboard"))

    his = await site.bob.post("/uploads", offer(b"{}", "config.json"))
    assert his["missing"] == {"config.json": [0]}
    empty = {"model_repo": f"upload:x@{his['upload_id']}"}
    assert (await site.bob.send("POST", "/models/submit", empty)).refusal[1] == "upload_incomplete"
    await site.yard.start("quantizer")
    assert (await site.yard.client.submit(empty, wait=True)).error.code == "upload_incomplete"


async def test_wrong_pieces_and_names_are_refused_and_nothing_is_stored(site):
    route = f"/uploads/{(await site.alice.post('/uploads', offer()))['upload_id']}"
    for place, data, code in (
        ("model.safetensors/0", b"Weights", "wrong_hash"),
        ("model.safetensors/0", b"weights and more", "bad_request"),
        ("model.safetensors/1", b"weights", "not_found"),
        ("model.safetensors/-1", b"weights", "not_found"),
        ("config.json/0", b"weights", "not_found"),
    ):
        assert (await site.alice.send("PUT", f"{route}/{place}", data=data)).refusal[1] == code
    assert (await site.alice.post("/uploads", offer()))["missing"] == {"model.safetensors": [0]}
    for name in ("../x", "/x", "a/b", "a\\b", "..", ".hidden", "", "a\0", "x" * 200):
        answer = await site.alice.send("POST", "/uploads", offer(name=name))
        assert answer.refusal == (400, "bad_request"), name
    assert len(await stored(site.yard)) == 1


async def test_a_damaged_piece_fails_by_name_and_is_sent_again(site, alice, tiny_llama):
    record = await alice.submit(tiny_llama)
    key = (await files_of(site.yard, record))["model.safetensors"].key
    [piece] = site.yard.settings.home.glob(f"artifacts/*/{key}/0")
    piece.write_bytes(piece.read_bytes()[:-64] + bytes(64))
    await site.yard.start("quantizer")
    assert (
        "model.safetensors is missing or damaged"
        in (await alice.wait("tiny-llama_v1")).error.message
    )
    await alice.submit(tiny_llama)
    assert (await alice.wait("tiny-llama_v2", lambda r: r.stage != "quantize")).artifact


async def test_the_size_limit_and_both_quotas_refuse_before_any_piece(site, folder, monkeypatch):
    small, _ = await site.start_gateway(max_model_bytes=1000)
    async with Client(url=small, key=site.alice.key) as alice:
        assert (await refusal(alice.submit(folder)))[0] == "too_large"
    async with Client(url=site.url, key=(await site.new_key("c", live_models=0)).key) as full:
        assert "no room for another model" in (await refusal(full.submit(folder)))[1]
    assert await stored(site.yard) == set()

    replicas = [(await site.start_gateway(upload_bytes_per_developer=10))[0] for _ in "ab"]
    offers = [
        site.alice.at(replicas[n % 2]).send("POST", "/uploads", offer(b"%7d" % n)) for n in range(6)
    ]
    answers = await asyncio.gather(*offers)
    assert sorted(answer.status for answer in answers) == [200, *[403] * 5]
    assert all("the quota is 10" in answer.message for answer in answers if answer.status == 403)
    await site.bob.at(replicas[0]).post("/uploads", offer())
    monkeypatch.setattr(uploads, "now", lambda: now() + timedelta(minutes=16))
    await site.alice.at(replicas[0]).post("/uploads", offer())  # the unfinished one gives way


async def test_an_abandoned_upload_is_swept_and_one_in_use_is_not(site, alice, folder, monkeypatch):
    await alice.submit(folder)
    used = await stored(site.yard)
    await site.alice.post("/uploads", offer())
    both = await stored(site.yard)
    (stray := site.yard.artifacts()[0].with_name("upload-of-nobody")).mkdir()
    await site.yard.start("deleter", orphan_grace_seconds=0, sweep_seconds=0.1)
    await eventually(lambda: not stray.exists())
    assert await stored(site.yard) == both > used
    monkeypatch.setattr(uploads, "now", lambda: now() + timedelta(hours=25))

    async def swept():
        return await stored(site.yard) == used

    await eventually(swept)


async def test_a_store_that_cannot_be_written_is_reported_without_its_path(site, alice, folder):
    site.yard.settings.home.mkdir(exist_ok=True)
    (site.yard.settings.home / "artifacts").write_text("in the way")
    with pytest.raises(ModelyardError, match="Ask the operator") as raised:
        await alice.submit(folder)
    assert str(site.yard.settings.home) not in raised.value.message


async def test_what_cannot_be_uploaded_is_refused_by_name(
    site, alice, folder, tiny_llama, tmp_path
):
    async def said(model, **fields):
        code, message = await refusal(alice.submit(model, **fields))
        assert code == "bad_submission"
        return message

    train(tiny_llama, adapter := tmp_path / "adapter")
    assert f"base_model_name_or_path is the folder {tiny_llama}" in await said(adapter)
    assert f"reward_repo is the folder {folder}" in await said("org/a", reward_repo=folder)
    assert "has no revisions" in await said(folder, revision="main")
    assert "There is no folder" in await said(tmp_path / "typo")
    assert "Give the folder that save_pretrained wrote" in await said(tmp_path)
    (folder / "model.safetensors").unlink()
    index = {"weight_map": {"w": "../adapter/adapter_model.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "is no file beside it" in await said(folder)
    assert await stored(site.yard) == set()
