import asyncio
import subprocess
import sys
import threading

import pytest
import torch

from modelyard import Settings
from modelyard.errors import BusyError, PermanentError
from modelyard.schemas.artifact import MANIFEST_NAME
from modelyard.services.quantizer import build as building
from modelyard.services.quantizer.build import build_artifact
from modelyard.services.quantizer.calibration import job
from modelyard.services.quantizer.calibration.walk import Walk
from modelyard.stores.folder import FolderStore
from modelyard.stores.opening import open_store
from tests.predictor.harness import NEEDS_A_GPU
from tests.quantizer.calibration.calibrated import SMALL, build, calibrate, kl, planned
from tests.quantizer.checkpoints import Q_PROJ, assert_same_tensors, edited_tensors, quantize
from tests.stores.s3_server import running_s3
from tests.tiny_models import build_adapter, build_model


class KilledError(BaseException):
    pass


class Dying:
    """A store whose user dies just before its so-manyth change."""

    def __init__(self, store, changes):
        self._store, self._left = store, changes

    def __getattr__(self, name):
        if name in ("move_in", "write", "remove"):
            self._left -= 1
            if self._left < 0:
                raise KilledError
        return getattr(self._store, name)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("small"), **SMALL)


@pytest.fixture(params=["folder", "s3"])
async def store(request, tmp_path):
    if request.param == "folder":
        yield FolderStore(tmp_path / "store")
        return
    with running_s3(tmp_path) as s3:
        settings = Settings(home=tmp_path, **s3.settings())
        s3.client.create_bucket(Bucket=settings.s3_bucket)
        async with open_store(settings, "mine") as opened:
            yield opened


async def resumed(plan, store, key):
    """The manifest, and what was being done at the first report of progress."""
    steps = []
    options = {"device": "cpu", "verify": False, "on_layer": lambda *step: steps.append(step[:2])}
    return await build_artifact(plan, store, key, **options), steps[:1]


async def test_a_job_killed_at_any_point_goes_on_from_its_last_layer_to_the_same_bytes(
    small, store
):
    plan, starts = await planned(small), []
    whole, _ = await resumed(plan, store, "whole")
    # Two changes store the text, and four each layer.
    for changes in (1, 4, 5, 12):
        with pytest.raises(KilledError):
            await resumed(plan, Dying(store, changes), key := f"after-{changes}")
        manifest, start = await resumed(plan, store, key)
        assert manifest == whole
        assert (await store.files(key)).keys() == {*whole.files, MANIFEST_NAME}
        assert not store.scratch(key).exists()
        starts.append(start)
    assert starts == [[(job.WRITING, 0)], [(job.CALIBRATING, 0)], [(job.CALIBRATING, 1)], []]


@pytest.mark.parametrize("lost", ["model-00001-of-00003.safetensors", job.streams_name(1)])
async def test_a_job_that_has_lost_a_file_starts_again(small, lost, tmp_path):
    plan, store = await planned(small), FolderStore(tmp_path)
    with pytest.raises(KilledError):
        await resumed(plan, Dying(store, 6), "broken")
    (tmp_path / "broken" / lost).unlink()
    assert await resumed(plan, store, "broken") == await resumed(plan, store, "whole")


async def test_the_seed_decides_the_bytes(small, tmp_path):
    one, other = [await calibrate(small, tmp_path / str(seed), seed=seed) for seed in (1, 2)]
    assert (one.calibration.seed, one.devices) == (1, {"calibrate": "cpu"})
    assert one.files != other.files


async def test_progress_counts_the_steps_of_writing_and_the_layers_on_the_event_loop(small, out):
    plan, steps, sizes = await planned(small), [], []

    def on_layer(*step):
        assert threading.current_thread() is threading.main_thread()
        steps.append(step)

    await build(plan, out, on_layer=on_layer, progress=lambda done, _: sizes.append(done))
    writing = [(job.WRITING, done, 15) for done in range(16)]
    assert steps == writing + [(job.CALIBRATING, done, 2) for done in range(3)]
    assert sizes == sorted(sizes)
    assert (sizes[0], sizes[-1]) == (0, plan.source_bytes)


