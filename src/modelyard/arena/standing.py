"""What a comparison has found: who leads, who cannot be told from it, and what would tell."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from modelyard.schemas.examples import MOST_EXAMPLES

# A gap that is this many standard errors past its bar is found in four runs of five.
HEADROOM = 0.84
_ROUND_NUMBERS = [
    step * 10**power for power in range(5) for step in (10, 12, 15, 20, 25, 30, 40, 50, 60, 80)
]


class Estimate(NamedTuple):
    """A figure and its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Standing:
    estimates: dict[str, Estimate]
    """By candidate, the best first."""
    best: str | None
    """The leader among the contenders. None if there is no evidence at all."""
    rivals: tuple[str, ...]
    """Contenders that cannot be told from it. With none, it is the winner."""
    prompts: int
    """How many the finding rests on."""
    enough: int | None
    """About how many would tell it from its rivals. None if no sensible number would."""
    length_bias: float | None = None
    """In a race, what a reply that is twice as long gains in win rate."""
    blurred_by_length: bool = False
    """A rival's replies differ so steadily in length that the judge may be going by that."""


def shared_risk(risk: float, contenders: int, rivals_at: Callable[[float], int]) -> float:
    """The one-sided risk to take on each gap, given how many rivals a risk leaves.

    Any close contender may lead by luck, so they share the risk. As in Holm's method, those that
    are behind even so take no share, and hopeless candidates cost the others nothing.
    """
    close = max(contenders, 2)
    while (fewer := max(rivals_at(risk / close) + 1, 2)) < close:
        close = fewer
    return risk / close


def fewest_prompts(prompts: int, would_tell: Callable[[int], bool]) -> int | None:
    """The first round number above `prompts` that would do, if a comparison can take so many."""
    return next((n for n in _ROUND_NUMBERS if prompts < n <= MOST_EXAMPLES and would_tell(n)), None)
