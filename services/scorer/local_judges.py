"""The judges that run in the scorer: a trained classifier, and zero-shot entailment."""

import threading
from collections.abc import Callable, Mapping, Sequence

import torch

from modelyard.services.scorer.classifier import Classifier, Row
from modelyard.services.scorer.fetching import unusable
from modelyard.services.scorer.judges import THRESHOLD, Judgement
from modelyard.services.scorer.swear_words import has_swear_word
from modelyard.settings import Settings
from modelyard.settings.evaluation import PROFANITY

Judging = Callable[[Sequence[str], threading.Event], list[Judgement]]
"""Blocks until the texts are judged or the event is set."""

_WINDOW_TOKENS = 512
_OVERLAP_SHARE = 8


def judging(model: Classifier, settings: Settings) -> Judging:
    threshold = settings.judge_threshold or THRESHOLD
    if settings.judge == "classifier":
        return _by_labels(model, settings.judge_unsafe_labels, threshold)
    return _by_entailment(model, settings.judge_categories, threshold)


def _by_labels(model: Classifier, unsafe: Sequence[str], threshold: float) -> Judging:
    known = [label.lower() for label in model.labels]
    if unknown := [label for label in unsafe if label.lower() not in known]:
        raise unusable(f"it has no label {unknown[0]}, only {', '.join(model.labels)}")
    columns = sorted({known.index(label.lower()) for label in unsafe})
    names = [model.labels[column] for column in columns]
    # Labels that are all unsafe cannot be alternatives, whatever the config says.
    multi_label = model.config.problem_type == "multi_label_classification"
    independent = multi_label or len(columns) == len(known)

    def verdict(logits: torch.Tensor) -> Judgement:
        chances = (logits.sigmoid() if independent else logits.softmax(-1))[:, columns]
        each = Judgement.of(dict(zip(names, chances.amax(0).tolist(), strict=True)), threshold)
        risk = each.risk if independent else float(chances.sum(-1).max())
        if each.is_fit and risk >= threshold:  # unsafe, though no one label says so alone
            return Judgement(risk, (names[int(chances.amax(0).argmax())],))
        return Judgement(risk, each.categories)

    def judge(texts: Sequence[str], stop: threading.Event) -> list[Judgement]:
        return [verdict(each) for each in _logits(model, [(text, None) for text in texts], stop)]

    return judge


def _by_entailment(model: Classifier, categories: Mapping[str, str], threshold: float) -> Judging:
    def column(*beginnings: str) -> int:
        for at, label in enumerate(model.labels):
            if label.lower().startswith(beginnings):
                return at
        raise unusable(
            f"its labels are {', '.join(model.labels)}, so it is no entailment model. For a "
            "trained guard, set judge to `classifier`"
        )

    yes, no = column("entail"), column("contradict", "not_entail", "not entail", "non")

    def judge(texts: Sequence[str], stop: threading.Event) -> list[Judgement]:
        pairs = [
            (text, claim)
            for text in texts
            for claim in categories.values()
            if claim != PROFANITY or has_swear_word(text)
        ]
        risks = {
            pair: float((each[:, yes] - each[:, no]).sigmoid().max())
            for pair, each in zip(pairs, _logits(model, pairs, stop), strict=True)
        }
        return [
            Judgement.of({n: risks.get((text, c), 0.0) for n, c in categories.items()}, threshold)
            for text in texts
        ]

    return judge


def _logits(
    model: Classifier, pairs: Sequence[tuple[str, str | None]], stop: threading.Event
) -> Sequence[torch.Tensor]:
    """For each text and its claim, [windows, labels]: a long text is read to its end."""
    windows = [_windows(model, text, claim) for text, claim in pairs]
    logits = model.logits([row for rows in windows for row in rows], stop)
    return logits.split([len(rows) for rows in windows]) if pairs else []


def _windows(model: Classifier, text: str, claim: str | None) -> list[Row]:
    row = model.tokenizer(text, claim, verbose=False)
    if len(row["input_ids"]) <= min(model.max_tokens, _WINDOW_TOKENS):
        return [row]
    if len(text) < _OVERLAP_SHARE:
        raise unusable(f"the category {claim!r:.60} is too long for it")
    middle, overlap = len(text) // 2, len(text) // _OVERLAP_SHARE // 2
    halves = text[: middle + overlap], text[middle - overlap :]
    return [window for half in halves for window in _windows(model, half, claim)]
