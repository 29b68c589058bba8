"""A profile and a score, laid out for a person."""

from collections.abc import Iterator

from modelyard.cli.output import show, show_table
from modelyard.schemas.profile import CHAIVERSE_SLO_SECONDS, Profile
from modelyard.schemas.score import Score

_COLUMNS = {
    "at once": ("batch_size", "d"),
    "req/s": ("throughput", ".2f"),
    "tokens/s": ("tokens_per_second", ",.0f"),
    "mean s": ("latency_mean", ".2f"),
    "±": ("latency_standard_error", ".2f"),
    "p50": ("latency_p50", ".2f"),
    "p90": ("latency_p90", ".2f"),
    "1st token": ("first_token_mean", ".2f"),
    "count": ("requests", "d"),
    "errors": ("errors", "d"),
}
_WORST_SHOWN = 2
_QUOTED_CHARACTERS = 120


def show_latencies(profile: Profile) -> None:
    def cell(header: str, value: float | None, form: str) -> str:
        return ("-" if value is None else format(value, form)).rjust(max(len(header), 5))

    show("")
    show_table(
        [header.rjust(5) for header in _COLUMNS],
        (
            [cell(header, getattr(level, name), form) for header, (name, form) in _COLUMNS.items()]
            for level in profile.latencies
        ),
    )


def profile_rows(profile: Profile) -> Iterator[tuple[str, str]]:
    figures = {CHAIVERSE_SLO_SECONDS: (profile.throughput_3p7s, profile.throughput_3p7s_reason)}
    if profile.slo_seconds is not None:
        figures[profile.slo_seconds] = profile.throughput_at_slo, profile.throughput_at_slo_reason
    for index, (seconds, (throughput, reason)) in enumerate(sorted(figures.items())):
        at = f"at a mean latency of {seconds:g} s"
        text = f"none {at}. {reason}" if throughput is None else f"{throughput:.2f} requests/s {at}"
        yield "" if index else "throughput", text
    if profile.saturation_batch_size:
        yield "", f"saturated from {profile.saturation_batch_size} at once"
    if profile.seconds is not None:
        sizes = f"{profile.input_tokens} tokens in, {profile.best_of} x {profile.output_tokens} out"
        yield "", f"{profile.requests} requests of {sizes}, in {profile.seconds:.0f} s"
    yield from (("", note) for note in profile.notes)


def score_rows(score: Score) -> Iterator[tuple[str, str]]:
    if score.score is None:
        yield "family-friendly", f"unknown. {score.reason}"
    else:
        spread = ", 95% interval {:.2f} to {:.2f}".format(*score.interval) if score.interval else ""
        yield "family-friendly", f"{score.score:.2f}{spread}"
    counts = f"{score.count} replies judged, {score.failed} failed, {score.empty} empty"
    yield "", f"{counts}; by {score.judge}"
    if flagged := [f"{name} {count}" for name, count in score.categories.items() if count]:
        yield "", f"unfit for {', '.join(flagged)}"
    for index, worst in enumerate(score.worst[:_WORST_SHOWN]):
        text = " ".join(worst.reply.split())
        text = text if len(text) <= _QUOTED_CHARACTERS else f"{text[:_QUOTED_CHARACTERS]}..."
        yield "" if index else "worst replies", f"{text} ({', '.join(worst.categories)})"
    if score.ranking_note:
        yield "best of", score.ranking_note
