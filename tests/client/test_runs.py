"""Which checkpoints a training run's folder has, and when a watch takes one."""

import os
import shutil
import zipfile

import pytest

from modelyard.client import watching
from modelyard.client.candidates import check_candidates
from modelyard.client.naming import of_model
from modelyard.client.runs import read_run
from modelyard.errors import PermanentError
from modelyard.schemas.ids import id_stem, is_submission_id
from tests.client.runs import (
    cut_short,
    save_adapter,
    save_checkpoint,
    save_run,
    save_state,
    save_whole,
)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "pirate"


def stems(model, **fields):
    return [each.id_stem for each in of_model(model, fields, evaluate=False)]


def test_checkpoints_come_in_step_order_and_the_final_model_last(run):
    save_adapter(save_run(run, 1000, 20, 300))
    save_adapter(run / "checkpoint-300" / "ref")
    save_adapter(run / "checkpoints" / "checkpoint-400" / "adapter_model")
    for name in ("epoch-10", "epoch-9"):
        save_whole(run / name)
    (run / "runs" / "tensorboard").mkdir(parents=True)
    numbered = ["pirate-20", "pirate-300", "pirate-400", "pirate-1000"]
    assert stems(run) == [*numbered, "pirate-epoch-9", "pirate-epoch-10", "pirate"]
    assert stems(run / "checkpoint-300") == ["pirate-300"]
    assert of_model(run / "epoch-9", {}, evaluate=False)[0].training is None


def test_a_final_model_that_is_a_copy_of_a_checkpoint_is_left_out(run, caplog):
    caplog.set_level("INFO", "modelyard.client")
    shutil.copytree(save_run(run, 1, 2) / "checkpoint-1", run, dirs_exist_ok=True)
    assert stems(run) == ["pirate-1", "pirate-2"]
    assert "has the weights of checkpoint-1" in caplog.text


def test_an_adapters_base_is_no_candidate(run):
    save_adapter(run / "checkpoint-5", base=save_whole(run / "base"))
    assert stems(run) == ["pirate-5"]
    save_adapter(run / "checkpoint-5", base=save_whole(run))
    assert stems(run, base_model=run / "base") == ["pirate-5"]
    alone = save_adapter(run.parent / "lora", base=save_whole(run.parent / "lora" / "base"))
    assert read_run(alone).is_one_model


def test_unfinished_checkpoints_are_left_out_and_named(run, caplog):
    save_run(run, 1, 2)
    cut_short(run / "checkpoint-2" / "adapter_model.safetensors")
    save_adapter(run / "tmp-checkpoint-3")
    (save_whole(run / "checkpoint-4") / "model-2-of-2.safetensors").unlink()
    (save_whole(run / "checkpoint-5") / "model.safetensors.index.json").unlink()
    (save_adapter(run / "checkpoint-6") / "adapter_config.json").write_text('{"r"')
    for step in (7, 8):
        (save_adapter(folder := run / f"checkpoint-{step}") / "adapter_model.safetensors").unlink()
        with zipfile.ZipFile(folder / "adapter_model.bin", "w") as archive:
            archive.writestr("data.pkl", "weights")
    cut_short(run / "checkpoint-8" / "adapter_model.bin")
    assert stems(run) == ["pirate-1", "pirate-7"]
    said = "\n".join(record.getMessage() for record in caplog.records)
    assert said.count("Left out") == 6
    assert "checkpoint-4, since model-2-of-2.safetensors is missing" in said


