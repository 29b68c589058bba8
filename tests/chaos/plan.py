"""What a run will do. The seed fixes the order of it; the timing is left to the machine."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    name: str
    pause: float
    """From 0 to 2, in units of the pace."""
    seed: int
    """For the choices that depend on what is running when the step's turn comes."""


def steps(seed, shares):
    """Without end. Every name comes once, and from then on as often as its share says."""
    rng, deck = random.Random(seed), list(shares)
    while deck:
        for name in rng.sample(deck, len(deck)):
            yield Step(name, rng.uniform(0, 2), rng.getrandbits(32))
        deck = [name for name, share in shares.items() for _ in range(share)]
