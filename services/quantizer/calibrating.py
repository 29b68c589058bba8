"""Decides whether a model is calibrated and on what."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from importlib import resources
from typing import Self

from modelyard.errors import PermanentError
from modelyard.schemas.calibration import Calibrated, CalibrationData, Chat, why_not_calibrated
from modelyard.services.quantizer.calibration import METHOD

_WORDS_IN_A_QUOTE = 8


@dataclass(frozen=True)
class Calibration:
    """What to calibrate on. With no data, the model writes its own text."""

    seed: int = 0
    data: CalibrationData | None = field(default=None, repr=False)

    @property
    def conversations(self) -> list[Chat]:
        return self.data.conversations if self.data else []

    @property
    def texts(self) -> list[str]:
        return self.data.texts if self.data else []

    @property
    def recorded(self) -> Calibrated:
        """For `Manifest.calibration`."""
        return Calibrated(method=METHOD, seed=self.seed, data=self.data and self.data.digest)

    def without_verify_text(self) -> tuple[Self, list[str]]:
        """Less each row that quotes the text that `verify` measures on, and a note if any does."""
        if self.data is None:
            return self, []
        text = resources.files(__package__).joinpath("verify_text.txt").read_text("utf-8")
        measured, rows = set(_quotes(text)), self.data.rows
        kept = [row for row in rows if measured.isdisjoint(_quotes(row))]
        if len(kept) == len(rows):
            return self, []
        if not kept:
            raise PermanentError(
                "bad_calibration_data",
                "All of the calibration data quotes the text that verify measures on, which is "
                "never calibrated on. Give other data, or none.",
            )
        note = (
            f"Left out {len(rows) - len(kept):,} of the calibration data's {len(rows):,} rows, for "
            "quoting the text that verify measures on."
        )
        return replace(self, data=CalibrationData.of(kept)), [note]


def calibrates(asked: bool | None, scheme: str, *, by_default: bool, chosen: bool = True) -> bool:
    """Refuses a scheme that cannot do as asked. One that is not `chosen` follows the GPU."""
    refusal = why_not_calibrated(scheme)
    if asked and refusal:
        origin = "" if chosen else f"No scheme is given, and the GPU makes {scheme} the default. "
        raise PermanentError("cannot_calibrate", origin + refusal)
    return not refusal and (by_default if asked is None else asked)


def _quotes(row: Chat | str) -> Iterator[tuple[str, ...]]:
    """Each run of words, whatever their case and punctuation."""
    texts = _texts(row if isinstance(row, str) else row.model_dump())
    words = re.findall(r"\w+", " ".join(texts).casefold())
    return zip(*(words[at:] for at in range(_WORDS_IN_A_QUOTE)), strict=False)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
