"""One sample of a model, whole or piece by piece: its reasoning, its answer, and how it ended."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, zip_longest
from statistics import fmean
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel

from modelyard.inference.request import CompletionRequest
from modelyard.inference.stop_words import StopFilter

Part = Literal["thinking", "call"]

_RAN_OUT = (
    "The reply's tokens ran out {}. Raise a request's max_tokens, or submit with more "
    "max_output_tokens or the preset assistant."
)
_LAPSES = {
    ("thinking", "length"): _RAN_OUT.format("while the model was thinking, so it gave no answer"),
    ("call", "length"): _RAN_OUT.format("within a tool call, which was left out"),
    ("thinking", "stop"): "The model ended its turn without closing its thinking, so it gave no "
    "answer. If it was tuned on replies that do not think, give it a template that opens none.",
}


class Score(NamedTuple):
    token: str
    logprob: float | None
    """None for the first token of an echoed prompt."""
    likeliest: dict[str, float] | None

    @property
    def top_logprob(self) -> float | None:
        """That of the likeliest token in its place."""
        others = self.likeliest.values() if isinstance(self.likeliest, dict) else ()
        return max((each for each in others if isinstance(each, int | float)), default=None)


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """A JSON object."""


@dataclass(frozen=True)
class Delta:
    """More of sample `index`. Its text is empty while a possible stop word is held back."""

    index: int
    text: str
    finish_reason: str | None = None
    reasoning: str = ""
    lead: str = ""
    """Once, as the answer starts: all that came before it, with its markup."""
    scores: tuple[Score, ...] = ()
    """Of the answer's tokens, if the server gives them."""
    call: ToolCall | None = None
    stop_word: str | None = None
    ended_in: Part | None = None
    """With the finish reason, if the sample did not get through that part."""

    @property
    def is_news(self) -> bool:
        return bool(self.text or self.reasoning or self.call or self.finish_reason)


@dataclass(frozen=True)
class Candidate:
    text: str
    tokens: list[str]
    """Up to and with the token that ended it. Empty if the server gives no log-probabilities."""
    mean_logprob: float | None
    finish_reason: str | None
    """`stop`, `length` or `tool_calls`."""
    reasoning: str = ""
    """What a thinking model wrote first. The other fields are of its answer alone."""
    stop_word: str | None = None
    calls: tuple[ToolCall, ...] = ()
    scores: tuple[Score, ...] = ()
    """Only if the request asked for them."""
    ended_in: Part | None = None
    mean_top_logprob: float | None = None
    """How sure the model was of each next token, whichever was then drawn."""

    @classmethod
    def of(cls, deltas: Sequence[Delta], request: CompletionRequest) -> Self:
        scores = tuple(score for delta in deltas for score in delta.scores)
        known = [score.logprob for score in scores if score.logprob is not None]
        tops = [top for score in scores if (top := score.top_logprob) is not None]
        return cls(
            text="".join(delta.text for delta in deltas),
            tokens=[score.token for score in scores],
            mean_logprob=fmean(known) if known else None,
            finish_reason=deltas[-1].finish_reason,
            reasoning="".join(delta.reasoning for delta in deltas),
            stop_word=deltas[-1].stop_word,
            calls=tuple(delta.call for delta in deltas if delta.call),
            scores=() if request.top_logprobs is None else scores,
            ended_in=deltas[-1].ended_in,
            mean_top_logprob=fmean(tops) if tops else None,
        )

    @property
    def lapse(self) -> str | None:
        """Why it lacks its answer or a tool call, if it does."""
        return _LAPSES.get((self.ended_in or "", self.finish_reason or ""))


class _Logprobs(BaseModel):
    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[Any] | None = None


class Choice(BaseModel):
    """A sample, or a piece of one, as a server sends it."""

    index: int = 0
    text: str
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None

    def scores(self) -> list[Score]:
        given = self.logprobs or _Logprobs()
        rows = zip_longest(given.tokens, given.token_logprobs, given.top_logprobs or ())
        return [Score(*row) for row in rows][: len(given.tokens)]


class SampleReader:
    """Gives a sample as a server would that knew every stop word, and where the answer starts."""

    def __init__(self, request: CompletionRequest) -> None:
        self._thinking, self._special = request.thinking, request.special_tokens
        self._stops = StopFilter([] if request.echo else request.params.stopping_words)
        self._text, self._reasoning = "", ""
        self._answer_at: int | None = None if request.thinking else 0
        self._scores: list[Score] = []
        self._scores_given = 0

    @property
    def token_count(self) -> int:
        """0 if the server gives no log-probabilities."""
        return len(self._scores)

    def read(self, choice: Choice) -> Delta:
        """Give it no more once a delta has a finish reason."""
        last, answer, reasoning, lead = choice.finish_reason is not None, choice.text, "", ""
        self._text += choice.text
        self._scores += choice.scores()
        if self._thinking and self._answer_at is None:
            so_far, self._answer_at = self._thinking.split(self._text, last=last)
            reasoning, self._reasoning = so_far[len(self._reasoning) :], so_far
            if self._answer_at is None and not last:
                return Delta(choice.index, "", None, reasoning)
            is_cut = choice.finish_reason == "length" and self._answer_at == len(self._text)
            if self._answer_at is None or (is_cut and self._text.strip()):
                ending = choice.finish_reason
                return Delta(choice.index, "", ending, reasoning, self._text, ended_in="thinking")
            lead, answer = self._text[: self._answer_at], self._text[self._answer_at :]
            if lead.strip():
                self._scores_given = bisect_right(self._token_ends(), self._answer_at)

        text = self._stops.feed(answer, last=last)
        text = self._special.sub("", text) if self._special else text
        if word := self._stops.word:
            self._forget_tokens_after(word)
        elif isinstance(choice.stop_reason, str):
            word = choice.stop_reason
        scores, self._scores_given = self._scores[self._scores_given :], len(self._scores)
        finish_reason = "stop" if word else choice.finish_reason
        return Delta(choice.index, text, finish_reason, reasoning, lead, tuple(scores), None, word)

    def _forget_tokens_after(self, word: str) -> None:
        # Tokens may not spell the text exactly (half characters, special tokens), so look in both.
        spelled = "".join(score.token for score in self._scores)
        if (start := spelled.find(word, self._answer_at)) < 0:
            start = self._text.find(word, self._answer_at)
        del self._scores[bisect_left(self._token_ends(), start + len(word)) + 1 :]

    def _token_ends(self) -> list[int]:
        return list(accumulate(len(score.token) for score in self._scores))
