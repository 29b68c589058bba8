"""A record, laid out for a person."""

from collections.abc import Iterator, Mapping, Sequence

import typer

from modelyard.cli.evaluation_view import profile_rows, score_rows, show_latencies
from modelyard.cli.output import show_json, show_table, status_in_words
from modelyard.schemas.flags import flags_in_words
from modelyard.schemas.record import Record
from modelyard.schemas.stages import EVALUATION_OF, StageRun
from modelyard.schemas.stress import StressCheck

_MOST_NAMED = 5


def show_record(record: Record, *, as_json: bool, sample: tuple[str, str] | None = None) -> None:
    """`sample` is a message and the model's reply to it."""
    if as_json:
        show_json(_as_json(record, sample))
    else:
        chat = zip(("you", "model"), sample or (), strict=False)
        show_table(None, [*_rows(record), *_result_rows(record), *chat])
        if record.profile:
            show_latencies(record.profile)


def conclude(record: Record, *, as_json: bool, sample: tuple[str, str] | None = None) -> None:
    """Print the record of a submission that was meant to deploy, and fail if it cannot."""
    show_record(record, as_json=as_json, sample=sample)
    if record.status not in ("pending", "deployed"):
        raise typer.Exit(1)


def show_records(
    records: Sequence[Record],
    *,
    as_json: bool,
    samples: Mapping[str, tuple[str, str]] | None = None,
) -> None:
    """A row for each, with why it failed or else its flags and its sample reply."""
    samples = samples or {}
    if as_json:
        show_json([_as_json(record, samples.get(record.submission_id)) for record in records])
        return

    def note(record: Record) -> str:
        if record.error and record.status != "torndown":
            return f"{record.error.stage} failed: {record.error.message}"
        flagged = f"flagged for {flags_in_words(record.flags)}" if record.flags else ""
        return ": ".join(filter(None, [flagged, samples.get(record.submission_id, ("", ""))[1]]))

    headers = ["submission", "name", "status", "stage"] + ["result"] * any(map(note, records))
    rows = (
        (r.submission_id, r.submission.model_name, status_in_words(r), r.stage, note(r))
        for r in records
    )
    if records:
        lines = ([cell and " ".join(cell.split()) for cell in row[: len(headers)]] for row in rows)
        show_table(headers, lines)


def conclude_all(
    records: Sequence[Record],
    *,
    as_json: bool,
    samples: Mapping[str, tuple[str, str]] | None = None,
) -> None:
    show_records(records, as_json=as_json, samples=samples)
    if any(record.status not in ("pending", "deployed") for record in records):
        raise typer.Exit(1)


def stages_shown(record: Record) -> list[StageRun]:
    """A wake that is over is no part of how the submission was deployed."""
    return [r for r in record.stages if r.name != "wake" or r.state not in ("done", "cancelled")]


def stage_summary(run: StageRun) -> str:
    facts = [f"{run.seconds:.1f} s"] if run.seconds is not None else []
    facts += [run.state] if run.state != "done" else []
    facts += [f"attempt {run.attempts}"] if run.attempts > 1 else []
    return ", ".join(facts) + (f": {run.note}" if run.note and run.is_open else "")


def stage_progress(record: Record, run: StageRun) -> str:
    """The summary, and for a stage that has started a service, where that runs."""
    where = None
    if run.state == "done" and run.name in ("deploy", "restore") and record.service:
        where = record.service.describe()
    elif run.state == "done" and run.name == "deploy_profiler" and record.profiles_live:
        where = "no room for a replica, so the live service is profiled"
    return stage_summary(run) + (f", {where}" if where else "")


def _as_json(record: Record, sample: tuple[str, str] | None) -> dict[str, object]:
    extra = zip(("sample_message", "sample_reply"), sample or (), strict=False)
    return record.as_json() | dict(extra)


