"""A sweep: one submission for each combination of the values that are to be tried."""

import itertools
import json
import math
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from modelyard.schemas.events import SubmissionCreated, parse_event
from modelyard.schemas.ids import is_submission_id
from modelyard.schemas.mistakes import did_you_mean, explain
from modelyard.schemas.prompting import Formatter, GenerationParams
from modelyard.schemas.source import is_folder
from modelyard.schemas.submission import Submission
from modelyard.schemas.upload import UPLOAD_PREFIX

MOST_IN_A_SWEEP = 64
SWEEP_PREFIX = "sweep-"

PARENTS = dict.fromkeys(GenerationParams.model_fields, "generation_params") | dict.fromkeys(
    Formatter.model_fields, "formatter"
)
"""Where a parameter or a template belongs, if it is named alone."""

_FIXED = (
    *("model_repo", "submission_id", "model_name", "developer_uid"),
    *("sweep_id", "training", "stamp", "resubmits"),
)
_KEYS = {
    *(name for name in Submission.model_fields if name not in (*_FIXED, "generation_params")),
    *(f"{parent}.{name}" for name, parent in PARENTS.items()),
    *(f"reward_formatter.{name}" for name in Formatter.model_fields),
}
_LONGEST_NAME = 200
_LONGEST_SHOWN = 40
_VALUES_IN_A_NAME = re.compile(r" \[(?:[a-z_.]+=.*|\d+ of \d+)\]$")


@dataclass(frozen=True)
class Sweep:
    common: Submission
    """What all members have. Its `submission_id`, if any, is the stem of theirs."""
    values: Mapping[str, list[Any]]
    """As `swept` returns them."""

    @property
    def size(self) -> int:
        return math.prod(map(len, self.values.values()))

    def members(self, *, is_internal_developer: bool = True) -> list[SubmissionCreated]:
        """The last key changes fastest. Raises ValueError with a sentence for each mistake."""
        common = self.common.model_dump(exclude_unset=True)
        if mistakes := list(self._mistakes_of_keys(common)) or list(self._bad_values(common)):
            raise ValueError(" ".join(dict.fromkeys(mistakes)))
        stem = self.common.submission_id
        sweep_id = SWEEP_PREFIX + (stem or secrets.token_hex(4))
        members = []
        for number, name, chosen in self._combinations():
            fields = common | {
                "submission_id": stem and f"{stem}-{number}",
                "model_name": name,
                "sweep_id": sweep_id,
                "is_internal_developer": is_internal_developer,
            }
            for key, value in chosen:
                fields = _with(fields, key, value)
            members.append(_within_limits(fields))
        return members

    def _mistakes_of_keys(self, common: Mapping[str, Any]) -> Iterator[str]:
        if not self.values:
            yield "It has no keys. Give one with its values, such as temperature: [0.7, 1.0]."
        if self.size > MOST_IN_A_SWEEP:
            yield (
                f"It makes {self.size:,} submissions, and the limit is {MOST_IN_A_SWEEP}. "
                "Try fewer values, or split it."
            )
        if self.common.sweep_id:
            yield "sweep_id is set by the sweep. Leave it out."
        if not is_submission_id(SWEEP_PREFIX + (self.common.submission_id or "")):
            yield f"submission_id is too long to follow {SWEEP_PREFIX} in its id. Shorten it."
        if "revision" in self.values and is_folder(self.common.model_repo):
            yield f"{self.common.model_repo} is a folder, which has no revisions to sweep."
        for key in self.values:
            if _at(common, key) is not None or key.rpartition(".")[0] in self.values:
                yield f"{_short(key)} is both swept and set. Leave one out."

    def _bad_values(self, common: Mapping[str, Any]) -> Iterator[str]:
        for key, values in self.values.items():
            seen: list[Any] = []
            for value in values:
                try:
                    read = _at(Submission(**_with(common, key, value)).model_dump(), key)
                except ValidationError as error:
                    yield explain(error, Submission)
                    continue
                if read in seen:
                    yield f"{_short(key)} has the value {_shown(value, len(seen))} twice."
                seen.append(read)

    def _combinations(self) -> Iterator[tuple[int, str, list[tuple[str, Any]]]]:
        stem = self.common.model_name or _model_of(self.common)
        axes = [[(key, *pair) for pair in enumerate(each)] for key, each in self.values.items()]
        for number, chosen in enumerate(itertools.product(*axes), 1):
            told = ", ".join(f"{_short(key)}={_shown(value, n)}" for key, n, value in chosen)
            if len(name := f"{stem} [{told}]") > _LONGEST_NAME:
                ending = f" [{number} of {self.size}]"
                name = stem[: _LONGEST_NAME - len(ending)] + ending
            yield number, name, [(key, value) for key, _, value in chosen]


