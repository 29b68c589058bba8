"""The main job on real weights, from a built wheel, outside the checkout."""

import shutil
import subprocess
import sys

from tests.sources import ROOT, copy_sources
from tests.stack_process import Home


def install_wheel(folder):
    copy = copy_sources(folder / "copy")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", folder / "site", copy], check=True)
    shutil.rmtree(copy)
    return folder / "site"


async def test_run_deploys_a_real_model_and_leaves_no_process(tmp_path, nats_program):
    site = install_wheel(tmp_path)
    packaged = {path.relative_to(site / "modelyard") for path in (site / "modelyard").rglob("*.*")}
    written = {
        path.relative_to(ROOT)
        for folder in ("services", "schemas")
        for path in (ROOT / folder).rglob("*.*")
        if "__pycache__" not in path.parts
    }
    assert written <= packaged

    home = Home(tmp_path / "home")
    home.environment["PYTHONPATH"] = str(site)
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    result = await home.run("run", model, "--set", "temperature=0", "--json", cwd=tmp_path)
    record = result.json
    assert "Models are served by the predictor on" in result.stderr
    assert f"the predictor on {record['service']['device']}\n" in result.stderr
    assert (record["status"], record["artifact"]["scheme"]) == ("deployed", "w8a8")
    assert [run["name"] for run in record["stages"] if run["seconds"]] == [
        "quantize",
        "deploy",
        "check",
    ]
    assert (len(record["model_revision"]), len(record["stress"]["percentiles"])) == (40, 12)
    assert {"assistant", "AI", "help", "model"} & set(record["sample_reply"].split())
    assert home.processes() == []