def _rows(record: Record) -> Iterator[tuple[str, str]]:
    yield "submission", record.submission_id
    if record.submission.model_name:
        yield "name", record.submission.model_name
    if record.submission.sweep_id:
        yield "sweep", record.submission.sweep_id
    reason = None if record.error and record.status == "failed" else record.status_reason
    yield "status", record.status + (f": {reason}" if reason else "")
    if record.pinned:
        yield "", "pinned, so it is never retired"
    if record.flags:
        yield "flagged", flags_in_words(record.flags)
    if error := record.error:
        yield "error", f"{error.message} ({error.code}, at {error.stage})"
    yield from _failed_evaluation_rows(record)
    if record.reward_error:
        yield "warning", record.reward_error
    pinned = f" at {record.model_revision[:12]}" if record.model_revision else ""
    yield "model", record.model_repo + pinned
    if record.model:
        yield "", f"{record.model.architecture}, {record.model.num_parameters:,} parameters"
    yield from _weights_rows(record)
    if record.endpoint:
        served_by = f", {record.service.describe()}" if record.service else ""
        yield "endpoint", record.endpoint + served_by
    yield from _service_rows(record)
    sizes = f"{record.max_input_tokens} tokens in, {record.max_output_tokens} out"
    templates = "formatter" if record.formatter else "the model's chat template"
    yield (
        "prompts",
        f"{sizes}, best of {record.best_of}" + (f", {templates}" if record.model else ""),
    )
    for index, run in enumerate(stages_shown(record)):
        yield "" if index else "stages", f"{run.name:<15} {stage_summary(run)}"


def _weights_rows(record: Record) -> Iterator[tuple[str, str]]:
    if artifact := record.artifact:
        reused = ", reused" if artifact.reused else ""
        yield "artifact", f"{artifact.scheme}, {artifact.bytes / 1e6:,.1f} MB{reused}"
        if artifact.calibration:
            yield "", artifact.calibration.describe()
        fidelity = artifact.fidelity
        if fidelity.worst_tensor:
            yield "", f"worst error {fidelity.worst_relative_error:.2%} in {fidelity.worst_tensor}"
        if fidelity.kl is not None:
            yield "", f"KL {fidelity.kl:.3g}, top-1 agreement {fidelity.top1_agreement:.1%}"
    if adapter := record.adapter:
        rank = f", rank {adapter.rank}" if adapter.rank else ""
        base = adapter.base
        to = f" to a {base.kind} base of {base.bytes / 1e6:,.1f} MB" if base else ""
        yield "adapter", f"{adapter.how}{to}{rank}. {adapter.why}"


def _service_rows(record: Record) -> Iterator[tuple[str, str]]:
    if record.starting_stage == "wake":
        yield "", "being woken"
    elif record.is_asleep:
        yield "", "asleep: it holds no memory, and the next request wakes it"
    if context := record.service and record.service.context:
        whole = record.model and record.model.context_length
        of = f", of the model's {whole:,}" if whole and whole > context else ""
        yield "context", f"{context:,} tokens{of}"
    if others := record.service and record.service.shared_with:
        more = f" and {len(others) - _MOST_NAMED} more" if len(others) > _MOST_NAMED else ""
        yield "shared with", ", ".join(others[:_MOST_NAMED]) + more
    elif record.submission.alone:
        yield "shared with", "no other, as it asked to be alone"
    if record.device_seconds:
        yield "cost", f"{record.device_seconds:,.1f} device-seconds"


def _result_rows(record: Record) -> Iterator[tuple[str, str]]:
    if record.stress:
        yield from _stress_rows(record.stress)
    if record.profile:
        yield from profile_rows(record.profile)
    if record.family_friendly:
        yield from score_rows(record.family_friendly)


def _failed_evaluation_rows(record: Record) -> Iterator[tuple[str, str]]:
    """The record's `error` holds only the latest failure, and profile and score fail apart."""
    failed = [run for run in record.stages if run.state == "failed" and run.name in EVALUATION_OF]
    for run in failed:
        if record.error is None or record.error.stage != run.name:
            yield "error", f"{run.note} ({run.code}, at {run.name})"
    if failed and record.status == "deployed":
        yield "", f"To try again: modelyard retry {record.submission_id}"


def _stress_rows(stress: StressCheck) -> Iterator[tuple[str, str]]:
    verdict = "passed" if stress.passed else "failed"
    yield "stress", f"{verdict}, {stress.failures} failures, gate p70 <= {stress.gate_seconds:g} s"
    if stress.percentiles:
        some = (f"p{p} {stress.percentiles[p]:.2f} s" for p in ("50", "70", "90", "99"))
        yield "", f"mean {stress.mean:.2f} s, {', '.join(some)}"
    if stress.burst:
        yield "", f"{stress.burst.requests} at once in {stress.burst.seconds:.2f} s"
