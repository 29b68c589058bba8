"""From what was measured to the answer: the rows in their order, and a sentence."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from modelyard.arena.losses import loss_standing
from modelyard.arena.standing import Standing
from modelyard.schemas.comparison import Comparison, Row
from modelyard.schemas.examples import Example
from modelyard.schemas.flags import flags_in_words
from modelyard.state.findings import Losses

_MOST_NAMED = 4


def contenders(rows: Sequence[Row]) -> list[str]:
    """Those that can win: the sound ones, unless there are none."""
    measured = [row for row in rows if row.error is None]
    return [row.submission_id for row in [it for it in measured if not it.flags] or measured]


def answer(
    comparison: Comparison,
    examples: Sequence[Example],
    losses: Mapping[str, Losses],
    race: Standing | None,
) -> dict[str, Any]:
    """The comparison's fields that change. Blocks."""
    able = contenders(comparison.rows)
    by_loss, unit, notes = _by_loss(examples, losses, able)
    rows = [
        row.model_copy(
            update=_figures(row, by_loss, "loss", "loss_interval")
            | _figures(row, race, "win_rate", "win_interval")
        )
        for row in comparison.rows
    ]
    # The loss cannot decide while a contender has none.
    by_all = by_loss if by_loss and {*able} <= by_loss.estimates.keys() else None
    deciding = race if race and race.best else by_all
    rows.sort(key=lambda row: _place(row, deciding, able))
    if race and deciding is not race and len(able) > 1:
        notes.append("The judge gave no verdict that tells the candidates apart.")
    if race and any(row.flags and row.submission_id not in able for row in rows):
        notes.append("The judge is not asked about a candidate that is flagged.")
    same = [name for name in able if name in losses and losses[name] == losses.get(able[0])]
    verdict, has_won = _verdict(rows, able, deciding, deciding is race, len(same) == len(able))
    if unit == "bits per byte":
        notes.append("The candidates split the text differently, so loss is in bits per byte.")
    return {
        "rows": tuple(rows),
        "verdict": " ".join([verdict, *_on_the_flagged(rows, able)]),
        "winner": rows[0].submission_id if has_won and not rows[0].flags else None,
        "loss_unit": unit,
        "notes": (*comparison.notes, *notes),
    }


def _by_loss(
    examples: Sequence[Example], losses: Mapping[str, Losses], able: Sequence[str]
) -> tuple[Standing | None, str | None, list[str]]:
    """On the examples that every candidate could score."""
    left_out = {number: why for each in losses.values() for number, why in each.left_out.items()}
    shared = [n for n in range(len(examples)) if all(it.tokens[n] for it in losses.values())]
    notes = []
    if left_out:
        lines = _listed([str(examples[number].line) for number in sorted(left_out)])
        why = left_out[min(left_out)]
        notes = [f"The loss leaves out the rows at line {lines}, for every candidate. {why}"]
    if not (losses and shared):
        return None, None, notes
    counts = {tuple(each.tokens[number] for number in shared) for each in losses.values()}
    unit, nats, sizes = "nats per token", 1.0, min(counts)
    if len(counts) > 1:
        unit, nats = "bits per byte", math.log(2)
        sizes = tuple(_bytes(examples[number]) for number in shared)
    sums = {name: [each.sums[number] / nats for number in shared] for name, each in losses.items()}
    return loss_standing(sums, sizes, [it for it in able if it in sums] or sums), unit, notes


def _bytes(example: Example) -> int:
    turns = (example.messages[at] for at in example.scored_turns)
    parts = (
        said.get(it) for said in turns for it in ("content", "reasoning_content", "tool_calls")
    )
    return max(1, sum(len(str(part).encode()) for part in parts if part))


def _figures(row: Row, standing: Standing | None, value: str, interval: str) -> dict[str, Any]:
    found = standing.estimates.get(row.submission_id) if standing and standing.best else None
    return {value: found and found.value, interval: found and (found.low, found.high)}


def _place(row: Row, deciding: Standing | None, able: Sequence[str]) -> tuple[object, ...]:
    order = list(deciding.estimates) if deciding else []
    name = row.submission_id
    return (
        row.error is not None,
        name not in able,
        name != (deciding and deciding.best),
        order.index(name) if name in order else len(order),
        row.loss or 0,
    )


def _verdict(
    rows: Sequence[Row], able: Sequence[str], deciding: Standing | None, judged: bool, same: bool
) -> tuple[str, bool]:
    """The sentence, and whether the first row has won."""
    best, labels = rows[0], {row.submission_id: row.label for row in rows}
    if not able:
        return "No candidate could be measured.", False
    if best.flags:
        return f"Keep none: all that were measured are flagged, {_with_flags(best)}.", False
    if len(able) == 1:
        if len(rows) == 1:
            return f"{best.label} is not flagged. To rank it, give another candidate too.", False
        return f"Keep {best.label}: it is the only one that was measured and is sound.", True
    if deciding is None or deciding.best is None or (same and not judged):
        why = "have the same weights, and so the same loss" if deciding else "are not flagged"
        cure = (
            "a --judge"
            if deciding
            else "--data with reference replies that all can score, or a --judge"
        )
        return (
            f"{_listed([labels[name] for name in able])} {why}. To rank them, give {cure}.",
            False,
        )
    on = f"on {deciding.prompts:,} {'prompt' if judged else 'conversation'}"
    on += "s" * (deciding.prompts != 1)
    if not deciding.rivals:
        merit = "wins more often" if judged else "has a lower held-out loss"
        return f"Keep {best.label}: it {merit} than every other sound one, {on}.", True
    tied = _listed(
        [row.label for row in rows if row is best or row.submission_id in deciding.rivals]
    )
    would = f"about {deciding.enough:,} would" if deciding.enough else "they may well be equal"
    if deciding.blurred_by_length:
        would = "the judge may be going by their lengths, which differ. Try --judge me"
    return f"{tied} cannot be told apart {on}; {would}. {best.label} leads.", False


def _on_the_flagged(rows: Sequence[Row], able: Sequence[str]) -> list[str]:
    flagged = [row for row in rows if row.flags and row.submission_id not in able]
    if len(flagged) == 1:
        return [f"{flagged[0].label} is flagged for {flags_in_words(flagged[0].flags)}."]
    return [f"{_listed([row.label for row in flagged])} are flagged."] if flagged else []


def _with_flags(row: Row) -> str:
    return f"{row.label} for {flags_in_words(row.flags)}"


def _listed(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMED:
        names = [*names[: _MOST_NAMED - 1], f"{len(names) - _MOST_NAMED + 1:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
