"""The pipeline: its manifest, overlap, bounded scratch, resumption, cancellation and fidelity."""

import asyncio
import threading

import pytest
import torch
import xxhash

from modelyard.errors import TemporaryError
from modelyard.schemas.artifact import MANIFEST_NAME
from modelyard.services.quantizer import shards, verify
from modelyard.services.quantizer.build import build_artifact, ensure_verified
from modelyard.services.quantizer.numpy_kernel import NumpyKernel
from modelyard.stores.folder import FolderStore
from modelyard.stores.manifests import read_manifest
from tests.quantizer.checkpoints import (
    Q_PROJ,
    edited_tensors,
    load,
    logits_of,
    plan_for,
    quantize,
)
from tests.waiting import eventually


class WatchedStore(FolderStore):
    """Records what is stored, and holds up the shard after the first `allowed`."""

    def __init__(self, root, allowed=None):
        super().__init__(root)
        self.stored, self._allowed = [], allowed

    async def move_in(self, key, name, file):
        if sum(stored.endswith(".safetensors") for stored in self.stored) == self._allowed:
            await asyncio.Event().wait()
        await super().move_in(key, name, file)
        self.stored.append(name)

    async def write(self, key, name, data):
        await super().write(key, name, data)
        self.stored.append(name)


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_the_manifest_comes_last_and_lists_every_file_with_its_hash(sharded, out):
    store = WatchedStore(out.parent)
    manifest = await build_artifact(await plan_for(sharded), store, out.name)
    assert store.stored[-1] == MANIFEST_NAME
    assert await read_manifest(store, out.name) == manifest
    assert {path.name for path in out.iterdir()} == {*manifest.files, MANIFEST_NAME}
    for name, file in manifest.files.items():
        data = (out / name).read_bytes()
        assert (file.bytes, file.hash) == (len(data), f"xxh3_128:{xxhash.xxh3_128_hexdigest(data)}")
    assert manifest.model.kv_bytes_per_token == 2 * 2 * 2 * 32 * 2


async def test_an_unfinished_or_damaged_manifest_reads_as_none(tmp_path):
    store = FolderStore(tmp_path)
    assert await read_manifest(store, "key") is None
    await store.write("key", MANIFEST_NAME, b'{"digest": ')
    assert await read_manifest(store, "key") is None


@pytest.mark.parametrize("where", ["folder", "hub"])
async def test_progress_rises_to_the_total_on_the_event_loop(hub, sharded, out, where):
    hub.publish("org/model", sharded)
    plan, seen = await plan_for(sharded if where == "folder" else "org/model"), []

    def progress(done, total):
        seen.append((done, total, threading.current_thread()))

    await build_artifact(plan, FolderStore(out.parent), out.name, progress=progress)
    assert {call[1:] for call in seen} == {(plan.source_bytes, threading.current_thread())}
    done = [call[0] for call in seen]
    assert done == sorted(done)
    assert (done[0], done[-1]) == (0, plan.source_bytes)


async def test_the_legs_overlap_a_few_shards_apart_and_a_later_job_resumes(
    hub, sharded, tmp_path, out
):
    hub.publish("org/model", sharded)
    plan, held = await plan_for("org/model"), WatchedStore(out.parent, allowed=2)
    sources = sorted(path.name for path in sharded.glob("*.safetensors"))
    assert len(sources) > 6
    hub.sent.clear()
    job = asyncio.create_task(build_artifact(plan, held, out.name))
    await eventually(lambda: sources[5] in hub.sent and len(list(out.glob(".scratch/*/*"))) == 4)
    assert sorted(hub.sent) == sources[:6]  # two stored, two quantized, two downloaded
    await cancel(job)
    assert not held.scratch(out.name).exists()

    (out / ".scratch" / "killed").mkdir(parents=True)
    (out / held.stored[0]).write_bytes(b"cut short")
    hub.sent.clear()
    resumed = await build_artifact(plan, FolderStore(out.parent), out.name)
    assert sorted(hub.sent) == [sources[0], *sources[2:]]
    assert resumed == await build_artifact(plan, FolderStore(tmp_path), "unbroken")
    assert {path.name for path in out.iterdir()} == {*resumed.files, MANIFEST_NAME}


async def test_shards_of_another_plan_are_not_resumed(sharded, model, tmp_path, out):
    held = WatchedStore(out.parent, allowed=2)
    job = asyncio.create_task(build_artifact(await plan_for(sharded, "fp8"), held, out.name))
    await eventually(lambda: len(held.stored) == 4)
    await cancel(job)
    assert await quantize(sharded, out) == await quantize(sharded, tmp_path / "fresh")


