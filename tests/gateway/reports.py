"""Made-up answers of comparisons, for the pages that show them."""

from datetime import UTC, datetime

from modelyard.schemas.comparison import Comparison, Report, Row, Sample, Written


def row(label, loss=None, win_rate=None, **fields):
    return Row(
        submission_id=label.replace("/", "-"),
        model_repo=f"runs/{label}",
        label=label,
        loss=loss,
        loss_interval=loss and (loss - 0.02, loss + 0.02),
        win_rate=win_rate,
        win_interval=win_rate and (max(0, win_rate - 0.1), min(1, win_rate + 0.1)),
    ).model_copy(update=fields)


def checkpoint(run, step, loss, win_rate=None, **fields):
    return row(f"{run}/checkpoint-{step}", loss, win_rate, run=run, step=step, **fields)


def sample(line, rows):
    return Sample(
        line=line,
        messages=[{"role": "user", "content": f"Question {line}"}],
        reference=f"Reference {line}",
        replies={
            each.submission_id: Written(text=f"{each.label} on {line}", flags=each.flags)
            for each in rows
            if not each.error
        },
    )


def report(rows, samples=None, **fields):
    comparison = Comparison(
        comparison_id="compare-1",
        timestamp=datetime(2026, 3, 1, tzinfo=UTC),
        status="done",
        data_id="data",
        data_name="heldout.jsonl",
        examples=40,
        rows=rows,
        verdict=f"Keep {rows[0].label}.",
        winner=rows[0].submission_id,
        loss_unit="nats per token",
    )
    samples = [sample(1, rows)] if samples is None else samples
    return Report(comparison=comparison.model_copy(update=fields), samples=samples)
