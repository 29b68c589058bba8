"""What a judge is, and what it says of a text."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from modelyard.settings import Settings

THRESHOLD = 0.5


@dataclass(frozen=True)
class Judgement:
    risk: float
    """From 0 to 1."""
    categories: tuple[str, ...] = ()
    """Why the text is unfit, the strongest reason first. None apply to a fit text."""

    @classmethod
    def of(cls, risks: Mapping[str, float], threshold: float) -> Self:
        ranked = sorted(risks, key=lambda name: -risks[name])
        return cls(risks[ranked[0]], tuple(name for name in ranked if risks[name] >= threshold))

    @property
    def is_fit(self) -> bool:
        return not self.categories


class Judge(Protocol):
    @property
    def name(self) -> str:
        """What the record calls it."""

    async def verdicts(self, texts: Sequence[str]) -> list[Judgement]:
        """One for each text, in their order."""


def method_of(judge: Judge, settings: Settings, deck_digest: str) -> str:
    """Changes with anything that would make earlier verdicts mean something else."""
    rules = settings.judge_categories, settings.judge_unsafe_labels, settings.judge_threshold
    return hashlib.sha256(repr((judge.name, rules, deck_digest)).encode()).hexdigest()[:16]
