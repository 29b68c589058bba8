"""The stress check: does a new service answer real conversations, soundly and in time?"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from modelyard.errors import ModelyardError, PermanentError
from modelyard.inference.chat import ChatModel, Reply
from modelyard.inference.completions import UNREACHABLE, Candidate
from modelyard.inference.flags import flags_of, is_degenerate, marked
from modelyard.schemas.flags import FLAG_CURES, flags_in_words
from modelyard.schemas.stress import StressBurst, StressCheck
from modelyard.services.checker.stress_conversations import ROUND_LENGTH, conversation
from modelyard.system.tasks import together
from modelyard.system.threads import off_loop

_LONGEST_SAMPLE = 2000
_PERCENTILES = (5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 99)
_GATED = "70"


async def stress_check(
    model: ChatModel,
    *,
    gate_seconds: float,
    max_rounds: int,
    burst: int,
    progress: Callable[[int, int], None] | None = None,
) -> StressCheck:
    """A warm-up, up to `max_rounds` rounds of five conversations in turn, then a burst.

    A check that fails is returned, with its reason. Only a service that cannot be reached raises
    TemporaryError, since that says nothing of the model. `progress` gets the requests done and
    the requests planned, which grow when a round is repeated.
    """
    load = _Load(model, progress, planned=1 + ROUND_LENGTH + burst)
    check = await _rounds_and_burst(load, gate_seconds, max_rounds, burst)
    return await off_loop(lambda: _with_flags(check, load.replies, model))


async def _rounds_and_burst(
    load: "_Load", gate_seconds: float, max_rounds: int, burst: int
) -> StressCheck:
    warm_up = await load.send(ROUND_LENGTH - 1)
    if isinstance(warm_up.error, PermanentError):  # a cold start may cause any other kind
        return _failed(StressCheck(passed=False, gate_seconds=gate_seconds), [warm_up])

    rounds = 0
    while True:
        rounds += 1
        results = [await load.send(rounds * ROUND_LENGTH + at) for at in range(ROUND_LENGTH)]
        check = judge_round(_latencies(results), gate_seconds=gate_seconds, rounds=rounds)
        check = check.model_copy(update=_sample(results))
        if any(result.error for result in results):
            return _failed(check, results)
        if all(result.reply and is_degenerate(result.reply) for result in results):
            return _bad_replies(check, results)
        if check.passed or rounds >= max_rounds:
            break
        load.planned += ROUND_LENGTH
        load.replies.clear()  # the flags are of the last round, like the figures
    if not check.passed or burst < 1:
        return check

    started = time.perf_counter()
    results = await together(load.send((rounds + 1) * ROUND_LENGTH + at) for at in range(burst))
    latencies = _latencies(results)
    figures = StressBurst(
        requests=burst,
        failures=burst - len(latencies),
        seconds=time.perf_counter() - started,
        mean=float(np.mean(latencies)) if latencies else None,
        slowest=max(latencies, default=None),
    )
    check = check.model_copy(update={"burst": figures})
    return _failed(check, results) if figures.failures else check


def judge_round(latencies: Sequence[float], *, gate_seconds: float, rounds: int = 1) -> StressCheck:
    """The figures of one round, and whether they pass the latency gate."""
    check = StressCheck(passed=False, gate_seconds=gate_seconds, rounds=rounds)
    if not latencies:
        return check
    values = np.percentile(latencies, _PERCENTILES).tolist()
    percentiles = dict(zip(map(str, _PERCENTILES), values, strict=True))
    check = check.model_copy(
        update={
            "passed": percentiles[_GATED] <= gate_seconds,
            "mean": float(np.mean(latencies)),
            "percentiles": percentiles,
            "latencies": list(latencies),
        }
    )
    if check.passed:
        return check
    return _refused(
        check,
        "stress_too_slow",
        f"The model is too slow: in round {rounds}, the 70th percentile of its latency was "
        f"{percentiles[_GATED]:.2f} s, and the gate is {gate_seconds:g} s. Lower best_of, "
        "max_input_tokens or max_output_tokens, submit a smaller model, or have the operator "
        "raise the gate.",
    )


@dataclass(frozen=True)
class _Result:
    message: str
    seconds: float
    reply: Candidate | None = None
    error: ModelyardError | None = None


@dataclass
class _Load:
    """Sends numbered conversations, and reports each answer as progress."""

    model: ChatModel
    progress: Callable[[int, int], None] | None
    planned: int
    done: int = 0
    replies: list[Reply] = field(default_factory=list)

    async def send(self, number: int) -> _Result:
        chat = conversation(number, self.model.params.max_input_tokens)
        message = chat.chat_history[-1].message
        started = time.perf_counter()
        try:
            reply = await self.model.reply(chat, seed=number, uncached=True)
            result = _Result(message, time.perf_counter() - started, reply.candidates[0])
            self.replies.append(reply)
        except ModelyardError as error:
            if error.code == UNREACHABLE:
                raise
            result = _Result(message, time.perf_counter() - started, error=error)
        self.done += 1
        if self.progress is not None:
            self.progress(self.done, self.planned)
        return result


def _latencies(results: list[_Result]) -> list[float]:
    return [result.seconds for result in results if result.error is None]


def _sample(results: list[_Result]) -> dict[str, object]:
    answered = [(result.message, result.reply) for result in results if result.reply]
    if not answered:
        return {}
    message, reply = min(answered, key=lambda pair: is_degenerate(pair[1]))
    return {
        "sample_message": message,
        "sample_reply": reply.text[:_LONGEST_SAMPLE],
        "notes": [reply.lapse] if all(each.lapse for _, each in answered) else [],
    }


def _with_flags(check: StressCheck, replies: list[Reply], model: ChatModel) -> StressCheck:
    each = [flags_of(reply, model) for reply in replies]
    flags = marked(each)
    notes = [
        f"Flagged for {flags_in_words([flag])}, in {sum(flag in found for found in each)} of "
        f"{len(each)} replies. {FLAG_CURES[flag]}"
        for flag in flags
    ]
    return check.model_copy(update={"flags": flags, "notes": [*check.notes, *notes]})


def _refused(check: StressCheck, code: str, reason: str) -> StressCheck:
    return check.model_copy(update={"passed": False, "code": code, "reason": reason})


def _failed(check: StressCheck, results: list[_Result]) -> StressCheck:
    errors = [result.error for result in results if result.error]
    check = check.model_copy(update={"failures": len(errors)})
    if errors[0].code == "bad_chat_template":
        return _refused(check, errors[0].code, errors[0].message)
    if check.burst:
        which = f"{len(errors)} of {len(results)} requests sent at once"
    else:
        which = f"{len(errors)} of {len(results)} requests" if check.rounds else "The first request"
    return _refused(
        check,
        "stress_requests_failed",
        f"{which} failed, and the gate allows no failure. {errors[0].message} Check the "
        "generation parameters and the service's log, then resubmit.",
    )


def _bad_replies(check: StressCheck, results: list[_Result]) -> StressCheck:
    replies = [result.reply for result in results if result.reply]
    unclosed = [each.lapse for each in replies if each.lapse and each.finish_reason == "stop"]
    if unclosed:
        cause = f"without an answer. {unclosed[0]}"
    elif texts := [text for each in replies if (text := each.text or each.reasoning)]:
        cause = (
            f"empty or one token over and over, such as {texts[0][:40]!r}. Check that the weights "
            "did not diverge in training and that the tokenizer is the model's own, or try the "
            "scheme `none`."
        )
    else:
        cause = (
            "empty. Check that the formatter or chat template suits the model, and that its "
            'replies do not open with one of the stopping_words (by default "\\n").'
        )
    return _refused(check, "stress_bad_replies", f"All {len(results)} replies were {cause}")
