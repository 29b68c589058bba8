"""Submission ids, and the names of the services that follow from them."""

import hashlib
import re
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, WithJsonSchema

from modelyard.schemas.upload import UPLOAD_PREFIX, is_upload

_STEM_LENGTH = 29
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")

# Ids that stay distinct when `_` becomes `-`: a plain stem or a shortened one, then a version.
# A plain stem that could be taken for a shortened one is left out.
_PLAIN_NAME = re.compile(
    rf"(?=[a-z])(?:(?=.{{{_STEM_LENGTH}}}_v)[a-z0-9-]+_\d{{1,5}}"
    rf"|(?!(?=.{{{_STEM_LENGTH}}}_v).*-\d{{1,5}}_v)[a-z0-9-]+)_v\d+"
)


def is_submission_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


def _checked(text: str) -> str:
    if not is_submission_id(text):
        raise ValueError("must be 1 to 64 letters, digits, - or _, starting with a letter or digit")
    return text


SubmissionId = Annotated[
    str, AfterValidator(_checked), WithJsonSchema({"type": "string", "pattern": f"^{_ID.pattern}$"})
]


def id_stem(model_repo: str, run: str | None = None, step: int | None = None) -> str:
    """What all ids of a repo share, by Chaiverse's rule. A folder counts by its own name.

    A checkpoint of a run counts by the run's name and its step, which is never cut.
    """
    name = PurePosixPath(model_repo).name if model_repo.startswith("/") else model_repo
    name = name.removeprefix(UPLOAD_PREFIX) if is_upload(model_repo) else name
    if run is not None and step is not None:
        return f"{_shortened(run, _STEM_LENGTH - len(f'-{step}'))}-{step}"
    return _shortened(name if run in (None, name) else f"{run}-{name}", _STEM_LENGTH)


def _shortened(name: str, length: int) -> str:
    stem = re.sub(r"[^a-z0-9]", "-", name.lower()).lstrip("-") or "model"
    if len(stem) <= length:
        return stem
    suffix = f"_{int(hashlib.sha256(name.encode()).hexdigest(), 16) % 100_000}"
    return stem[: length - len(suffix)] + suffix


def service_name(submission_id: str, *, suffix: str = "", max_length: int = 63) -> str:
    """A DNS label for this id alone: `-` for `_` where that is enough, else ending in a hash."""
    name = submission_id.replace("_", "-").lower()
    if _PLAIN_NAME.fullmatch(submission_id) and len(name + suffix) <= max_length:
        return name + suffix
    ending = f"-x{hashlib.sha256(submission_id.encode()).hexdigest()[:10]}{suffix}"
    if max_length <= len(ending):
        raise ValueError(f"a service's name needs more than {len(ending)} characters")
    front = name if name[0].isalpha() else f"m{name}"
    return front[: max_length - len(ending)] + ending
