"""Builds a submission from what a user gives: a name, a folder or a file, and overrides."""

# os.path, because pathlib raises for a name that is too long or an unknown ~user.
# ruff: noqa: PTH100, PTH110, PTH111, PTH112, PTH113

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from modelyard.client.saved import stamp_of
from modelyard.documents import SYNTAXES, read_document, snake_keys
from modelyard.errors import PermanentError
from modelyard.schemas.calibration import is_digest
from modelyard.schemas.mistakes import explain
from modelyard.schemas.record import Record
from modelyard.schemas.resubmission import why_folder_is_needed
from modelyard.schemas.source import is_folder
from modelyard.schemas.submission import MODEL_FIELDS, Submission
from modelyard.schemas.sweep import Sweep, name_outside_its_sweep, swept, without
from modelyard.settings import Settings

log = logging.getLogger(__name__)

Model = str | os.PathLike[str] | Submission | Mapping[str, Any]
"""A Hub id or URL, `id@revision`, a folder, a submission file, or a submission's fields."""

_NESTED = ("formatter", "generation_params", "reward_formatter")
_DATA = "calibration_data"


def make_submission(model: Model, overrides: Mapping[str, Any]) -> Submission:
    """Raises one PermanentError that names every mistake."""
    fields = merged(fields_of(model), _with_absolute_folders(overrides, Path.cwd()))
    if fields.pop("sweep", None) is not None:
        cure = "Call submit_sweep or resubmit_sweep, which return them all."
        raise PermanentError("bad_submission", f"A sweep makes several submissions. {cure}")
    return _validated(fields)


def taken_over(earlier: Record, caller: str | None, overrides: Mapping[str, Any]) -> Submission:
    """A developer's submission as the caller's own, so that no quota is charged for another."""
    own, owner = earlier.submission, overrides.get("developer_uid", caller)
    if earlier.is_internal_developer or own.developer_uid in (None, owner):
        return own
    changes = {"developer_uid": owner}
    if own.calibration_data and _DATA not in overrides:
        said = "The calibration data of %s is kept for %s alone, and is left out. Give its file."
        log.warning(said, earlier.submission_id, own.developer_uid)
        changes |= {_DATA: None, "calibrate": own.calibrates}
    return own.model_copy(update=changes)


def make_resubmission(
    earlier: Submission, overrides: Mapping[str, Any], its_id: str | None = None
) -> Submission:
    return make_submission(to_resubmit(earlier, overrides, its_id), overrides)


def to_resubmit(
    earlier: Submission, overrides: Mapping[str, Any], its_id: str | None = None
) -> Submission:
    """What was submitted before, less its id and sweep, and what was true of other weights."""
    is_other = "model_repo" in overrides
    left_out = {"submission_id", "sweep_id", "resubmits", *["revision"] * is_other}
    if overrides.get(_DATA):
        left_out.add("calibrate")  # or an earlier "no" would leave the data unused
    if is_other or has_changed(earlier):
        left_out |= {"training", "stamp"}
    fields = earlier.model_dump(exclude=left_out) | {"model_name": name_outside_its_sweep(earlier)}
    if not is_other and is_folder(earlier.model_repo) and not os.path.isdir(earlier.model_repo):
        fields["resubmits"] = its_id
    return Submission(**fields)


def has_changed(submission: Submission) -> bool:
    """Whether its folder is known to hold other files than it did."""
    is_here = is_folder(submission.model_repo) and os.path.isdir(submission.model_repo)
    return is_here and submission.stamp is not None and submission.stamp != stamp_of(submission)


def is_sweep(model: Model, overrides: Mapping[str, Any]) -> bool:
    return any(each.get("sweep") is not None for each in (overrides, fields_of(model)))


def make_sweep(model: Model, overrides: Mapping[str, Any]) -> Sweep:
    """A sweep among the overrides wins over the model's own fields, as any override does."""
    own, given = fields_of(model), _with_absolute_folders(overrides, Path.cwd())
    try:
        over = swept(given.pop("sweep", None))
        values = swept(own.pop("sweep", None), over)
        sweep = Sweep(_validated(merged(without(own, over), given)), values)
        sweep.members()
    except ValueError as error:
        raise PermanentError("bad_submission", f"Bad sweep: {error}") from error
    return sweep


def local_folders(submission: Submission) -> set[str]:
    """The fields that name a folder."""
    return {field for field in MODEL_FIELDS if is_folder(getattr(submission, field) or "")}


