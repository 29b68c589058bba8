"""What a run will do. The seed fixes all of it; only the timing is left to the machine."""

import random
from dataclasses import dataclass

SUBMISSIONS = ("new", "new", "again", "apart", "relieving")
REQUESTS = ("deactivate", "redeploy", "teardown")
_COSTLY = ("kill_everything",)


@dataclass(frozen=True)
class Step:
    kind: str
    name: str
    pause: float
    seed: int
    """For the choices that depend on what is running when the step's turn comes."""


def make_plan(seed, submissions, faults, fault_names):
    """All the steps, shuffled. Every kind of fault comes before any repeats."""
    rng = random.Random(seed)
    cheap = [name for name in fault_names if name not in _COSTLY]
    chosen = rng.sample(fault_names, len(fault_names))
    while len(chosen) < faults:
        chosen += rng.sample(cheap, len(cheap))
    steps = [("fault", name) for name in chosen[:faults]]
    steps += [("submit", rng.choice(SUBMISSIONS)) for _ in range(submissions - 2)]
    steps += [("request", rng.choice(REQUESTS)) for _ in range(submissions)]
    steps += [("lull", "lull")] * (submissions // 10)
    rng.shuffle(steps)
    return [
        Step(kind, name, rng.uniform(0, 1), rng.getrandbits(32))
        for kind, name in [("submit", "new"), ("submit", "new"), *steps]
    ]
