"""Asking for calibration: in a plan, in the command, on the bus and in an export."""

import json
import shutil
from importlib import resources

import pytest

from modelyard.cli.record_view import _rows
from modelyard.errors import PermanentError, TemporaryError
from modelyard.schemas.artifact import MANIFEST_NAME
from modelyard.schemas.calibration import CalibrationData, Chat
from modelyard.services.quantizer import calibrating, making, steps
from modelyard.services.quantizer.calibrating import Calibration
from modelyard.services.quantizer.calibration import CALIBRATING, METHOD, WRITING
from tests.client.exporting.exports import card_of, exported, folder_of, refused, stored
from tests.gateway.harness import Site
from tests.quantizer.checkpoints import json_of, plan_for, quantize
from tests.quantizer.test_command import run
from tests.tiny_models import build_adapter

MEASURED = resources.files(calibrating.__package__).joinpath("verify_text.txt").read_text()


def on(*rows):
    return Calibration(data=CalibrationData.of(list(rows)))


def weights_in(folder):
    return [file.read_bytes() for file in sorted(folder.glob("*.safetensors"))]


@pytest.fixture
def prose(tmp_path):
    """Enough that the model need write none."""
    (tmp_path / "prose.txt").write_text(" ".join(f"the {number}" for number in range(20_000)))
    return tmp_path / "prose.txt"


async def test_the_method_the_seed_and_the_data_are_each_in_the_digest(tiny_llama, monkeypatch):
    ways = [None, Calibration(), Calibration(seed=1), on("a"), on("b"), on("a")]
    digests = [(await plan_for(tiny_llama, calibration=way)).digest for way in ways]
    assert (len(set(digests)), digests[3]) == (5, digests[5])
    monkeypatch.setattr(calibrating, "METHOD", "another")
    assert (await plan_for(tiny_llama)).digest == digests[0]
    assert (await plan_for(tiny_llama, calibration=Calibration())).digest not in digests


async def test_the_text_that_verify_measures_on_is_never_calibrated_on(tiny_llama):
    first, *others = MEASURED.split("\n\n\n")
    chat = Chat(messages=[{"role": "user", "content": f"Read: {first[200:300].upper()}"}])
    plan = await plan_for(tiny_llama, calibration=on(chat, *others, "My own."))
    assert (plan.calibration.conversations, plan.calibration.texts) == ([], ["My own."])
    assert "the text that verify measures on" in plan.notes[-1]
    with pytest.raises(PermanentError, match="All of the calibration data quotes"):
        await plan_for(tiny_llama, calibration=on(MEASURED))


async def test_a_model_of_which_nothing_is_rounded_is_not_called_calibrated(tiny_llama, out):
    await quantize(tiny_llama, out)
    plan = await plan_for(out, calibration=Calibration())
    assert (plan.calibration, plan.digest) == (None, (await plan_for(out)).digest)
    assert "nothing to calibrate" in plan.notes[-1]


def test_the_command_offers_calibration_for_a_poor_artifact_and_shows_its_layers(
    tiny_llama, tmp_path, prose, monkeypatch
):
    assert "--calibrate" not in run(tiny_llama, tmp_path / "a", "--scheme=w8a8", "--verify").stdout
    monkeypatch.setenv("MODELYARD_MAX_KL", "1e-12")
    assert "With --calibrate" in run(tiny_llama, tmp_path / "a", "--scheme=w8a8").stdout
    done = run(tiny_llama, tmp_path / "b", "--scheme=w4a16", "--calibration-data", prose)
    how = json_of(tmp_path / "b" / MANIFEST_NAME)["calibration"]
    assert f"It is calibrated on the data {how['data'][:19]} ({METHOD}, seed 0)." in done.stdout
    assert "--calibrate" not in done.stdout
    assert "calibrating, 2 of 2 layers" in done.stderr


def test_the_command_refuses_the_gpus_default_scheme_only_if_calibration_is_asked_for(
    tiny_llama, out, monkeypatch
):
    monkeypatch.setenv("MODELYARD_COMPUTE_CAPABILITY", "9.0")
    monkeypatch.setenv("MODELYARD_CALIBRATE", "true")
    with pytest.raises(PermanentError, match=r"GPU makes fp8 the default.*only w4a16 and w8a8"):
        run(tiny_llama, out, "--calibrate")
    assert run(tiny_llama, out, "--no-calibrate", "--calibration-data", "a.txt").exit_code == 2
    assert "calibration" not in json.loads(run(tiny_llama, out, "--json").stdout)


async def test_an_operators_default_calibrates_what_can_be_and_has_not_opted_out(
    yard, tiny_llama, tmp_path
):
    await yard.start("quantizer", calibrate=True, compute_capability=9.0, verify=False)
    fp8 = await stored(yard, tiny_llama)
    asked = await stored(yard, tiny_llama, calibrate=True)
    plain = await stored(yard, tiny_llama, scheme="w8a8", calibrate=False)
    usual = await stored(yard, tiny_llama, scheme="w8a8")
    assert [r.artifact.kind for r in (fp8, plain, usual)] == ["fp8", "w8a8", "calibrated w8a8"]
    assert asked.error.code == "cannot_calibrate"
    assert plain.artifact.digest == (await plan_for(tiny_llama)).digest
    assert "calibration" not in plain.as_json()["artifact"]
    words = f"calibrated on text that the model wrote ({METHOD}, seed 0)"
    assert ("", words) in list(_rows(usual))
    await exported(yard.settings, usual, tmp_path / "same")
    assert f"w8a8, {words}" in card_of(tmp_path / "same")
    assert weights_in(tmp_path / "same") == weights_in(folder_of(usual.artifact))
    await exported(yard.settings, usual, tmp_path / "plain", calibrate=False)
    assert weights_in(tmp_path / "plain") == weights_in(folder_of(plain.artifact))
    assert "as calibrated w8a8. Here it is w8a8" in card_of(tmp_path / "plain")
    message = await refused(yard.settings, fp8, tmp_path / "new" / "out", calibrate=True)
    assert "fp8 cannot be calibrated" in message


