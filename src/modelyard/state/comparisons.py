"""Comparisons: starting one, following it, voting in it and cancelling it."""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel

from modelyard.bus.layout import open_table
from modelyard.bus.tables import Table
from modelyard.errors import PermanentError
from modelyard.schemas.arena import Preference, Winner
from modelyard.schemas.comparison import (
    Ballot,
    Choice,
    Comparison,
    ComparisonRequest,
    NextBallot,
    Report,
)
from modelyard.schemas.contestants import rows_of, samples_of
from modelyard.schemas.events import ComparisonEnded, ComparisonRequested
from modelyard.schemas.record import Record
from modelyard.schemas.stages import now
from modelyard.state.findings import Findings, Ruling, digest, question_of
from modelyard.state.preferences import Preferences
from modelyard.state.requests import SourceToken
from modelyard.system.threads import off_loop

if TYPE_CHECKING:
    from modelyard.state import State

OWNER = "me"
"""The judge under which the owner's own votes are kept."""

BUILT_IN = "the built-in prompts"

_ID = re.compile(r"cmp-[0-9a-f]{10}")
_SHARES: dict[Choice, float] = {"first": 1.0, "second": 0.0, "tie": 0.5}
_WINNERS: dict[Choice, Winner] = {"first": "model_a", "second": "model_b", "tie": "tie"}


class Setups(BaseModel, frozen=True):
    """Where a candidate's findings are kept."""

    losses: str
    replies: str


class OpenBallot(BaseModel, frozen=True):
    ballot_id: str
    number: int
    first: str
    second: str
    """Submission ids."""
    judged: float | None = None
    """The first's share of the win, by the model judge."""


class Entry(BaseModel, frozen=True):
    """A comparison, and the bookkeeping that its owner is not shown."""

    format_version: Literal[1] = 1
    comparison: Comparison
    round: int = 1
    """Raised each time that votes send it back to work."""
    fruitless_attempts: int = 0
    setups: dict[str, Setups] = {}
    """Of the candidates that have been measured."""
    ballots: tuple[OpenBallot, ...] = ()
    votes: int = 0
    has_enough_votes: bool = False
    keeps_text: bool = False

    def showing(self, **fields: Any) -> Self:
        return self.but(comparison=self.comparison.model_copy(update=fields))

    def but(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)


def comparison_lease(comparison_id: str) -> str:
    return f"compare.{comparison_id}"


def judge_key_name(comparison_id: str) -> str:
    return f"judge.{comparison_id}"


