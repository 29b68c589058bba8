"""How well a share is known from `fit` of `count` replies."""

import math
from functools import lru_cache

_TAIL = 0.025
_HALVINGS = 40


def standard_error(fit: int, count: int) -> float:
    """With two replies of each sort added, since a run with no unfit reply proves no certainty."""
    share = (fit + 2) / (count + 4)
    return math.sqrt(share * (1 - share) / (count + 4))


def interval(fit: int, count: int) -> tuple[float, float]:
    """Clopper and Pearson's 95% interval. Wilson's covers a true 0.99 only 92% of the time."""
    return 1 - _upper_bound(count - fit, count), _upper_bound(fit, count)


@lru_cache(maxsize=1024)
def _upper_bound(hits: int, count: int) -> float:
    """The share at which as few as `hits` would come only in the tail."""
    if hits == count:
        return 1
    log_ways = [
        math.lgamma(count + 1) - math.lgamma(k + 1) - math.lgamma(count - k + 1)
        for k in range(hits + 1)
    ]
    low, high = hits / count, 1.0
    for _ in range(_HALVINGS):
        share = (low + high) / 2
        log_hit, log_miss = math.log(share), math.log1p(-share)
        tail = sum(
            math.exp(ways + k * log_hit + (count - k) * log_miss) for k, ways in enumerate(log_ways)
        )
        low, high = (share, high) if tail > _TAIL else (low, share)
    return high