async def test_cancelling_stops_the_writing_at_once(small, out):
    steps = []

    def cancel(*step):
        steps.append(step)
        task.cancel()

    task = asyncio.create_task(build(await planned(small), out, on_layer=cancel))
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (job.WRITING, 15, 15) not in steps
    assert not list(out.iterdir())


async def test_an_adapter_is_calibrated_as_the_model_that_it_merges_into(small, tmp_path, out):
    adapter = build_adapter(tmp_path / "adapter", small)
    await quantize(adapter, tmp_path / "merged", "none")
    manifest = await calibrate(adapter, out)
    await calibrate(tmp_path / "merged", tmp_path / "expected")
    assert_same_tensors(out, tmp_path / "expected")
    assert manifest.devices == {"merge": "cpu", "calibrate": "cpu"}


async def test_a_model_on_the_hub_is_downloaded_once(hub, sharded, tmp_path, out):
    hub.publish("org/model", sharded)
    plan = await planned("org/model")
    hub.sent.clear()
    manifest = await build(plan, out)
    assert sum(hub.sent.values()) == plan.source_bytes
    assert manifest.files == (await calibrate(sharded, tmp_path / "local")).files


async def test_all_layers_share_the_memory_of_one(tmp_path):
    held = []
    for layers in (1, 4):
        plan = await planned(build_model(tmp_path / str(layers), num_hidden_layers=layers))
        walk = Walk(plan, "cpu")
        walk.open(plan.weights)
        walk.begin(tmp_path, lambda *_: None)
        parameters = walk.model.model.parameters()
        held.append(sum({p.data_ptr(): p.nbytes for p in parameters if not p.is_meta}.values()))
    assert held[0] == held[1] > 0


async def test_a_weight_that_is_no_number_is_named(model, out):
    with edited_tensors(model) as tensors:
        tensors[Q_PROJ][3, 3] = torch.nan
    with pytest.raises(PermanentError, match=f"{Q_PROJ} .* holds NaN"):
        await calibrate(model, out)


async def test_activations_that_overflow_are_refused_with_a_way_out(model, out):
    with edited_tensors(model) as tensors:
        tensors["model.layers.0.input_layernorm.weight"] *= 1e30
    with pytest.raises(PermanentError, match=r"NaN or infinite.*turn calibrate off"):
        await calibrate(model, out)


async def test_a_layer_of_zeros_is_calibrated(model, out):
    with edited_tensors(model) as tensors:
        for name in ("input_layernorm", "mlp.up_proj"):
            tensors[f"model.layers.0.{name}.weight"].zero_()
        tensors["model.layers.1.post_attention_layernorm.weight"][::2] = 0
    await calibrate(model, out, "w8a8")
    assert kl(model, out) < 0.003


async def test_a_gpu_too_full_to_calibrate_is_named_before_any_work(small, out, monkeypatch):
    monkeypatch.setattr(building, "pick_device", lambda *_, **__: "cpu:0")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1000, 10**9))
    with pytest.raises(BusyError, match="calibrating this model needs about"):
        await calibrate(small, out)


def test_plain_rounding_does_not_import_torch(small, out):
    code = "import sys; sys.modules['torch'] = None; from modelyard.cli import main; main()"
    command = [sys.executable, "-c", code, "quantize", small, out, "--scheme", "w8a8"]
    subprocess.run(command, check=True, capture_output=True)


@NEEDS_A_GPU
@pytest.mark.parametrize("scheme", ["w4a16", "w8a8"])
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "mixtral"])
async def test_a_gpu_calibrates_as_well_as_the_cpu(tiny, architecture, scheme, tmp_path):
    plan = await planned(model := tiny(architecture), scheme)
    for device in ("cpu", "cuda"):
        manifest = await build(plan, tmp_path / device, device=device)
        assert manifest.devices == {"calibrate": device}
    assert kl(model, tmp_path / "cuda") < 1.3 * kl(model, tmp_path / "cpu")
