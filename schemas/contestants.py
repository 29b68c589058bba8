"""A comparison's candidates as people see them: their names, and their replies side by side."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import PurePosixPath

from modelyard.schemas.comparison import Comparison, Row, Sample, Written
from modelyard.schemas.examples import Example
from modelyard.schemas.record import Record
from modelyard.schemas.upload import UPLOAD_PREFIX

_MOST_SAMPLES = 200


def rows_of(records: Sequence[Record]) -> tuple[Row, ...]:
    return tuple(
        Row(
            submission_id=record.submission_id,
            model_repo=record.model_repo,
            label=label,
            run=record.submission.training.run if record.submission.training else None,
            step=record.step,
            eval_loss=record.eval_loss,
        )
        for record, label in zip(records, _labels(records), strict=True)
    )


def samples_of(
    comparison: Comparison,
    examples: Sequence[Example],
    replies: Mapping[str, Mapping[int, Written]],
) -> list[Sample]:
    """Where the best two differ most comes first, as it is between them that one chooses."""
    names = [row.submission_id for row in comparison.rows if row.submission_id in replies]
    samples = [
        Sample(line=example.line, messages=example.asked, reference=example.reference, replies=said)
        for number, example in enumerate(examples)
        if (said := {name: replies[name][number] for name in names if number in replies[name]})
    ]
    return sorted(samples, key=_likeness)[:_MOST_SAMPLES]


def _likeness(sample: Sample) -> float:
    """The share of their triples of letters that the first two replies have in common."""
    texts = [reply.text.casefold() for reply in islice(sample.replies.values(), 2)]
    best, other = ({it[at : at + 3] for at in range(len(it))} for it in (texts[0], texts[-1]))
    return len(best & other) / len(best | other) if best or other else 1


def _labels(records: Sequence[Record]) -> list[str]:
    runs = {record.submission.training.run for record in records if record.submission.training}
    names = list(map(_with_its_run if len(runs) > 1 else _own_name, records))
    counts = Counter(names)
    return [n if counts[n] == 1 else r.submission_id for n, r in zip(names, records, strict=True)]


def _own_name(record: Record) -> str:
    folder = PurePosixPath(record.model_repo.removeprefix(UPLOAD_PREFIX)).name
    return record.submission.model_name or folder


def _with_its_run(record: Record) -> str:
    training = record.submission.training
    name = _own_name(record)
    return f"{training.run}/{name}" if training and training.run != name else name
