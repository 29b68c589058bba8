"""Checks a comparison's statistics against simulated judges and losses, whose truth is known.

python -m benchmarks.racing [CASE…] [--scale X]
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.simulated_judge import JUDGES, Field, Judge
from modelyard.arena.losses import loss_standing
from modelyard.arena.racing import Pair, Race
from modelyard.arena.standing import Standing

SIZES = (40, 200, 1000)
BUDGET = 1000
"""In pairs: the default budget of 2,000 calls."""
MODELS = {name: judge for name, judge in JUDGES.items() if not judge.is_person}
_seeds = itertools.count()


@dataclass(frozen=True)
class Run:
    field: Field
    asked: dict[Pair, float]
    standing: Standing

    @property
    def has_winner(self) -> bool:
        return not self.standing.rivals

    @property
    def first_wins(self) -> bool:
        return self.has_winner and self.standing.best == self.field.names[0]

    @property
    def covered(self) -> dict[str, bool]:
        truth = self.field.truth
        return {name: e.low <= truth[name] <= e.high for name, e in self.standing.estimates.items()}


def run(field: Field, budget: int | None = None) -> Run:
    race = field.race()
    asked = dict(itertools.islice(field.verdicts(race), budget))
    return Run(field, asked, race.standing())


def fields(
    judge: Judge, strengths: Sequence[float], prompts: int, runs: float, **how: Sequence[float]
) -> Iterator[Field]:
    return (Field(judge, strengths, prompts, next(_seeds), **how) for _ in range(max(int(runs), 2)))


def spread_out(judge: Judge, count: int) -> list[float]:
    """The best wins 60% against the second, and 85% against the last."""
    return [0, *np.linspace(-judge.gap(0.6), -judge.gap(0.85), count - 1)]


def share(happened: Sequence[bool]) -> str:
    return f"{np.mean(happened):.1%} of {len(happened)}" if happened else "none"


def report_coverage(scale: float) -> None:
    for (name, judge), (count, runs) in itertools.product(JUDGES.items(), ((2, 100), (16, 10))):
        ends = [
            run(field, BUDGET)
            for prompts in SIZES
            for field in fields(judge, spread_out(judge, count), prompts, runs * scale)
        ]
        covered = [each for end in ends for each in end.covered.values()]
        dropped = [
            each
            for end in ends
            for candidate, each in end.covered.items()
            if candidate not in (end.standing.best, *end.standing.rivals)
        ]
        widths = [e.high - e.low for end in ends for e in end.standing.estimates.values()]
        print(
            f"{name}, {count} candidates: covered {share(covered)}, those beaten {share(dropped)}; "
            f"median width {np.median(widths):.2f}"
        )


def report_equal(scale: float) -> None:
    for prompts, runs in zip(SIZES, (600, 300, 200), strict=True):
        ends = {
            name: [run(field).has_winner for field in fields(judge, [0, 0], prompts, runs * scale)]
            for name, judge in JUDGES.items()
        }
        each = ", ".join(f"{name} {np.mean(wins):.1%}" for name, wins in ends.items())
        overall = share(list(itertools.chain(*ends.values())))
        print(f"2 equal, {prompts} prompts: a winner in {overall} ({each})")
    for prompts, budget, runs in ((40, None, 40), (200, None, 20), (1000, BUDGET, 20)):
        for label, behind in (("16 equal", 0), ("2 equal ahead of 14", 1.5)):
            races = [
                run(field, budget)
                for judge in JUDGES.values()
                for field in fields(judge, [0, 0] + [-behind] * 14, prompts, runs * scale)
            ]
            lost = [e.field.names[0] not in (e.standing.best, *e.standing.rivals) for e in races]
            print(
                f"{label}, {prompts} prompts: a winner in {share([e.has_winner for e in races])}; "
                f"a given one of them is ruled out in {np.mean(lost):.1%}"
            )
    peeked = [ever_has_winner(field) for field in fields(JUDGES["person"], [0, 0], 40, 300 * scale)]
    print(f"2 equal, 40 prompts, a look after every vote: ever a winner in {share(peeked)}")


def ever_has_winner(field: Field) -> bool:
    race = field.race()
    return any(not race.standing().rivals for _ in field.verdicts(race))


def report_longer(scale: float) -> None:
    for (name, judge), times in itertools.product(MODELS.items(), (1.5, 3)):
        ends = [
            run(field)
            for prompts in SIZES
            for field in fields(judge, [0, 0], prompts, 40 * scale, wordiness=[times, 1])
        ]
        print(
            f"{name}, {times} times as long: "
            f"scores {np.mean([end.field.scores[:, 0, 1].mean() for end in ends]):.0%} raw and "
            f"{np.mean([end.standing.estimates[end.field.names[0]].value for end in ends]):.0%} "
            f"corrected; wins in {share([end.first_wins for end in ends])}, "
            f"loses in {np.mean([end.has_winner and not end.first_wins for end in ends]):.1%}; "
            f"covered {np.mean([end.covered[end.field.names[0]] for end in ends]):.1%}"
        )


def report_power(scale: float) -> None:
    for rate, prompts, times in ((0.8, 40, 1), (0.65, 200, 1), (0.8, 40, 2), (0.8, 200, 2)):
        ends = [
            run(field)
            for judge in JUDGES.values()
            for field in fields(
                judge, [judge.gap(rate), 0], prompts, 60 * scale, wordiness=[times, 1]
            )
        ]
        print(
            f"One of two wins {rate:.0%} and is {times} times as long, {prompts} prompts: told in "
            f"{share([end.first_wins for end in ends])}, "
            f"after {np.mean([len(end.asked) for end in ends]):.0f} pairs"
        )


def all_pairs(field: Field) -> bool:
    """Whether every pair on every prompt names the best, by one look at the lower bar."""
    race = field.race()
    for a, b in itertools.combinations(field.names, 2):
        for prompt in range(len(field.scores)):
            race.record(pair := Pair(prompt, a, b), field.score(pair))
    standing = race.standing()
    return standing.best == field.names[0] and not standing.rivals


def all_pairs_until_told(field: Field, seed: int) -> int:
    """The pairs that it takes with the race's own rule for stopping."""
    race, couples = field.race(), list(itertools.combinations(field.names, 2))
    look = 4
    for done, prompt in enumerate(np.random.default_rng(seed).permutation(len(field.scores)), 1):
        for a, b in couples:
            race.record(pair := Pair(int(prompt), a, b), field.score(pair))
        if done == look:
            look += max(4, look // 4)
            if not race.standing().rivals:
                break
    return done * len(couples)


def report_calls(scale: float) -> None:
    shapes: dict[str, Callable[[Judge], list[float]]] = {
        "spread out": lambda judge: spread_out(judge, 16),
        "15 level": lambda judge: [0] + [-judge.gap(0.6)] * 15,
    }
    for (shape, strengths), (name, judge) in itertools.product(shapes.items(), MODELS.items()):
        ends = [run(field) for field in fields(judge, strengths(judge), 1000, 20 * scale)]
        raced, found = np.mean([(len(end.asked), end.first_wins) for end in ends], axis=0)
        stopping = np.mean([all_pairs_until_told(end.field, 0) for end in ends])
        # Told the right size beforehand, which nobody is, for finding the best in 19 runs of 20.
        fixed = 120 * next(
            prompts
            for prompts in (round(20 * 1.2**step) for step in itertools.count())
            if finds_mostly(fields(judge, strengths(judge), prompts, 20 * scale), len(ends) // 20)
        )
        print(
            f"{shape}, {name}: found in {found:.0%} of {len(ends)} with {2 * raced:,.0f} calls; "
            f"all pairs {2 * stopping:,.0f} stopping early ({raced / stopping:.2f}), "
            f"{2 * fixed:,} at a fixed size ({raced / fixed:.2f})"
        )


def finds_mostly(tried: Iterator[Field], most_misses: int) -> bool:
    misses = (field for field in tried if not all_pairs(field))
    return next(itertools.islice(misses, most_misses, None), None) is None


def newcomer_pairs(field: Field, place: int) -> tuple[int, int]:
    """New pairs with and without the newcomer, when it joins a finished comparison."""
    newcomer = field.names[place]
    known = dict(field.verdicts(field.race(names=[n for n in field.names if n != newcomer])))
    own = [newcomer in pair for pair, _ in field.verdicts(field.race(known))]
    return sum(own), len(own) - sum(own)


def report_newcomer(scale: float) -> None:
    for prompts, (label, place) in itertools.product(
        (40, 200), (("best", 0), ("second", 1), ("middling", 4), ("worst", 8))
    ):
        own, others = np.transpose(
            [
                newcomer_pairs(field, place)
                for judge in MODELS.values()
                for field in fields(judge, spread_out(judge, 9), prompts, 8 * scale)
            ]
        )
        print(
            f"The {label} joins 8, {prompts} prompts: {own.mean():.0f} pairs of its own and "
            f"{others.mean():.1f} others ({own.sum() / (own + others).sum():.1%} its own); "
            f"no others in {share(list(others == 0))}"
        )


def report_enough(scale: float) -> None:
    for rate in (0.57, 0.62, 0.68):
        said, told = [], []
        for judge in JUDGES.values():
            strengths = [judge.gap(rate), 0]
            for field in fields(judge, strengths, 40, 40 * scale):
                if enough := run(field).standing.enough:
                    said.append(enough)
                    told.append(run(Field(judge, strengths, enough, next(_seeds))).first_wins)
        print(
            f"One of two wins {rate:.0%}, untold on 40: says {np.median(said):.0f} (quartiles "
            f"{np.quantile(said, [0.25, 0.75])}); so many new prompts tell in {share(told)}"
        )


# Noise of mean zero in a conversation's loss per token.
TAILS: dict[str, Callable[[np.random.Generator, tuple[int, int]], np.ndarray]] = {
    "normal": lambda random, shape: random.normal(size=shape),
    "heavy": lambda random, shape: random.standard_t(2.5, shape),
    "skewed": lambda random, shape: random.lognormal(size=shape) - np.exp(0.5),
    # Only every other candidate has the rare bad conversation, as an overfitted one does.
    "lopsided": lambda random, shape: np.where(
        np.arange(shape[0])[:, None] % 2,
        random.exponential(size=shape) - 1,
        random.normal(0, 0.5, shape),
    ),
}


def simulated_losses(tail: str, excess: Sequence[float], prompts: int, seed: int) -> Standing:
    """Candidates "0", "1"… whose true loss is 2 plus their `excess`."""
    random = np.random.default_rng(seed)
    sizes = np.ceil(random.lognormal(4.5, 0.9, prompts)).astype(int)
    noise = 0.1 * TAILS[tail](random, (len(excess), prompts))
    sums = sizes * (random.uniform(1, 3, prompts) + np.array(excess)[:, None] + noise)
    named = {str(index): each.tolist() for index, each in enumerate(sums)}
    return loss_standing(named, sizes.tolist(), named)


def gaps_covered(standing: Standing, excess: Sequence[float]) -> list[bool]:
    """Whether each interval, less the best loss, holds the true gap to the best."""
    (best, lowest), *others = standing.estimates.items()
    return [
        e.low <= lowest.value + excess[int(name)] - excess[int(best)] <= e.high
        for name, e in others
    ]


def report_losses(scale: float) -> None:
    def standings(tail: str, excess: Sequence[float], prompts: int, runs: int) -> list[Standing]:
        seeds = itertools.islice(_seeds, max(int(runs * scale), 2))
        return [simulated_losses(tail, excess, prompts, seed) for seed in seeds]

    sizes, steps = (2, 10, 50, 500), [0.02 * step for step in range(8)]
    print(f"Losses on {sizes} conversations")
    for tail in TAILS:
        for count, runs in ((2, 2000), (16, 200)):
            wins = [[not s.rivals for s in standings(tail, [0] * count, n, runs)] for n in sizes]
            print(f"{tail}, {count} equal: a winner in {', '.join(map(share, wins))}")
        covered = [
            [each for s in standings(tail, steps, n, 200) for each in gaps_covered(s, steps)]
            for n in sizes
        ]
        print(f"{tail}, 8 apart: covered {', '.join(map(share, covered))}")
    said = [s.enough for s in standings("normal", [0, 0.03], 50, 500) if s.enough]
    again = [simulated_losses("normal", [0, 0.03], enough, next(_seeds)) for enough in said]
    told = [s.best == "0" and not s.rivals for s in again]
    print(f"Untold on 50: says {np.median(said):.0f}; so many new ones tell in {share(told)}")


def report_speed(scale: float) -> None:
    random, names = np.random.default_rng(0), [f"{index:03}" for index in range(128)]
    race = Race({n: random.integers(20, 400, 2000).tolist() for n in names}, correct_length=True)
    for prompt, _ in itertools.product(range(2000), range(3)):
        for a, b in random.permutation(128).reshape(64, 2).tolist():
            race.record(Pair(prompt, names[a], names[b]), float(random.random() < 0.5))
    started = time.process_time()
    race.standing()
    print(
        f"128 candidates, 2,000 prompts, 3 opponents a reply: {time.process_time() - started:.2f} s"
    )


CASES = {
    "coverage": report_coverage,
    "equal": report_equal,
    "longer": report_longer,
    "power": report_power,
    "calls": report_calls,
    "newcomer": report_newcomer,
    "enough": report_enough,
    "losses": report_losses,
    "speed": report_speed,
}


def main() -> None:
    global _seeds
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no case {', '.join(unknown)}: choose from {', '.join(CASES)}")
    for case in arguments.cases or CASES:
        _seeds, started = itertools.count(), time.process_time()
        CASES[case](arguments.scale)
        print(f"({case}: {time.process_time() - started:.0f} s)\n", flush=True)


if __name__ == "__main__":
    main()
