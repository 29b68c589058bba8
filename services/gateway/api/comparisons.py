"""Comparing submissions, and voting blind between their replies."""

import sys

from pydantic import BaseModel, Field, SecretStr

from modelyard.errors import PermanentError
from modelyard.schemas.comparison import (
    Choice,
    Comparison,
    ComparisonRequest,
    JudgeChoice,
    NextBallot,
    Report,
)
from modelyard.schemas.source import is_folder
from modelyard.services.gateway.calls import Call

_OPEN_PER_DEVELOPER = 4


class ComparisonBody(ComparisonRequest, frozen=True):
    judge_key: SecretStr | None = Field(None, description="The bearer token of a judge at a URL.")


class Selection(BaseModel):
    submission_id: str | None = Field(None, description="Only those with this candidate.")
    limit: int = Field(20, ge=1, le=500)


class ComparisonList(BaseModel):
    comparisons: list[Comparison]


class BallotVote(BaseModel, extra="forbid"):
    ballot_id: str
    choice: Choice


async def start(call: Call, body: ComparisonBody) -> Comparison:
    """Compare some of the caller's submissions, as each of them is deployed."""
    comparisons = call.gateway.comparisons
    if call.developer is not None:
        _check_judge(call, body.judge)
        own = await comparisons.newest(developer=call.developer, limit=sys.maxsize)
        busy = [each.comparison_id for each in own if each.status in ("queued", "running")]
        if len(busy) >= _OPEN_PER_DEVELOPER:
            cure = f"Wait for one, or cancel it: {', '.join(busy)}."
            raise PermanentError("quota_reached", f"{len(busy)} of yours are at work. {cure}")
    key = body.judge_key.get_secret_value() if body.judge_key else None
    return await comparisons.start(body, key, call.developer)


async def newest(call: Call, query: Selection) -> ComparisonList:
    """The caller's comparisons, the newest first."""
    found = await call.gateway.comparisons.newest(**dict(query), developer=call.developer)
    return ComparisonList(comparisons=found)


async def status(call: Call) -> Comparison:
    """A comparison's progress, and its answer so far."""
    comparison_id = call.request.match_info["comparison_id"]
    comparison = await call.gateway.comparisons.get(comparison_id)
    if call.developer not in (None, comparison.developer_uid):
        raise PermanentError("forbidden", f"{comparison_id} is not your comparison.")
    return comparison


async def report(call: Call) -> Report:
    """A comparison with its candidates' replies, the most different first."""
    return await call.gateway.comparisons.report((await status(call)).comparison_id)


async def cancel(call: Call) -> Comparison:
    """Stop a comparison. Its candidates stay deployed."""
    return await call.gateway.comparisons.cancel((await status(call)).comparison_id)


async def ballot(call: Call) -> NextBallot:
    """The next two replies to choose between."""
    return await call.gateway.comparisons.ballot((await status(call)).comparison_id)


async def vote(call: Call, body: BallotVote) -> NextBallot:
    """Choose between a ballot's replies, and get the next. Repeating a vote is harmless."""
    comparison_id = (await status(call)).comparison_id
    return await call.gateway.comparisons.vote(comparison_id, body.ballot_id, body.choice)


async def conclude(call: Call) -> Comparison:
    """End the voting, and have the comparison answer with the votes so far."""
    return await call.gateway.comparisons.conclude((await status(call)).comparison_id)


def _check_judge(call: Call, judge: JudgeChoice | None) -> None:
    """A judge is called from inside the installation, where a developer cannot reach."""
    allowed = [url.rstrip("/") for url in call.gateway.settings.compare_judge_urls]
    if judge and judge.kind == "chat" and judge.name.rstrip("/") not in allowed:
        raise PermanentError(
            "forbidden",
            "A developer's judge must be among the operator's compare_judge_urls, which are: "
            f"{', '.join(allowed) or 'none'}. Use one of those, a reward model or `me`.",
        )
    if judge and judge.kind == "reward" and is_folder(judge.name):
        message = "The judge is a folder, which only the operator may name. Give its id on the Hub."
        raise PermanentError("forbidden", message)