async def test_cancelling_stops_every_thread_before_it_returns(model, out, monkeypatch):
    encode, calls, stops = NumpyKernel.encode, [], []
    make_writer = shards.ShardWriter.__init__

    def remember_stop(self, shard, factors, device, stop, advance):
        stops.append(stop)
        make_writer(self, shard, factors, device, stop, advance)

    def encode_once_stopped(*arguments):
        calls.append(threading.current_thread())
        stops[0].wait(30)
        return encode(*arguments)

    monkeypatch.setattr(shards.ShardWriter, "__init__", remember_stop)
    monkeypatch.setattr(NumpyKernel, "encode", encode_once_stopped)
    job = asyncio.create_task(quantize(model, out))
    await eventually(lambda: calls)
    await cancel(job)
    assert len(calls) == len(set(calls))  # no thread began a second block
    assert not any(thread.is_alive() for thread in calls)
    assert not list(out.iterdir())


@pytest.mark.parametrize("answered", [1, 2], ids=["downloading", "verifying"])
async def test_cancelling_does_not_wait_for_a_silent_hub(hub, model, out, monkeypatch, answered):
    monkeypatch.setattr("modelyard.services.quantizer.hub.SILENCE_SECONDS", None)
    hub.publish("org/model", model)
    hub.faults = [None] * answered + ["stall"]
    job = asyncio.create_task(quantize("org/model", out, verify=True))
    await eventually(lambda: not hub.faults)
    await cancel(job)
    assert (out / "model.safetensors").exists() == (answered == 2)
    assert not (out / MANIFEST_NAME).exists()
    assert not (out / ".scratch").exists()


async def test_weights_that_change_after_the_plan_are_not_stored_under_its_digest(model, out):
    plan = await plan_for(model)
    with edited_tensors(model) as tensors:
        tensors[Q_PROJ] *= 2
    with pytest.raises(TemporaryError, match="changed while it was being read"):
        await build_artifact(plan, FolderStore(out.parent), out.name)


@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "w4a16"])
async def test_the_sampled_error_is_near_that_of_the_whole_tensor(model, out, scheme):
    manifest, original, loaded = await quantize(model, out, scheme), load(model), load(out)
    logits_of(loaded)  # which decompresses it
    assert len(manifest.relative_errors) == 14
    for name, error in manifest.relative_errors.items():
        weight = original.get_parameter(name)
        true = (loaded.get_parameter(name) - weight).norm() / weight.norm()
        assert error == pytest.approx(true.item(), rel=0.2)


async def test_the_worst_tensor_is_named(model, out):
    with edited_tensors(model) as tensors:
        tensors[Q_PROJ][:, 0] = 3.0  # an outlier in each row coarsens the rest
    fidelity = (await quantize(model, out)).fidelity
    assert fidelity.worst_tensor == Q_PROJ
    assert fidelity.worst_relative_error > 2 * fidelity.mean_relative_error
    assert fidelity.kl is None


@pytest.mark.parametrize(
    ("architecture", "scheme"),
    [
        ("llama", "w8a8"),
        ("llama", "fp8"),
        ("llama", "w4a16"),
        ("gemma3_text", "w4a16"),
        ("mixtral", "w4a16"),
        ("gpt_neox", "w4a16"),
    ],
)
async def test_kl_and_agreement_are_those_of_stock_transformers(tiny, out, architecture, scheme):
    fidelity = (await quantize(tiny(architecture), out, scheme, verify=True)).fidelity
    ids = verify.passages((out / "tokenizer.json").read_bytes(), 512)
    with torch.no_grad():
        p, q = (load(folder)(ids).logits.log_softmax(-1) for folder in (tiny(architecture), out))
    kl = torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(-1).mean()
    agreement = (p.argmax(-1) == q.argmax(-1)).float().mean()
    assert fidelity.kl == pytest.approx(kl.item(), rel=0.05)
    assert fidelity.top1_agreement == pytest.approx(agreement.item(), abs=0.04)


async def test_w4a16_is_verified_unless_told_otherwise_and_can_be_later(model, tmp_path):
    plan, store = await plan_for(model, "w4a16"), FolderStore(tmp_path / "store")
    by_default = await build_artifact(plan, store, "default")
    unverified = await build_artifact(plan, store, "later", verify=False)
    assert by_default.fidelity.kl > 0
    assert unverified.fidelity.kl is None
    assert await ensure_verified(plan, store, "later", unverified) == by_default
    assert await read_manifest(store, "later") == by_default
    assert not store.scratch("later").exists()
