"""Counts requests, their time and their tokens for each model, in a bounded number of series."""

import contextlib
import time
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial

from modelyard.errors import PermanentError
from modelyard.inference.meter import Meter, Reading
from modelyard.worker import metrics

OTHERS = "(others)"

_MOST_MODELS = 200
_IDLE_SECONDS = 3600
_OUTCOMES = ("ok", "refused", "failed", "abandoned")
_SERIES = (
    *((metrics.MODEL_REQUESTS, [outcome]) for outcome in _OUTCOMES),
    (metrics.MODEL_TOKENS, ["prompt"]),
    (metrics.MODEL_TOKENS, ["completion"]),
    (metrics.MODEL_SECONDS, []),
    (metrics.MODEL_FIRST_TOKEN_SECONDS, []),
)
"""Those of one model, with their other labels."""


class Traffic:
    """Past `most` models, a new one takes the place of one that is idle, or counts as OTHERS."""

    def __init__(self, most: int = _MOST_MODELS, idle_seconds: float = _IDLE_SECONDS) -> None:
        self._most = most
        self._idle_seconds = idle_seconds
        self._used: OrderedDict[str, float] = OrderedDict()

    def meter(self, submission_id: str) -> Meter:
        return partial(self._metered, submission_id)

    @contextlib.contextmanager
    def _metered(self, submission_id: str) -> Iterator[Reading]:
        reading, began, outcome = Reading(), time.monotonic(), "abandoned"
        try:
            yield reading
            outcome = {2: "ok", 4: "refused"}.get(reading.status // 100, "failed")
        except Exception as error:
            outcome = "refused" if isinstance(error, PermanentError) else "failed"
            raise
        finally:
            self._count(self._label(submission_id), reading, began, outcome)

    def _count(self, model: str, reading: Reading, began: float, outcome: str) -> None:
        for metric, labels in _SERIES:  # all at once, as a series that is born at 1 has no rate
            metric.labels(model, *labels)
        metrics.MODEL_REQUESTS.labels(model, outcome).inc()
        metrics.MODEL_TOKENS.labels(model, "prompt").inc(reading.prompt_tokens)
        metrics.MODEL_TOKENS.labels(model, "completion").inc(reading.completion_tokens)
        if outcome == "ok":
            metrics.MODEL_SECONDS.labels(model).observe(time.monotonic() - began)
        if reading.first_token_at:
            metrics.MODEL_FIRST_TOKEN_SECONDS.labels(model).observe(reading.first_token_at - began)

    def _label(self, submission_id: str) -> str:
        moment = time.monotonic()
        if submission_id not in self._used and len(self._used) >= self._most:
            idlest, used = next(iter(self._used.items()))
            if moment - used < self._idle_seconds:
                return OTHERS
            del self._used[idlest]
            for metric, labels in _SERIES:
                metric.remove(idlest, *labels)
        self._used[submission_id] = moment
        self._used.move_to_end(submission_id)
        return submission_id
