"""Decides what an error means for a stage: fail it, try it again, or wait."""

import random
from functools import partial

from modelyard.errors import BlockedError, BusyError, ModelyardError, PermanentError, TemporaryError
from modelyard.schemas.events import StageFailed
from modelyard.schemas.stages import StagePaused, StageRun, never_fails

_LONGEST_MESSAGE = 2000


def setback(error: Exception, run: StageRun, max_attempts: int) -> StagePaused | StageFailed:
    if not isinstance(error, ModelyardError):
        error = ModelyardError(
            "internal_error",
            f"modelyard met an error of its own ({type(error).__name__}: {error}). "
            "The service's log has the traceback.",
        )
    message = error.message[:_LONGEST_MESSAGE]
    paused = partial(StagePaused, stage=run.name, code=error.code, note=message)
    if isinstance(error, BusyError | BlockedError):
        return paused(state="waiting", blocked=isinstance(error, BlockedError))
    spent = run.fruitless_attempts >= max_attempts
    if never_fails(run.name):
        # Giving up would leave a GPU running, so these alert the operator and go on.
        alert = spent or not isinstance(error, TemporaryError)
        return paused(state="retrying", blocked=alert)
    if isinstance(error, PermanentError):
        return StageFailed(stage=run.name, code=error.code, message=message)
    if spent:
        message = f"{message} Gave up after {run.attempts} attempts."
        return StageFailed(stage=run.name, code=error.code, message=message)
    return paused(state="retrying")


def backoff(tries: int, longest: float) -> float:
    """Seconds to pause after this many tries: doubling up to `longest`, less up to half."""
    return min(longest, 2.0 ** min(tries - 1, 16)) * random.uniform(0.5, 1)
