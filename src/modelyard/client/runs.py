"""Reads a training run's folder: which checkpoints it has, and where in the run each was saved."""

import logging
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from modelyard.client.saved import base_named_by, read_json, same_weights, unfinished, weight_files
from modelyard.errors import PermanentError
from modelyard.schemas.checkpoint_files import NESTED_PATTERNS, model_subfolders
from modelyard.schemas.submission import LAST_STEP, Training
from modelyard.system.folders import visible_paths

log = logging.getLogger(__name__)

TRAINER_STATE = "trainer_state.json"
MOST_SUBFOLDERS = 10_000

_NUMBERED = re.compile(r"checkpoint[-_](\d{1,12})", re.IGNORECASE)
_STAGING = "tmp-checkpoint-"
_LONGEST_NAME = 200


@dataclass(frozen=True)
class Run:
    folder: Path
    checkpoints: list[Path]
    """In step order. A model in the run's own folder is the last."""
    left_out: dict[Path, str]
    """With the reason."""

    @property
    def is_one_model(self) -> bool:
        """Whether the folder is a model's, and no run's at all."""
        return self.checkpoints == [self.folder] and not self.left_out

    def training_of(self, checkpoint: Path) -> Training | None:
        numbered = _numbered(checkpoint)
        if self.is_one_model and not numbered:
            return None
        state = read_json(checkpoint / TRAINER_STATE)
        if not state and (checkpoint / TRAINER_STATE).exists():
            said = "%s is damaged or too large, so there is no eval_loss."
            log.warning(said, checkpoint / TRAINER_STATE)
        step = _step(checkpoint, state)
        run = numbered.parent if numbered else max(checkpoint.parent, self.folder)
        name = run.parent.name if run.name == "checkpoints" else run.name
        return Training(
            run=name.strip()[:_LONGEST_NAME] or "run", step=step, eval_loss=_eval_loss(state, step)
        )

    def original_of(self, checkpoint: Path) -> Path | None:
        """The `checkpoint-N` that this is a copy of, as a final model is of the last or best."""
        if _numbered(checkpoint):
            return None
        numbered = filter(_numbered, reversed(self.checkpoints))
        return next((other for other in numbered if same_weights(checkpoint, other)), None)


def read_run(folder: Path, base_model: str | None = None) -> Run:
    """`base_model` is the adapters' base, if that is not the one that they name."""
    own = [folder] if weight_files(folder) else []
    inner = [] if own and _numbered(folder) else list(_subfolders(folder))
    bases = {base for base in (base_model, *map(base_named_by, own + inner)) if base}
    # By its name alone, since an adapter keeps the path that its base had in training.
    names = {PurePosixPath(base).name for base in bases}
    inner = [each for each in inner if each.name not in names or base_named_by(each)]
    if own and not inner:
        return Run(folder, own, {})  # whatever may be wrong with it, the quantizer can say best
    if str(folder) in bases and not base_named_by(folder):
        own = []
    found = [*sorted(inner, key=_place), *own]
    left_out = {each: why for each in found if (why := _why_not(each, folder))}
    return Run(folder, [each for each in found if each not in left_out], left_out)


def _subfolders(run: Path) -> Iterator[Path]:
    """Those with a model, and those that are named as if they were to get one."""
    names = list(islice(visible_paths(run, ["*/"]), MOST_SUBFOLDERS + 1))
    if len(names) > MOST_SUBFOLDERS:
        raise PermanentError(
            "bad_submission",
            f"{run} has more than {MOST_SUBFOLDERS:,} folders. Give that of one run or model.",
        )
    models = {run / name for name in model_subfolders(visible_paths(run, NESTED_PATTERNS))}
    holders = {folder for model in models for folder in (model, *model.parents)}
    # What lies within a model, such as the reference adapter of DPO, is a part of it.
    yield from (each for each in models if models.isdisjoint(each.parents))
    for name in names:
        is_named = _NUMBERED.fullmatch((each := run / name).name) or name.startswith(_STAGING)
        if is_named and each not in holders:
            yield each


def _why_not(checkpoint: Path, run: Path) -> str | None:
    if any(part.startswith(_STAGING) for part in checkpoint.relative_to(run).parts):
        return "the trainer has not finished saving it"
    return unfinished(checkpoint)


def _numbered(checkpoint: Path) -> Path | None:
    """The folder `checkpoint-N` that it is, or lies right in."""
    return next((p for p in (checkpoint, checkpoint.parent) if _NUMBERED.fullmatch(p.name)), None)


def _place(checkpoint: Path) -> tuple[float, str]:
    step = _step(checkpoint, {} if _numbered(checkpoint) else read_json(checkpoint / TRAINER_STATE))
    padded = re.sub(r"\d+", lambda digits: digits[0].zfill(12), os.fspath(checkpoint))
    return math.inf if step is None else step, padded


def _step(checkpoint: Path, state: dict[str, Any]) -> int | None:
    if type(step := state.get("global_step")) is int and 0 <= step <= LAST_STEP:
        return step
    numbered = _numbered(checkpoint)
    return int(numbered.name[len("checkpoint-") :]) if numbered else None


def _eval_loss(state: dict[str, Any], step: int | None) -> float | None:
    history = state.get("log_history")
    for entry in history if isinstance(history, list) else ():
        if isinstance(entry, dict) and entry.get("step") == step and "eval_loss" in entry:
            loss = entry["eval_loss"]
            return float(loss) if type(loss) in (int, float) and abs(loss) < 1e300 else None
    return None
