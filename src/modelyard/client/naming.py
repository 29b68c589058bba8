"""Turns what a user names as a candidate into the submissions that it stands for."""

# os.path, because pathlib raises for a name that is too long.
# ruff: noqa: PTH112

import logging
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from modelyard.client.runs import Run, read_run
from modelyard.client.saved import stamp_of, weight_files
from modelyard.client.submissions import (
    Model,
    fields_of,
    has_changed,
    is_sweep,
    local_folders,
    make_submission,
    make_sweep,
    taken_over,
    to_resubmit,
)
from modelyard.errors import PermanentError
from modelyard.schemas.events import SubmissionCreated
from modelyard.schemas.mistakes import did_you_mean
from modelyard.schemas.record import Record
from modelyard.schemas.resubmission import why_folder_is_needed
from modelyard.schemas.source import is_folder
from modelyard.schemas.submission import Submission
from modelyard.system.folders import visible_paths

log = logging.getLogger(__name__)

_NOT_SETTINGS = ("model_repo", "sweep_id", "training", "stamp", "resubmits")


def check_fields(fields: Mapping[str, Any]) -> None:
    if fixed := next((name for name in _NOT_SETTINGS if name in fields), None):
        raise _bad(f"{fixed} comes from each candidate, and cannot be set for all. Leave it out.")
    variants("any/model", fields)


def variants(model: Model, fields: Mapping[str, Any]) -> list[Submission]:
    """One submission, or a sweep's."""
    if is_sweep(model, fields):
        return [member.submission for member in make_sweep(model, fields).members()]
    return [make_submission(model, fields)]


def run_of(model: Model, fields: Mapping[str, Any]) -> Run | None:
    """None for a model that is no folder."""
    first, *others = variants(model, fields)
    for submission in (first, *others):
        for field in sorted(local_folders(submission)):
            if not os.path.isdir(folder := getattr(submission, field)):
                raise _no_folder(folder, "Give the folder of a model or of a training run.")
    if is_folder(name := first.model_repo):
        if any(submission.revision for submission in (first, *others)):
            raise _bad(f"{name} is a folder, which has no revisions. Leave revision out.")
        return read_run(Path(name), first.base_model)
    owner, slash, _ = name.partition("/")
    if slash and os.path.isdir(owner) and name == model and "@" not in name:
        raise _no_folder(name, f"For the Hub's model of that name, write {name}@main.")
    return None


def require_checkpoints(run: Run) -> None:
    if run.checkpoints:
        return
    if not run.left_out:
        raise _bad(
            f"{run.folder} holds no model and no checkpoint. Give the trainer's output_dir, or a "
            "folder that save_pretrained wrote."
        )
    folder, why = next(iter(run.left_out.items()))
    raise _bad(
        f"{run.folder} has no complete checkpoint. In {folder.name}, {why}. Try again once one "
        "is saved."
    )


def require_run(model: Model, fields: Mapping[str, Any]) -> Run:
    check_fields(fields)
    if run := run_of(model, fields):
        return run
    raise _no_folder(variants(model, fields)[0].model_repo, "Give the trainer's output_dir.")


def refuse_a_run(model: Model, fields: Mapping[str, Any]) -> None:
    """For a command that takes one model."""
    name = variants(model, fields)[0].model_repo
    if not is_folder(name) or not os.path.isdir(name) or weight_files(Path(name)):
        return
    if checkpoints := read_run(Path(name)).checkpoints:
        raise _bad(
            f"{name} holds no model of its own. To submit its {len(checkpoints):,} checkpoints "
            f"add --all, or name one, such as {checkpoints[-1]}."
        )


def of_checkpoint(
    model: Model, fields: Mapping[str, Any], evaluate: bool, run: Run, checkpoint: Path
) -> list[SubmissionCreated]:
    if original := run.original_of(checkpoint):
        log.info("Left out %s, which has the weights of %s.", checkpoint, original.name)
        return []
    training = run.training_of(checkpoint)
    found = {"model_repo": checkpoint} | ({"training": training} if training else {})
    return _new_submissions(model, {**fields, **found}, evaluate)


def of_model(model: Model, fields: Mapping[str, Any], evaluate: bool) -> list[SubmissionCreated]:
    if (run := run_of(model, fields)) is None:
        return _new_submissions(model, fields, evaluate)
    require_checkpoints(run)
    for folder, why in run.left_out.items():
        log.warning("Left out %s, since %s.", folder, why)
    each_of = partial(of_checkpoint, model, fields, evaluate, run)
    return [made for checkpoint in run.checkpoints for made in each_of(checkpoint)]


def of_record(
    record: Record, fields: Mapping[str, Any], evaluate: bool, caller: str | None
) -> list[Record | SubmissionCreated]:
    """The record itself, or the resubmissions that give its weights the settings in `fields`."""
    name, own = record.submission_id, record.submission
    on_the_hub = not (is_folder(own.model_repo) or own.upload_id)
    if record.is_being_torn_down or (record.status == "torndown" and not on_the_hub):
        message = f"{name} is torn down, so its weights are gone. Give its model instead."
        raise PermanentError("rejected", message)
    fields = {"evaluations": None, **fields} if evaluate else fields
    if fields.get("sweep") is None and variants(own, fields) == variants(own, {}):
        return [record]
    if has_changed(own):
        raise PermanentError(
            "rejected",
            f"{name} cannot be given other settings, since {own.model_repo} has changed. Leave "
            "the settings out, or give the folder for what it holds now.",
        )
    usual: dict[str, Any] = {} if evaluate else {"evaluations": ()}
    if on_the_hub and record.model_revision:
        usual |= {"model_repo": record.model_repo, "revision": record.model_revision}
    again = to_resubmit(taken_over(record, caller, fields), fields, name)
    made = variants(again.model_copy(update=usual), fields)
    for each in made:
        if each.resubmits and (why := why_folder_is_needed(each, record)):
            raise _bad(why)
    return [_stamped(each, is_internal_developer=record.is_internal_developer) for each in made]


def _new_submissions(
    model: Model, fields: Mapping[str, Any], evaluate: bool
) -> list[SubmissionCreated]:
    swept = make_sweep(model, fields).values if is_sweep(model, fields) else {}
    said = {*fields_of(model), *getattr(model, "model_fields_set", ()), *fields, *swept}
    usual = {"preset": "assistant"} | ({} if evaluate else {"evaluations": ()})
    left = {name: value for name, value in usual.items() if name not in said}
    return [_stamped(each) for each in variants(model, {**fields, **left})]


def _stamped(submission: Submission, *, is_internal_developer: bool = True) -> SubmissionCreated:
    """Files that are not here keep the stamp that they had."""
    is_away = submission.resubmits or submission.upload_id
    fields = dict(submission) | ({} if is_away else {"stamp": stamp_of(submission)})
    return SubmissionCreated(**fields, is_internal_developer=is_internal_developer)


def _no_folder(name: str, cure: str) -> PermanentError:
    parent = Path(name).parent
    hint = did_you_mean(Path(name).name, (each[:-1] for each in visible_paths(parent, ["*/"])))
    return _bad(f"There is no folder {name}.{hint} {cure}")


def _bad(message: str) -> PermanentError:
    return PermanentError("bad_submission", message)