@dataclass(frozen=True)
class Comparisons:
    _state: "State"
    _table: Table[Entry]
    _findings: Findings

    @classmethod
    async def open(cls, state: "State") -> Self:
        table = await open_table(state.link, "comparisons", Entry, edited=["comparison"])
        return cls(state, table, await Findings.open(state.link))

    async def start(
        self, request: ComparisonRequest, judge_key: str | None = None, developer: str | None = None
    ) -> Comparison:
        """With no `developer` it is the operator's. One that is under way is not begun again."""
        from modelyard.documents.built_in_prompts import built_in  # or every command would wait

        ids, examples = dict.fromkeys(request.submission_ids), request.examples or built_in()
        comparison = Comparison(
            comparison_id=f"cmp-{secrets.token_hex(5)}",
            timestamp=now(),
            developer_uid=developer,
            data_id=digest(developer, examples),
            data_name=request.data_name or ("the data" if request.examples else BUILT_IN),
            examples=len(examples),
            judge=request.judge,
            rows=rows_of([await self._candidate(each, developer) for each in ids]),
            notes=request.notes,
        )
        earlier = await self.newest(submission_id=request.submission_ids[0], developer=developer)
        comparison = next((it for it in earlier if _is_under_way(it, comparison)), comparison)
        name = comparison.comparison_id
        await self.findings(comparison).keep_examples(examples, name)
        if judge_key and request.judge and request.judge.kind == "chat":
            key = SourceToken(token=judge_key)
            await self._state.source_tokens.change(judge_key_name(name), lambda _: key)
        return await self._announced(await self._table.create(name, Entry(comparison=comparison)))

    async def get(self, comparison_id: str) -> Comparison:
        """It also sends the event of one whose starter died before that."""
        return await self._announced(await self.entry(comparison_id))

    async def newest(
        self, *, submission_id: str | None = None, limit: int = 20, developer: str | None = None
    ) -> list[Comparison]:
        """Those that have this candidate, and those of this developer."""
        found = {
            key: each
            async for key, entry in self._table.entries()
            if developer in (None, (each := entry.comparison).developer_uid)
            and submission_id in (None, *(row.submission_id for row in each.rows))
        }
        return sorted(found.values(), key=lambda each: each.timestamp, reverse=True)[:limit]

    async def report(self, comparison_id: str) -> Report:
        entry = await self.entry(comparison_id)
        findings = self.findings(comparison := entry.comparison)
        try:
            examples = await findings.examples(comparison.examples)
        except PermanentError as expired:
            noted = entry.showing(notes=(*comparison.notes, expired.message))
            return Report(comparison=noted.comparison, samples=[])
        replies = {name: await findings.replies(it.replies) for name, it in entry.setups.items()}
        samples = await off_loop(lambda: samples_of(comparison, examples, replies))
        return Report(comparison=comparison, samples=samples)

    async def cancel(self, comparison_id: str) -> Comparison:
        """Its candidates stay as they are, and so does all that has been measured."""

        def cancelled(entry: Entry) -> Entry:
            if entry.comparison.is_over:
                return entry
            return entry.showing(status="cancelled", progress=None).but(ballots=())

        was_over = (await self.entry(comparison_id)).comparison.is_over
        ended = (await self.change(comparison_id, cancelled)).comparison
        if not was_over:
            await self.close(ended)
        return ended

    async def close(self, ended: Comparison) -> None:
        """Drop its judge's key, and say that it is over."""
        name = ended.comparison_id
        await self._state.source_tokens.delete(judge_key_name(name))
        fields = ended.model_dump(include={"comparison_id", "status", "winner"})
        await self._state.records.publish(ComparisonEnded(event_id=f"{name}.ended", **fields))

    async def ballot(self, comparison_id: str) -> NextBallot:
        entry = await self.entry(comparison_id)
        ballot = await self._filled(entry, entry.ballots[0]) if entry.ballots else None
        return NextBallot(ballot=ballot, votes=entry.votes, keeps_text=entry.keeps_text)

    async def vote(self, comparison_id: str, ballot_id: str, choice: Choice) -> NextBallot:
        """A ballot that is no longer open has had its vote, so that a repeat changes nothing."""
        entry = await self.entry(comparison_id)
        for asked in [each for each in entry.ballots if each.ballot_id == ballot_id]:
            await self._keep_vote(entry, asked, choice)
            entry = await self.change(comparison_id, lambda it: _voted(it, ballot_id, choice))
        await self._announced(entry)
        return await self.ballot(comparison_id)

    async def conclude(self, comparison_id: str) -> Comparison:
        """Have it answer with the owner's votes so far."""

        def concluded(entry: Entry) -> Entry:
            if entry.comparison.is_over:
                return entry
            return _back_to_work(entry.but(has_enough_votes=True, ballots=()))

        return await self._announced(await self.change(comparison_id, concluded))

    async def entry(self, comparison_id: str) -> Entry:
        entry = await self._table.get(comparison_id) if _ID.fullmatch(comparison_id) else None
        if entry is None:
            missing = f"There is no comparison {comparison_id[:64]}."
            raise PermanentError("not_found", f"{missing} `modelyard comparisons` lists them.")
        return entry

    async def change(self, comparison_id: str, edit: Callable[[Entry], Entry]) -> Entry:
        seen = await self.entry(comparison_id)
        return await self._table.change(comparison_id, lambda entry: edit(entry or seen))

    def findings(self, comparison: Comparison) -> Findings:
        return self._findings.on(comparison.data_id)

    async def _candidate(self, submission_id: str, developer: str | None) -> Record:
        record = await self._state.records.get(submission_id)
        if record is None:
            raise PermanentError("not_found", f"There is no submission {submission_id}.")
        if developer not in (None, record.developer_uid):
            raise PermanentError("forbidden", f"{submission_id} is not your submission.")
        return record

    async def _announced(self, entry: Entry) -> Comparison:
        name = entry.comparison.comparison_id
        if entry.comparison.status == "queued":
            event = ComparisonRequested(event_id=f"{name}.{entry.round}", comparison_id=name)
            await self._state.records.publish(event)
        return entry.comparison

    async def _filled(self, entry: Entry, asked: OpenBallot) -> Ballot:
        findings = self.findings(entry.comparison)
        first, second = [
            (await findings.reply(entry.setups[side].replies, asked.number)).text
            for side in (asked.first, asked.second)
        ]
        messages = (await findings.example(asked.number)).asked
        return Ballot(ballot_id=asked.ballot_id, messages=messages, first=first, second=second)

    async def _keep_vote(self, entry: Entry, asked: OpenBallot, choice: Choice) -> None:
        ballot, comparison = await self._filled(entry, asked), entry.comparison
        ruling = Ruling(value=_SHARES[choice], asked_by=comparison.comparison_id)
        question = question_of(asked.number, ballot.first, ballot.second)
        await self.findings(comparison).keep_ruling(OWNER, question, ruling)
        preference = Preference(
            prompt=[
                said for said in ballot.messages if said["role"] != "system" or said["content"]
            ],
            reply_a=ballot.first,
            reply_b=ballot.second,
            winner=_WINNERS[choice],
            model_a=asked.first,
            model_b=asked.second,
            voter=comparison.developer_uid or "operator",
        )
        if entry.keeps_text and preference.can_be_kept:
            await (await Preferences.open(self._state.link)).keep(asked.ballot_id, preference)


def _is_under_way(earlier: Comparison, new: Comparison) -> bool:
    def asked(each: Comparison) -> object:
        return each.data_id, each.judge, {row.submission_id for row in each.rows}

    return not earlier.is_over and asked(earlier) == asked(new)


def _voted(entry: Entry, ballot_id: str, choice: Choice) -> Entry:
    asked = next((each for each in entry.ballots if each.ballot_id == ballot_id), None)
    if asked is None:
        return entry
    left = tuple(each for each in entry.ballots if each is not asked)
    entry = entry.but(ballots=left, votes=entry.votes + 1)
    if (judging := entry.comparison.judging) and asked.judged is not None:
        return entry.showing(judging=judging.with_own_vote(_SHARES[choice], asked.judged))
    return entry if left else _back_to_work(entry)


def _back_to_work(entry: Entry) -> Entry:
    if entry.comparison.status != "voting":
        return entry
    return entry.showing(status="queued").but(round=entry.round + 1, fruitless_attempts=0)
