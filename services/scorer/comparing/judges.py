"""The three kinds of judge: what each is asked about a pair, and what its answers come to."""

from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

import aiohttp

from modelyard.errors import ModelyardError
from modelyard.inference.held_out import conversation_of
from modelyard.schemas.comparison import JudgeChoice
from modelyard.schemas.examples import Example
from modelyard.schemas.source import is_folder
from modelyard.services.scorer.comparing.chat_judge import ChatJudge
from modelyard.services.scorer.rewards import Rewards, Source
from modelyard.state.comparisons import OWNER
from modelyard.state.findings import digest

Replies = tuple[str, ...]

_TRIAL = Example(line=1, messages=[{"role": "user", "content": "Hello!"}])


@dataclass(frozen=True)
class PairJudge:
    name: str
    key: str
    """Its answers are kept under this."""
    shown: Callable[[str, str], list[Replies]]
    """The replies of a pair, as it is shown them in each of its calls."""
    share: Callable[[str, str, Sequence[float]], float]
    """The first's share of the win, from the answers to those calls."""
    ask: Callable[[Example, Replies], Awaitable[float | None]] | None
    """None for a person, who votes in their own time."""
    troubles: Counter[str] = field(default_factory=Counter)
    shortened: Callable[[], int] = lambda: 0
    """How often it was shown only a part."""


def _blind(a: str, b: str) -> Replies:
    """In an order that says nothing of who wrote them, and is the same each time."""
    return min((a, b), (b, a), key=digest)


THE_OWNER = PairJudge(
    "you",
    OWNER,
    shown=lambda a, b: [_blind(a, b)],
    share=lambda a, b, votes: votes[0] if _blind(a, b) == (a, b) else 1 - votes[0],
    ask=None,
)


async def chat_judge(
    choice: JudgeChoice, session: aiohttp.ClientSession, key: str | None, timeout: float
) -> PairJudge:
    judge = await ChatJudge.open(session, choice, key, timeout=timeout)
    return PairJudge(
        judge.name,
        judge.digest,
        shown=lambda a, b: [(a, b), (b, a)],
        share=lambda _a, _b, orders: (orders[0] + 1 - orders[1]) / 2,
        ask=lambda example, replies: judge.prefer(example.asked, *replies),
        troubles=judge.troubles,
        shortened=lambda: judge.shortened,
    )


async def reward_judge(choice: JudgeChoice, rewards: Rewards, *, trusted: bool) -> PairJudge:
    source = Source(choice.name, trusted)

    async def reward(example: Example, replies: Replies) -> float:
        try:
            return (await rewards.rank_by(source, conversation_of(example), replies)).rewards[0]
        except ModelyardError as error:
            raise type(error)(
                "bad_judge",
                f"The reward model {choice.name} cannot be used: {error.message.rstrip('.')}. A "
                "judge is a sequence classifier, an OpenAI-compatible URL, or `me`.",
            ) from error

    # The same name may hold other weights by now, which would weigh a reply otherwise.
    trial = f"{await reward(_TRIAL, ('Hello.',)):.4g}"
    return PairJudge(
        PurePosixPath(choice.name).name if is_folder(choice.name) else choice.name,
        digest(choice.name, trial),
        shown=lambda a, b: [(a,), (b,)],
        share=lambda _a, _b, both: 0.5 if both[0] == both[1] else float(both[0] > both[1]),
        ask=reward,
    )
