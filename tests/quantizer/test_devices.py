"""Merging and verifying on the chosen device, and sharing a GPU with served models."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from modelyard.errors import BusyError, TemporaryError
from modelyard.schemas.artifact import MANIFEST_NAME
from modelyard.services.quantizer import build, devices, torch_kernel, verify, widening
from modelyard.services.quantizer.build import build_artifact
from modelyard.services.quantizer.checkpoint import read_tensors
from modelyard.services.quantizer.sources import open_folder
from modelyard.stores.folder import FolderStore
from tests.quantizer.checkpoints import Q_PROJ, needs_gpu, plan_for, quantize, tensors_of

GPU = "cpu:0"


@pytest.fixture
def gpu(monkeypatch):
    """A GPU's code path, run on the CPU under another name. The list holds its free and total."""
    memory = [10**9, 2 * 10**9]

    def pick(*arguments, **options):
        return devices.pick_device(*arguments, **options).replace("cuda", GPU)

    monkeypatch.setattr(devices, "_has_gpu", lambda: True)
    monkeypatch.setattr(build, "pick_device", pick)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: memory)
    return memory


async def built(model, out, scheme="w4a16", **options):
    plan = await plan_for(model, scheme)
    return await build_artifact(plan, FolderStore(out.parent), out.name, **options)


async def test_auto_takes_the_gpu_to_merge_and_verify_but_not_for_plain_rounding(
    gpu, model, adapter, tmp_path
):
    assert (await built(model, tmp_path / "a")).devices == {"round": "cpu", "verify": GPU}
    assert (await built(model, tmp_path / "b", "fp8", device="cuda")).devices == {"round": GPU}
    on_gpu = await built(adapter, tmp_path / "c")
    on_cpu = await built(adapter, tmp_path / "d", device="cpu")
    assert on_gpu.devices == dict.fromkeys(["merge", "round", "verify"], GPU)
    assert on_cpu.devices == dict.fromkeys(["merge", "round", "verify"], "cpu")
    assert on_gpu.files == on_cpu.files
    assert on_gpu.fidelity.kl == pytest.approx(on_cpu.fidelity.kl)


async def test_a_gpu_too_full_to_verify_is_named_with_its_sizes_and_the_shards_are_kept(
    gpu, model, out
):
    gpu[0] = 2 * 10**6
    with pytest.raises(BusyError, match=r"about 5 MB, and 2 MB of its 2,000 MB.*--device cpu"):
        await built(model, out)
    assert not (out / MANIFEST_NAME).exists()
    written = (out / "model.safetensors").stat().st_mtime_ns
    assert (await built(model, out, device="cpu")).fidelity.kl > 0
    assert (out / "model.safetensors").stat().st_mtime_ns == written


async def test_a_merge_is_not_resumed_on_another_device(gpu, adapter, out):
    gpu[0] = 0
    with pytest.raises(BusyError):
        await built(adapter, out)
    written = (out / "model.safetensors").stat().st_mtime_ns
    await built(adapter, out, device="cpu")
    assert (out / "model.safetensors").stat().st_mtime_ns > written


@pytest.mark.parametrize("step", [(torch_kernel, "merged"), (widening, "dequantize")])
async def test_running_out_of_gpu_memory_midway_is_not_blamed_on_the_model(
    gpu, adapter, out, monkeypatch, step
):
    def overflow(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 32.00 MiB.")

    monkeypatch.setattr(*step, overflow)
    with pytest.raises(TemporaryError, match=r"no room.*32\.00 MiB\. Free some"):
        await built(adapter, out)


class Arithmetic(TorchDispatchMode):
    """Notes the devices of the inputs of everything but moves and views."""

    def __init__(self):
        super().__init__()
        self.devices = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and operator is not torch.ops.aten._to_copy.default:
            self.devices |= {each.device.type for each in args if isinstance(each, torch.Tensor)}
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "w4a16"])
async def test_merging_and_decoding_leave_no_arithmetic_on_the_cpu(
    adapter, out, monkeypatch, scheme
):
    await quantize(adapter, out, scheme)
    written, watch = await read_tensors(open_folder(str(out))), Arithmetic()

    async def watched(work):
        with watch:
            return work()

    monkeypatch.setattr(widening, "off_loop", watched)
    for weight in (await plan_for(adapter, scheme)).weights:
        original = await widening.read_original(weight, "meta")
        decoded = await widening.read_written(weight, written, "meta")
        assert original.shape == decoded.shape == weight.stored.shape
    assert watch.devices == {"meta"}


async def test_a_weight_is_the_same_whether_widened_whole_or_in_blocks(adapter, out, monkeypatch):
    await quantize(adapter, out, "w4a16")
    written, plan = await read_tensors(open_folder(str(out))), await plan_for(adapter, "w4a16")
    [weight] = [weight for weight in plan.weights if weight.name == Q_PROJ]

    async def both():
        original = await widening.read_original(weight, "cpu")
        return original, await widening.read_written(weight, written, "cpu")

    whole = await both()
    monkeypatch.setattr(widening, "block_elements", lambda _: 48 * 128)
    torch.testing.assert_close(await both(), whole, rtol=2**-7, atol=0)


async def test_verifying_holds_one_layer_and_one_model_at_a_time(model, out, monkeypatch):
    load, models, held = verify._Streamed._load, set(), []

    def counting(self, weights):
        load(self, weights)
        models.add(self._model)
        held.append(sum(not p.is_meta for each in models for p in each.parameters()))

    monkeypatch.setattr(verify._Streamed, "_load", counting)
    await quantize(model, out, verify=True)
    assert held == [3, 3 + 9, 3 + 9] * 2  # the embedding, the last norm and the head; a layer


@needs_gpu
async def test_a_merge_on_a_gpu_differs_from_the_cpus_in_a_few_last_bits(adapter, tmp_path):
    torch.set_float32_matmul_precision("high")  # TF32, as some images set it
    for device in ("cpu", "cuda"):
        await built(adapter, tmp_path / device, "none", device=device)
    cpu, gpu = tensors_of(tmp_path / "cpu"), tensors_of(tmp_path / "cuda")
    torch.testing.assert_close(gpu, cpu, rtol=2**-7, atol=1e-6)
    assert (gpu[Q_PROJ] != cpu[Q_PROJ]).float().mean() < 0.002


@needs_gpu
@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "w4a16"])
async def test_a_gpu_verifies_as_the_cpu_does_and_gives_its_memory_back(adapter, tmp_path, scheme):
    cpu = await built(adapter, tmp_path / "cpu", scheme, device="cpu", verify=True)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    gpu = await built(adapter, tmp_path / "gpu", scheme, verify=True)
    assert set(gpu.devices.values()) == {"cuda"}
    assert gpu.fidelity.kl == pytest.approx(cpu.fidelity.kl, rel=0.05)
    assert torch.cuda.memory_reserved() <= before
