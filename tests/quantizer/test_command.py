"""`modelyard quantize`, as a user runs it."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from modelyard.cli import app
from modelyard.client.submissions import make_submission, make_sweep
from modelyard.errors import PermanentError, TemporaryError
from modelyard.schemas.artifact import MANIFEST_NAME
from tests.artifacts import flip_a_bit
from tests.quantizer.checkpoints import Q_PROJ, edited_tensors
from tests.tiny_models import build_adapter


def run(*arguments):
    return CliRunner().invoke(app, ["quantize", *map(str, arguments)], catch_exceptions=False)


def test_a_common_model_needs_neither_torch_nor_transformers(model, tmp_path):
    command = [sys.executable, "-X", "importtime", "-c", "from modelyard.cli import main; main()"]
    arguments = ["quantize", "model", "new/out", "--scheme", "w8a8", "--json"]
    done = subprocess.run(
        [*command, *arguments], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    result = json.loads(done.stdout)
    assert (result["scheme"], result["path"]) == ("w8a8", str(tmp_path / "new" / "out"))
    assert {path.name for path in (tmp_path / "new/out").iterdir()} == {
        *result["files"],
        MANIFEST_NAME,
    }
    assert result["devices"] == {"round": "cpu"}
    assert "Quantized 0.9 of 0.9 MB" in done.stderr
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "transformers", "aiohttp"}


def test_the_default_scheme_follows_the_serving_hardware(model, out, monkeypatch):
    monkeypatch.setenv("MODELYARD_COMPUTE_CAPABILITY", "9.0")
    summary = run(model, out).stdout
    assert "as fp8" in summary
    assert "Rounded the weights on cpu." in summary
    assert "at worst, in model.layers." in summary


def test_a_refused_model_leaves_nothing_behind(model, tmp_path):
    with edited_tensors(model) as tensors:
        tensors[Q_PROJ][0, 0] = float("nan")
    (tmp_path / "empty").mkdir()
    for out in (tmp_path / "empty", tmp_path / "empty" / "new" / "out"):
        with pytest.raises(PermanentError, match="NaN"):
            run(model, out)
        assert not list((tmp_path / "empty").iterdir())


def test_files_that_are_there_are_never_overwritten(model, out):
    run(model, out)
    for folder in (model, out):
        before = {path: path.read_bytes() for path in folder.iterdir()}
        with pytest.raises(PermanentError, match="already holds other files"):
            run(model, folder, "--scheme", "fp8")
        assert {path: path.read_bytes() for path in folder.iterdir()} == before
    with pytest.raises(PermanentError, match="Not a directory"):
        run(model, model / "config.json")
    flip_a_bit(out / "model.safetensors")
    with pytest.raises(PermanentError, match=r"is damaged: model\.safetensors"):
        run(model, out)


def test_running_again_reuses_the_artifact_and_can_verify_it(model, out):
    run(model, out)
    written = (out / "model.safetensors").stat().st_mtime_ns
    assert "Against the original: KL" in run(model, out, "--verify").stdout
    assert (out / "model.safetensors").stat().st_mtime_ns == written


def test_an_interrupted_download_goes_on_from_its_finished_shards(hub, sharded, out):
    commit, names = hub.publish("org/model", sharded), sorted(sharded.glob("*.safetensors"))
    hub.faults = [None] * (len(names) + 6) + [503] * 5
    with pytest.raises(TemporaryError):
        run("org/model", out)
    hub.sent.clear()
    assert json.loads(run("org/model", out, "--json").stdout)["revision"] == commit
    assert names[0].name not in hub.sent
    assert not list(out.glob(".*"))


def test_base_model_may_be_a_relative_folder(model, tmp_path, out, monkeypatch):
    lora = build_adapter(tmp_path / "lora", model)
    moved = model.rename(tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    assert "Merged" in run(lora, out, "--base-model", "moved").stdout
    (lora / "it.yaml").write_text("model_repo: org/lora\nbase_model: ../moved")
    assert make_submission(lora / "it.yaml", {}).base_model == str(moved)
    assert make_submission("org/lora", {"base_model": "moved"}).base_model == str(moved)
    sweep = make_sweep("org/lora", {"sweep": {"base_model": ["moved", "org/base"]}})
    assert [member.base_model for member in sweep.members()] == [str(moved), "org/base"]
