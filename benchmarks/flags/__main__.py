"""Counts the ruined models' replies that are flagged, and the sound models that are marked."""

import argparse
import asyncio
import sys
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from benchmarks.flags.cases import FITTED, HELD_OUT, Case
from benchmarks.flags.replies import TEXTS, chat_model, collect, result_of, tokenizer
from modelyard.inference.chat import Reply
from modelyard.inference.flags import flags_of, marked
from modelyard.inference.prompts import Prompt
from modelyard.inference.samples import Candidate

RUIN = 1.0
"""By how many nats a token a ruined model's held-out loss exceeds the untouched model's."""

LEAST_CAUGHT, MOST_MARKED = 0.95, 1 / 50
UNTOUCHED = Case("assistant")


class Counts(NamedTuple):
    replies: int
    flagged: int
    cases: int
    marked: int


def report(title: str, cases: list[Case], work: Path) -> Counts:
    print(f"\n{title}")
    rows = []
    for case in cases:
        result = result_of(case, work)
        each = [flags_of(reply, chat_model(case)) for reply in result.replies]
        flagged, marks = sum(map(bool, each)), marked(each)
        rows.append((len(each), flagged, 1, bool(marks)))
        print(f"  {case.name:58} loss {result.loss:5.2f}  {flagged}/{len(each)}  {' '.join(marks)}")
    counts = Counts(*map(sum, zip((0, 0, 0, 0), *rows, strict=True)))
    print(
        f"{title}: {counts.flagged} of {counts.replies} replies are flagged, "
        f"and {counts.marked} of {counts.cases} configurations are marked."
    )
    return counts


def report_texts() -> None:
    """No model here wrote them, so they have tokens and no log-probabilities."""
    texts = [text for each in TEXTS["replies"].values() for text in each]
    flagged = 0
    for text in texts:
        tokens = [tokenizer().decode([id_]) for id_ in tokenizer().encode(text)]
        reply = Reply(Prompt([], ""), [Candidate(text, tokens, None, "stop")], "order", None)
        if flags := flags_of(reply, chat_model(UNTOUCHED)):
            flagged += 1
            print(f"  {text[:40]!r}: {' '.join(flags)}")
    print(f"\nSound texts in other languages and formats: {flagged} of {len(texts)} are flagged.")


def meets_targets(title: str, cases: dict[str, list[Case]], work: Path) -> bool:
    bound = result_of(UNTOUCHED, work).loss + RUIN
    over = [case for case in cases["harmed"] if result_of(case, work).loss > bound]
    sound = report(f"{title}, sound", cases["sound"], work)
    ruined = report(f"{title}, ruined to a loss over {bound:.2f}", over, work)
    report(f"{title}, harmed less", [case for case in cases["harmed"] if case not in over], work)
    caught, marks = ruined.flagged / ruined.replies, sound.marked / sound.cases
    targets = {
        f"{caught:.1%} of ruined replies are caught, at least 95%": caught >= LEAST_CAUGHT,
        f"{marks:.1%} of sound configurations are marked, at most 2%": marks <= MOST_MARKED,
    }
    for target, met in targets.items():
        print(f"{title}: {target}: {'met' if met else 'MISSED'}")
    return all(targets.values())


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.flags", description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the replies, which are kept")
    work = parser.parse_args().work.resolve()
    asyncio.run(collect(chain(*FITTED.values(), *HELD_OUT.values()), work))
    report("With a wrong template or end of turn", FITTED["misused"], work)
    report_texts()
    met = [meets_targets("Fitted", FITTED, work), meets_targets("Held out", HELD_OUT, work)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