def swept(*tables: object) -> dict[str, list[Any]]:
    """The tables as one, each key by its whole dotted path. Raises ValueError with a sentence."""
    found: dict[str, list[Any]] = {}
    for given, values in (pair for table in tables if table is not None for pair in _pairs(table)):
        key = f"{PARENTS[given]}.{given}" if given in PARENTS else given
        if key in _FIXED:
            raise ValueError(f"{key} cannot be swept. Give it once, or submit once for each.")
        if key not in _KEYS:
            hint = did_you_mean(key[:100], map(_short, _KEYS))
            raise ValueError(f"{key[:100]} is not a key that can be swept.{hint}")
        if key in found:
            raise ValueError(f"{_short(key)} is swept twice. Give all its values in one place.")
        if not isinstance(values, list | tuple | range) or not values:
            raise ValueError(f"{_short(key)} should have a list of values, as in [A, B].")
        if len(values) > MOST_IN_A_SWEEP:
            many = f"{_short(key)} has {len(values):,} values"
            raise ValueError(f"{many}, and the limit is {MOST_IN_A_SWEEP} submissions. Try fewer.")
        found[key] = list(values)
    return found


def without(fields: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """The fields, less those of the dotted keys."""
    result = dict(fields)
    for key in keys:
        parent, _, name = key.rpartition(".")
        if not parent:
            result.pop(name, None)
        elif isinstance(result.get(parent), Mapping):
            result[parent] = without(result[parent], [name])
    return result


def name_outside_its_sweep(member: Submission) -> str | None:
    """The name that was asked for, without the values that the sweep added."""
    if not (member.sweep_id and member.model_name):
        return member.model_name
    stem = _VALUES_IN_A_NAME.sub("", member.model_name)
    return None if stem == _model_of(member) else stem


def _pairs(table: object, parent: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(table, Mapping):
        raise ValueError("It should be a table of keys and lists, as in temperature: [0.7, 1.0].")
    for key, values in table.items():
        if isinstance(values, Mapping) and values and not parent and key not in PARENTS:
            yield from _pairs(values, f"{key}.")
        else:
            yield f"{parent}{key}", values


def _at(fields: Mapping[str, Any], key: str) -> Any:
    parent, _, name = key.rpartition(".")
    return ((fields.get(parent) or {}) if parent else fields).get(name)


def _with(fields: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    parent, _, name = key.rpartition(".")
    change = {parent: {**(fields.get(parent) or {}), name: value}} if parent else {name: value}
    return {**fields, **change}


def _within_limits(fields: Mapping[str, Any]) -> SubmissionCreated:
    try:
        member = SubmissionCreated(**fields)
    except ValidationError as error:  # values that are good alone, and not together
        mistakes = explain(error, Submission)
        raise ValueError(f"{fields['model_name']} cannot be submitted. {mistakes}") from error
    as_sent = member.model_copy(update={"event_id": secrets.token_hex(16)})
    try:
        parse_event(SubmissionCreated, as_sent.model_dump_json().encode())
    except ValueError as error:
        raise ValueError(f"{member.model_name} cannot be submitted. {error}") from error
    return member


def _short(key: str) -> str:
    return key.removeprefix("generation_params.").removeprefix("formatter.")


def _shown(value: Any, index: int) -> str:
    """A long value goes by its place in the list."""
    plain = isinstance(value, str) and re.fullmatch(r"[\w./@+-]+", value)
    text: str = value if plain else json.dumps(value, default=str)
    return text if len(text) <= _LONGEST_SHOWN else f"#{index + 1}"


def _model_of(submission: Submission) -> str:
    name = submission.source[0].removeprefix(UPLOAD_PREFIX).rstrip("/").rpartition("/")[2]
    return name.strip() or "model"
