"""Who can battle, blind battles, their votes and kept text, and the leaderboard."""

import contextlib
from collections.abc import Iterable
from operator import not_
from typing import Self

from aiohttp import web
from pydantic import BaseModel, Field, model_validator

from modelyard.arena.leaderboard import row_of
from modelyard.arena.setups import differences
from modelyard.inference.prompts import as_messages
from modelyard.schemas.arena import MOST_TEXT_BYTES, BattleText, VoteFormat, Winner
from modelyard.schemas.ids import SubmissionId
from modelyard.schemas.prompting import MOST_MESSAGES, Conversation
from modelyard.schemas.record import Record
from modelyard.services.gateway.aliases import Viewer
from modelyard.services.gateway.api.chat import ChatBody
from modelyard.services.gateway.api.openai_messages import ChatMessage, Messages
from modelyard.services.gateway.calls import Call
from modelyard.services.gateway.matchmaker import Asked
from modelyard.services.gateway.standings import Listed, Selection
from modelyard.services.gateway.training_rows import plain_turns
from modelyard.services.gateway.vote_export import exported_votes
from modelyard.state.battles import Battle
from modelyard.state.preferences import Preferences

EXPORT_TYPES = {"jsonl": "application/jsonl", "csv": "text/csv"}

_KEPT = "If you vote, this conversation and both replies are kept, and may be used to train models."
_TOO_LONG = f"This battle's text is not kept, since it is over {MOST_TEXT_BYTES // 1024} KiB."
_CUT = "The conversation is too long for one model or both, so their prompt was cut."
_NOT_RATED = "You chose these two models, so your vote does not count towards their ratings."


class Contender(BaseModel):
    id: str
    model_name: str
    differs: str = Field(description="What tells it from others of its name or model.")
    ranking_group: str
    asleep: bool
    restoring: bool = Field(description="It has lost its service, and cannot answer for now.")


class Contenders(BaseModel):
    models: list[Contender]


class BattleBody(ChatBody, frozen=True):
    ranking_group: str | None = Field(
        None, max_length=200, description="Left out, any that has two deployed models."
    )
    models: list[SubmissionId] | None = Field(
        None, description="The ids of two deployed submissions. Their battle is not rated."
    )
    messages: list[ChatMessage] | None = Field(
        None,
        min_length=1,
        max_length=MOST_MESSAGES,
        description="OpenAI's, in place of the fields of Chaiverse's conversation.",
    )

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        fields = Conversation.model_fields.items()
        given = [name for name, field in fields if getattr(self, name) != field.default]
        if self.messages and given:
            raise ValueError(f"messages is the whole conversation. Leave out {', '.join(given)}")
        if self.models is not None and not len(self.models) == len(set(self.models)) == 2:
            raise ValueError("models takes the ids of two different submissions")
        if self.models and self.ranking_group is not None:
            raise ValueError("models and ranking_group both pick the pair. Give one of them")
        return self

    def asked(self) -> Asked:
        return Messages(messages=self.messages) if self.messages else self

    def text(self, reply_a: str, reply_b: str) -> BattleText:
        prompt = [said.for_a_template() for said in self.messages or ()] or as_messages(self)
        return BattleText(prompt=plain_turns(prompt), reply_a=reply_a, reply_b=reply_b)


class Replies(BaseModel):
    battle_id: str
    reply_a: str
    reply_b: str
    text_kept: bool = Field(False, exclude_if=not_, description="A vote keeps it, to train on.")
    notes: list[str] = Field([], exclude_if=not_, description="Show these before the vote.")


class VoteBody(BaseModel, extra="forbid"):
    winner: Winner


class Verdict(BaseModel):
    battle_id: str
    winner: Winner
    model_a: str
    model_b: str
    model_name_a: str
    model_name_b: str
    differs_a: str = Field("", exclude_if=not_, description="What tells it from its namesakes.")
    differs_b: str = Field("", exclude_if=not_)


class Export(BaseModel):
    format: VoteFormat = "jsonl"
    notes: bool = Field(
        False, description="End `dpo` or `kto` with `# ` lines that say what was left out."
    )


class ForgetBody(BaseModel, extra="forbid"):
    voter: str | None = Field(None, description="The name of a key.")
    everyone: bool = False

    @model_validator(mode="after")
    def _says_whose(self) -> Self:
        if self.everyone == (self.voter is not None):
            raise ValueError("takes either a voter's name as voter, or everyone as true")
        return self


class Forgotten(BaseModel):
    votes: int
    thumbs: int