def check_folder(submission: Submission, settings: Settings, earlier: Record | None = None) -> None:
    """A local stack sees this machine's folders, so a mistyped one need not use up an id."""
    if settings.nats_url is not None:
        return
    if submission.resubmits:
        if earlier and (message := why_folder_is_needed(submission, earlier)):
            raise PermanentError("bad_submission", message)
        return
    for folder in (submission.model_repo, submission.base_model or ""):
        if is_folder(folder) and not os.path.isdir(folder):
            message = f"There is no folder {folder}. Give the folder that holds the model."
            raise PermanentError("bad_submission", message)


def merged(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Overriding one parameter or template leaves the others as they were."""
    result = dict(fields)
    for key, given in overrides.items():
        value = given.model_dump(exclude_unset=True) if isinstance(given, BaseModel) else given
        both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = {**result[key], **value} if both else value
    return result


def read_submission_file(path: Path) -> dict[str, Any]:
    """A relative folder in the file is taken from where the file is."""
    fields = read_document(path)
    try:
        fields = _with_snake_keys(fields, (*_NESTED, "sweep"))
        if isinstance(fields.get("sweep"), dict):
            fields["sweep"] = _with_snake_keys(fields["sweep"], _NESTED)
    except ValueError as error:
        raise PermanentError("bad_file", f"Cannot read {path}: {error}.") from error
    return _with_absolute_folders(fields, path.parent)


def _with_snake_keys(fields: dict[str, Any], tables: tuple[str, ...]) -> dict[str, Any]:
    return fields | {k: snake_keys(fields[k]) for k in tables if isinstance(fields.get(k), dict)}


def _validated(fields: Mapping[str, Any]) -> Submission:
    try:
        made = Submission.model_validate(fields)
    except ValidationError as error:
        mistakes = explain(error, Submission)
        raise PermanentError("bad_submission", f"Bad submission: {mistakes}") from error
    if (data := made.calibration_data) and not is_digest(data) and not os.path.exists(data):
        message = f"There is no file {data}. Give the conversations or the text to calibrate on."
        raise PermanentError("bad_file", message)
    # With a stamp that was copied from a record, this would be taken for that record's files.
    return made.model_copy(update={"stamp": None}) if has_changed(made) else made


def fields_of(model: Model) -> dict[str, Any]:
    if isinstance(model, Submission):
        fields = model.model_dump(exclude_none=True)
        folders = fields.keys() if is_folder(model.model_repo) else local_folders(model)
        folders = {*folders, *fields.keys() & {_DATA}}
        return fields | _with_absolute_folders({key: fields[key] for key in folders}, Path.cwd())
    if isinstance(model, Mapping):
        return _with_absolute_folders(model, Path.cwd())
    text = os.fspath(model)
    path = Path(os.path.expanduser(text))
    if os.path.isfile(path) or _is_missing_file(text, path):
        if path.suffix.lower() not in SYNTAXES or path.name == "config.json":
            raise PermanentError(
                "bad_file",
                f"{text} is not a submission file. Give the folder that holds the model, or a "
                "submission in JSON, YAML or TOML.",
            )
        return read_submission_file(path)
    named = text if isinstance(model, str) else str(path.absolute())
    return _with_absolute_folders({"model_repo": named}, Path.cwd())


def _is_missing_file(text: str, path: Path) -> bool:
    return path.suffix.lower() in SYNTAXES and "://" not in text and not os.path.isdir(path)


def _with_absolute_folders(fields: Mapping[str, Any], origin: Path) -> dict[str, Any]:
    """The services have another working folder, so they get no relative path."""
    result = {key: _absolute(key, value, origin) for key, value in fields.items()}
    if isinstance(sweep := result.get("sweep"), Mapping):
        result["sweep"] = {
            key: [_absolute(key, each, origin) for each in values]
            if key in (*MODEL_FIELDS, _DATA) and isinstance(values, list | tuple)
            else values
            for key, values in sweep.items()
        }
    return result


def _absolute(key: str, named: Any, origin: Path) -> Any:
    if key not in (*MODEL_FIELDS, _DATA) or not isinstance(named, str | os.PathLike):
        return named
    text = os.fspath(named).strip()
    path = origin / os.path.expanduser(text)
    is_path = not is_digest(text) if key == _DATA else is_folder(text) or os.path.isdir(path)
    return os.path.abspath(path) if text and is_path else text