async def test_a_redeploy_keeps_its_weights_when_the_operators_default_changes(yard, tiny_llama):
    quantizer = await yard.start("quantizer", verify=False)
    before = await stored(yard, tiny_llama, scheme="w8a8")
    await quantizer.stop()
    await yard.start("deleter")
    await yard.client.teardown(name := before.submission_id, wait=True)
    await yard.start("quantizer", calibrate=True, verify=False)
    await yard.client.redeploy(name)
    after = await yard.until(name, lambda record: record.artifact)
    assert after.artifact.digest == before.artifact.digest


async def test_a_failure_for_fidelity_offers_calibration_only_where_it_can_help(yard, tiny_llama):
    await yard.start("quantizer", verify=True, max_kl=1e-12)
    errors = [(await stored(yard, tiny_llama, scheme=each)).error for each in ("w4a16", "fp8")]
    assert {error.code for error in errors} == {"fidelity_too_low"}
    assert ["--calibrate" in error.message for error in errors] == [True, False]


async def test_data_outlasts_its_file_a_restart_and_a_teardown(yard, model, prose):
    await Site(yard).start_intake()
    first = await yard.client.submit(model, scheme="w4a16", calibration_data=prose)
    name, digest = first.submission_id, first.submission.calibration_data
    prose.unlink()
    await yard.start_all("quantizer", "deleter", verify=False)
    first = await yard.until(name, lambda record: record.stage != "quantize")
    assert first.artifact.calibration.data == digest
    assert any("of the calibration data's" in line for line in await yard.log(name))
    await yard.client.teardown(name, wait=True)
    await yard.client.redeploy(name)
    again = (await yard.until(name, lambda record: record.stage != "quantize")).artifact
    assert (again.digest, again.reused) == (first.artifact.digest, False)

    named = await stored(yard, model, calibration_data=digest, developer_uid="bob")
    assert named.error.code == "no_calibration_data"
    shutil.rmtree(model)
    await yard.client.resubmit(name, submission_id="kept", generation_params={"top_k": 3})
    assert (await yard.until("kept", lambda r: r.stage != "quantize")).artifact.key == again.key
    await yard.client.resubmit(name, submission_id="plain", calibrate=False)
    failed = await yard.until("plain", lambda record: record.status == "failed")
    assert "another calibrate cannot be made" in failed.error.message


async def test_an_attached_adapter_shares_the_calibrated_base_and_exports_calibrated(
    yard, model, prose, tmp_path
):
    await yard.state.router.announce("http://127.0.0.1:9")
    await yard.start("quantizer", verify=False)
    fields = {"scheme": "w4a16", "calibration_data": prose}
    base = await stored(yard, model, **fields)
    lora = await stored(yard, build_adapter(tmp_path / "lora", model), **fields)
    assert (lora.adapter.base.key, lora.adapter.base.reused) == (base.artifact.key, True)
    assert lora.artifact.calibration == base.artifact.calibration is not None
    settings = yard.settings.model_copy(update={"verify": False})
    assert (await exported(settings, lora, tmp_path / "out", calibration_data=prose)).calibrated
    assert "attached to its base as calibrated w4a16" in card_of(tmp_path / "out")


async def test_deaths_are_forgiven_for_a_new_layer_and_not_for_one_that_was_reached(
    yard, tiny_llama, monkeypatch
):
    await Site(yard).start_intake()
    name = (await yard.client.submit(tiny_llama, scheme="w8a8", calibrate=True)).submission_id
    reports = iter([(CALIBRATING, 1), (CALIBRATING, 2), (WRITING, 5), (CALIBRATING, 2)])

    async def dying(_plan, _store, key, *, on_layer, **_):
        doing, done = next(reports, (CALIBRATING, 2))
        on_layer(doing, done, 9)
        if doing == CALIBRATING:
            await yard.until(
                name, lambda record: record.ledger.saved.get("quantize") == {key: done}
            )
        raise TemporaryError("died", "It died.")

    monkeypatch.setattr(making, "build_artifact", dying)
    await yard.start("quantizer", max_attempts=3)
    record = await yard.until(name, lambda record: record.status == "failed")
    assert record.run_of("quantize").attempts == 1 + 3


def test_the_time_left_follows_the_pace_since_the_layer_that_was_resumed(monkeypatch):
    said, times = [], iter([0, 500, 530, 740])
    clock = steps.StepClock(lambda step: said.append(step.describe()))
    monkeypatch.setattr(steps.time, "monotonic", lambda: next(times))
    for report in [(WRITING, 0, 5), *((CALIBRATING, done, 30) for done in (20, 21, 28))]:
        clock(*report)
    monkeypatch.undo()
    assert said[1:] == [
        "calibrating, 20 of 30 layers",
        "calibrating, 21 of 30 layers, about 4 min left",
        "calibrating, 28 of 30 layers, about 60 s left",
    ]
