"""The Elo scale: 400 points are odds of ten to one."""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]

POINTS_PER_LOGIT = 400 / math.log(10)
CENTRE = 1000.0
PRIOR_POINTS = 400.0
"""The standard deviation of the prior on a rating."""
RANKED_FROM_BATTLES = 20
"""With fewer, a model is provisional: its interval is still over 300 points wide."""


def expected_score(lead: Floats) -> Floats:
    """The share of the points that a model takes, when it is `lead` logits ahead."""
    return 0.5 + 0.5 * np.tanh(lead / 2)
