"""`doctor`, `adopt` and `manifest` on one machine. tests/cluster runs them on a cluster."""

import pytest
import yaml

from modelyard import Settings
from modelyard.doctor.examination import examine
from modelyard.schemas.stages import StagePaused
from modelyard.system.processes import free_port
from tests.records import after, deployed, pending
from tests.stack_process import Home
from tests.waiting import eventually

OTHER = "i0123456789ab"


@pytest.fixture
def home(yard, nats_server):
    return Home(yard.settings.home, nats_url=nats_server.url)


async def troubles(settings, services=("deleter", "quantizer")):
    findings = await examine(settings, services, None)
    return {each.check: (each.result, each.message) for each in findings if each.result != "ok"}


async def test_a_machine_with_no_stack_is_healthy_and_is_left_as_it_was(tmp_path):
    result = await Home(tmp_path / "home").run("doctor")
    assert "modelyard up" in result.stdout
    assert "Models are served by the predictor on" in result.stdout
    assert list(tmp_path.iterdir()) == []


async def test_profiles_that_take_turns_are_no_cap(yard):
    settings = yard.settings.model_copy(update={"light_defaults": True})
    assert settings.evaluations_take_turns
    findings = {each.check: each.message for each in await examine(settings, (), None)}
    assert findings["capacity"].endswith("max_services is unset.")


async def test_a_bus_that_is_away_fails_and_hides_no_other_trouble(tmp_path):
    url = f"nats://hush@127.0.0.1:{free_port()}"
    home = Home(tmp_path, nats_url=url, serving="kserve", kubeconfig=tmp_path / "absent")
    result = await home.run("doctor", "--json", status=1)
    failed = {each["check"]: each["message"] for each in result.json if each["result"] == "failed"}
    assert failed.keys() == {"bus", "store", "cluster"}
    assert ("s3_bucket" in failed["store"], "kubeconfig" in failed["cluster"]) == (True, True)
    assert "hush" not in result.stdout


@pytest.mark.parametrize("content", [b"", b"users:\n\t- token: hush", b"\xff\xfe\x00"])
async def test_a_broken_kubeconfig_is_a_sentence_that_quotes_none_of_it(tmp_path, content):
    (tmp_path / "config").write_bytes(content)
    settings = Settings(home=tmp_path, serving="kserve", kubeconfig=tmp_path / "config")
    result, message = (await troubles(settings))["cluster"]
    assert (result, "empty or malformed" in message, "hush" in message) == ("failed", True, False)


async def test_silent_services_and_blocked_submissions_are_named(yard):
    blocked = StagePaused(
        generation=1, stage="quantize", state="waiting", note="Fix it.", blocked=True
    )
    await yard.state.records.create(after(pending("a"), blocked))
    await yard.start("deleter")
    await yard.drained()
    found = await troubles(yard.settings)
    assert found.keys() == {"bus: sync", "services", "submissions"}
    assert "No answer from: quantizer." in found["services"][1]
    assert found["submissions"] == ("failed", "Blocked: a (quantize). Fix it.")


async def test_a_judge_that_is_not_there_fails(tmp_path):
    settings = Settings(home=tmp_path, evaluations=("score",), judge_model=str(tmp_path))
    assert (await troubles(settings))["model: judge"][0] == "failed"


async def test_leftovers_are_listed_and_stay_until_they_are_adopted(yard, home):
    theirs, stray = (yard.settings.home / "artifacts" / name / "abc-0" for name in (OTHER, "notes"))
    for folder in (theirs, stray):
        folder.mkdir(parents=True)
    await yard.start("deleter", orphan_grace_seconds=0, sweep_seconds=0.1)
    assert f"modelyard adopt {OTHER}" in (await troubles(yard.settings))["leftovers"][1]
    assert OTHER in (await home.run("adopt", "notes", "--yes", status=1)).stderr
    assert "1 artifact" in (await home.run("adopt", OTHER, status=1)).stdout
    assert theirs.exists()
    assert (await home.run("adopt", OTHER, "--yes", "--json")).json["artifacts"] == ["abc-0"]
    await eventually(lambda: not theirs.exists())
    assert stray.exists()


async def test_the_dry_run_prints_the_manifest_of_a_quantized_submission(yard, home):
    await yard.state.records.create(deployed("org-m_v1"))
    await yard.state.records.create(pending("early"))
    printed = await home.run("-s", "vllm_image=mine:1", "manifest", "org-m_v1")
    manifest = yaml.safe_load(printed.stdout)
    assert manifest["metadata"]["name"] == "org-m-v1"
    assert manifest["spec"]["predictor"]["containers"][0]["image"] == "mine:1"
    assert "Wait until it is quantized" in (await home.run("manifest", "early", status=1)).stderr