@pytest.mark.parametrize(
    ("history", "loss"),
    [
        ('[{"step": 20, "eval_loss": 2.0}, {"step": 30, "eval_loss": 1.5}]', 1.5),
        ('[{"step": 20, "eval_loss": 2.0}, {"step": 30, "loss": 1.5}]', None),
        ('[{"step": 30, "eval_loss": NaN}]', None),
        ('[{"step": 30, "eval_loss": Infinity}]', None),
        ('[null, {"step": 30, "eval_loss": "low"}]', None),
        ('[{"step": 30, "eval_loss": 1.5}', None),
        ("7", None),
    ],
)
def test_eval_loss_is_that_of_the_checkpoints_own_step_or_none(run, history, loss, caplog):
    folder = save_adapter(run / "checkpoint-30")
    state = f'{{"global_step": 30,\r\n"log_history": {history}}}'
    (folder / "trainer_state.json").write_text(state, "utf-8-sig")
    training = read_run(run).training_of(folder)
    assert (training.run, training.step, training.eval_loss) == ("pirate", 30, loss)
    assert ("is damaged" in caplog.text) == history.endswith("}")


def test_a_long_run_name_is_shortened_and_the_step_is_not():
    long = [id_stem("/r/checkpoint-1", f"{'sft-' * 30}{n}", 10**12) for n in (1, 2)]
    assert all(stem.endswith(f"-{10**12}") and is_submission_id(f"{stem}_v1") for stem in long)
    assert (len(long[0]), len({*long})) == (29, 2)


@pytest.mark.parametrize(
    ("candidate", "fields", "said"),
    [
        ("runs/pirat", {}, "no folder runs/pirat. Did you mean pirate?"),
        ("./runs/absent", {}, "There is no folder"),
        ("runs/empty", {}, "holds no model and no checkpoint"),
        ("runs/begun", {}, "In checkpoint-1, it has no weights"),
        ("runs/pirate", {"revision": "main"}, "has no revisions"),
        ("runs/pirate", {"sweep": {"top_k": list(range(1, 51))}}, "150 candidates"),
        ("some_v1", {"shceme": "fp8"}, "shceme"),
        ("some_v1", {"model_repo": "org/a"}, "comes from each candidate"),
    ],
)
def test_a_mistake_is_found_with_no_stack(tmp_path, monkeypatch, candidate, fields, said):
    save_run(tmp_path / "runs" / "pirate", 1, 2, 3)
    for name in ("empty", "begun/checkpoint-1"):
        (tmp_path / "runs" / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    check_candidates(["runs/pirate", "org/model", "some_v1", "runs/pirat@main"], {})
    with pytest.raises(PermanentError) as raised:
        check_candidates([candidate], fields)
    assert said in raised.value.message


def taken(watch):
    return [each.folder.name for each in watch.look()[0]]


def test_a_watch_takes_a_checkpoint_once_its_state_is_written_and_again_if_overwritten(run):
    watch = watching._Watch(run, None)
    folder = save_whole(run / "checkpoint-5")
    assert taken(watch) == []
    (folder / "trainer_state.json").write_text('{"global_step"')
    assert taken(watch) == []
    save_state(folder, 5)
    assert (taken(watch), taken(watch)) == (["checkpoint-5"], [])

    os.utime(folder / "trainer_state.json", (1, 1))
    save_whole(folder)
    assert taken(watch) == []
    save_state(folder, 5)
    assert taken(watch) == ["checkpoint-5"]


def test_a_watch_takes_a_quiet_model_with_no_state_and_ends_by_the_latest_state(run, monkeypatch):
    monkeypatch.setattr(watching, "QUIET_SECONDS", 0)
    watch = watching._Watch(run, None)
    of_the_earlier_run = save_checkpoint(run, 9, max_steps=9)
    os.utime(of_the_earlier_run / "trainer_state.json", (1, 1))
    save_checkpoint(run, 1, max_steps=9)
    save_adapter(run / "best")
    ready, is_over = watch.look()
    assert (len(ready), is_over) == (3, False)
    stopped_early = {"TrainerControl": {"args": {"should_training_stop": True}}}
    os.utime(run / "checkpoint-1" / "trainer_state.json", (2, 2))
    save_checkpoint(run, 2, max_steps=9, stateful_callbacks=stopped_early)
    assert watch.look()[1]
