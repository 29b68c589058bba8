"""Shows a comparison: its progress on stderr, and its answer as a table and a sentence."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from rich.text import Text

from modelyard.cli.output import console, printable, say, show, show_table
from modelyard.schemas.comparison import Comparison, Interval, Judging, Row
from modelyard.schemas.flags import flags_in_words

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def progress_shown() -> Iterator[Callable[[Comparison], None]]:
    """Gives the function to call with each new state."""
    if sys.stderr.isatty():
        with console(stderr=True).status("") as status:
            yield lambda comparison: status.update(Text(printable(_doing(comparison))))
        return
    said = -math.inf

    def update(comparison: Comparison) -> None:
        nonlocal said
        if comparison.progress and time.monotonic() - said >= _SECONDS_BETWEEN_LINES:
            said = time.monotonic()
            say(_doing(comparison))

    yield update


def show_answer(comparison: Comparison) -> None:
    columns: dict[str, Callable[[Row], object]] = {
        "candidate": lambda row: row.label,
        "id": lambda row: row.submission_id,
        "win rate (95%)": lambda row: _estimate(row.win_rate, row.win_interval, ".0%"),
        "loss (95%, paired)": lambda row: _estimate(row.loss, row.loss_interval, ".3f"),
        "trainer's loss": lambda row: _estimate(row.eval_loss, None, ".3f"),
        "flags": lambda row: flags_in_words(row.flags) or None,
    }
    rows = comparison.rows
    columns = {name: cell for name, cell in columns.items() if any(map(cell, rows))}
    show_table(list(columns), ([cell(row) for cell in columns.values()] for row in rows))
    show(f"\n{comparison.verdict}")
    remarks = [f"{row.label} could not be measured. {row.error}" for row in rows if row.error]
    if comparison.judging:
        remarks += _on_the_judge(comparison.judging)
    for remark in [*remarks, *comparison.notes]:
        show(remark)


def show_list(comparisons: Sequence[Comparison]) -> None:
    if not comparisons:
        say("There are no comparisons yet. Try `modelyard compare RUN --data FILE`.")
        return
    rows = (
        (
            each.comparison_id,
            f"{each.timestamp.astimezone():%Y-%m-%d %H:%M}",
            each.status,
            len(each.rows),
            each.data_name,
            each.error or each.verdict,
        )
        for each in comparisons
    )
    show_table(["id", "started", "status", "candidates", "data", "answer"], rows)


def _doing(comparison: Comparison) -> str:
    if (step := comparison.progress) is None:
        return "Waiting for the scorer." if comparison.status == "queued" else ""
    return f"{step.doing}: {step.done:,} of {step.total:,}" if step.total else step.doing


def _estimate(value: float | None, interval: Interval | None, form: str) -> str | None:
    if value is None:
        return None
    ends = f" ({interval[0]:{form}} to {interval[1]:{form}})" if interval else ""
    return f"{value:{form}}{ends}"


def _on_the_judge(judging: Judging) -> list[str]:
    if judging.labelled_by == "person":
        return [f"Win rates rest on your votes, on {judging.pairs:,} pairs."]
    said = [
        f"Win rates are model-labelled, by {judging.name}: {judging.pairs:,} pairs, from "
        f"{judging.calls:,} calls and {judging.cached:,} cached answers."
    ]
    if judging.self_agreement is not None:
        said += [f"It agreed with itself in both orders on {judging.self_agreement:.0%} of them."]
    if judging.own_agreement is not None:
        said += [f"It agreed with {judging.own_agreement:.0%} of your {judging.own_votes} votes."]
    if judging.length_bias is not None:
        said += [f"It gave twice the length {judging.length_bias:+.0%}, which was taken out."]
    troubles = {
        "429s": judging.rate_limited,
        "time-outs": judging.timeouts,
        "other errors": judging.errors,
        "unparsable answers": judging.unparsable,
        "replies that addressed it, and lost": judging.steering,
    }
    if met := "; ".join(f"{name}: {count:,}" for name, count in troubles.items() if count):
        said += [f"Its troubles were {met}."]
    return said