async def contenders(call: Call) -> Contenders:
    """The deployed models, as a person would pick among them."""
    catalog = call.gateway.catalog
    await catalog.mirror.catch_up_live()
    models = _contenders(call, catalog.deployed.values()).values()
    return Contenders(models=sorted(models, key=lambda m: (m.model_name, m.differs, m.id)))


async def battle(call: Call, body: BattleBody) -> Replies:
    """Two anonymous replies to a conversation, from one ranking group or from two named models."""
    gateway, asked = call.gateway, body.asked()
    (a, first), (b, second) = await (
        gateway.matchmaker.duel_of(asked, [await call.id_behind(name) for name in body.models])
        if body.models
        else gateway.matchmaker.duel(asked, body.ranking_group)
    )
    notes, kept = [_NOT_RATED] if body.models else [], None
    notes += [_CUT] * (first.prompt.is_cut or second.prompt.is_cut)  # to say whose would unmask it
    reply_a, reply_b = first.text, second.text
    if gateway.settings.keep_battle_text:
        text = body.text(reply_a, reply_b)
        kept = text if text.can_be_kept else None
        notes.append(_KEPT if kept else _TOO_LONG)
    begun = Battle(
        format_version=2 if body.models else 1,
        model_a=a.submission_id,
        model_b=b.submission_id,
        generation_a=a.generation,
        generation_b=b.generation,
        ranking_group=a.ranking_group,
        voter=call.key.name,
        text=kept,
    )
    battle_id = await gateway.battles.begin(begun)
    return Replies(
        battle_id=battle_id, reply_a=reply_a, reply_b=reply_b, text_kept=bool(kept), notes=notes
    )


async def vote(call: Call, body: VoteBody) -> Verdict:
    """Give a battle its one vote, and learn who was who. Repeating the same vote is harmless."""
    battle_id, catalog = call.request.match_info["battle_id"], call.gateway.catalog
    voted = await call.gateway.battles.vote(battle_id, call.key.name, body.winner)
    pair = {name: await catalog.current(name) for name in (voted.model_a, voted.model_b)}
    known = _contenders(call, (catalog.deployed | pair).values())
    a, b = known[voted.model_a], known[voted.model_b]
    return Verdict(
        battle_id=battle_id,
        winner=body.winner,
        model_a=a.id,
        model_b=b.id,
        model_name_a=a.model_name,
        model_name_b=b.model_name,
        differs_a=a.differs,
        differs_b=b.differs,
    )


async def votes(call: Call, query: Export) -> web.StreamResponse:
    """Every counted vote in LMArena's columns, or kept text in the rows of TRL's trainers."""
    response = web.StreamResponse()
    response.content_type = EXPORT_TYPES["csv" if query.format == "csv" else "jsonl"]
    response.charset = "utf-8"
    await response.prepare(call.request)
    lines = exported_votes(call.gateway.state, query.format, notes=query.notes)
    async with contextlib.aclosing(lines):
        async for line in lines:
            await response.write(line.encode())
    return response


async def forget(call: Call, body: ForgetBody) -> Forgotten:
    """Delete the text of votes and the conversations of thumbs. Ratings and counts stay."""
    preferences = await Preferences.open(call.gateway.state.link)
    return Forgotten(
        votes=await preferences.forget(body.voter),
        thumbs=await call.gateway.thumbs.forget(body.voter),
    )


async def leaderboard(call: Call, query: Selection) -> web.Response:
    """Every submission's rating, interval, throughput, score and thumbs."""
    catalog = call.gateway.catalog
    await catalog.mirror.catch_up()
    await call.gateway.thumb_counts.mirror.catch_up()
    return (await catalog.standings.as_json(query, Viewer.of(call.key))).response()


async def board(call: Call, query: Listed) -> web.Response:
    """The leaderboard as the console shows it, with verdicts. Of over 500, the live and best."""
    catalog = call.gateway.catalog
    await catalog.mirror.catch_up()
    return (await catalog.standings.board(query, Viewer.of(call.key))).response()


def _contenders(call: Call, records: Iterable[Record]) -> dict[str, Contender]:
    """By their true ids."""
    seen = {record.submission_id: call.sees(record) for record in records}
    differs = differences([row_of(record) for record in seen.values()])
    return {
        name: Contender(
            id=record.submission_id,
            model_name=record.model_name,
            differs=differs[record.submission_id],
            ranking_group=record.ranking_group,
            asleep=record.is_asleep,
            restoring=not record.is_serving,
        )
        for name, record in seen.items()
    }
