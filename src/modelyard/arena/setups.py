"""What tells two submissions of one model, or of one name, apart."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Protocol

from modelyard.schemas.record import Record


class Named(Protocol):
    @property
    def submission_id(self) -> str: ...
    @property
    def model_name(self) -> str: ...
    @property
    def model_repo(self) -> str | None: ...
    @property
    def setup(self) -> Mapping[str, str]: ...


def setup_of(record: Record) -> dict[str, str]:
    """All that shapes its replies besides the model, by the keys that a sweep uses."""
    params = record.generation_params.model_dump()
    words = json.dumps(params.pop("stopping_words"), ensure_ascii=False)
    templates = record.formatter and record.formatter.model_dump_json().encode()
    weights = record.weights if record.artifact else None
    setup = {
        "revision": record.model_revision and record.model_revision[:7],
        "step": None if record.step is None else str(record.step),
        "scheme": weights and weights.scheme + ", calibrated" * bool(weights.calibration),
        "adapter": record.adapter and record.adapter.how,
        **{name: f"{value:.12g}" for name, value in params.items()},
        "stopping_words": words if len(words) <= 40 else _mark(words.encode()),
        "formatter": f"own {_mark(templates)}" if templates else "chat template",
        "reward": record.reward_repo or "none",
    }
    return {name: value for name, value in setup.items() if value}


def differences(models: Iterable[Named]) -> dict[str, str]:
    """By id, such as `temperature 0.7`. It is empty for one whose name is enough."""
    models = list(models)
    values: dict[tuple[str, str | None, str], set[str]] = defaultdict(set)
    for model in models:
        for key, value in model.setup.items():
            values["name", model.model_name, key].add(value)
            values["repo", model.model_repo, key].add(value)

    def told(model: Named) -> str:
        name, repo = model.model_name, model.model_repo
        return " · ".join(
            f"{key.replace('_', ' ')} {value}"
            for key, value in model.setup.items()
            if len(values["name", name, key]) > 1 or len(values["repo", repo, key]) > 1
            if f"{key}=" not in name
        )

    said = {model.submission_id: told(model) for model in models}
    alike = defaultdict(list)
    for model in models:
        alike[model.model_name, said[model.submission_id]].append(model.submission_id)
    for ids in (ids for ids in alike.values() if len(ids) > 1):
        said |= {each: " · ".join(filter(None, (said[each], each))) for each in ids}
    return said


def _mark(text: bytes) -> str:
    return f"#{hashlib.sha256(text).hexdigest()[:4]}"
