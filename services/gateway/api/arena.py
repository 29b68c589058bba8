"""Blind battles, their votes, and the leaderboard."""

import contextlib
from typing import Literal

from aiohttp import web
from pydantic import BaseModel, Field

from modelyard.arena.export import CSV_HEADER, csv_line, json_line
from modelyard.schemas.arena import Winner
from modelyard.services.gateway.api.chat import ChatBody
from modelyard.services.gateway.calls import Call
from modelyard.services.gateway.standings import Selection
from modelyard.state.battles import Battle

EXPORT_TYPES = {"jsonl": "application/jsonl", "csv": "text/csv"}


class BattleBody(ChatBody, frozen=True):
    ranking_group: str | None = Field(
        None, max_length=200, description="Left out, any that has two deployed models."
    )


class Replies(BaseModel):
    battle_id: str
    reply_a: str
    reply_b: str


class VoteBody(BaseModel, extra="forbid"):
    winner: Winner


class Verdict(BaseModel):
    battle_id: str
    winner: Winner
    model_a: str
    model_b: str
    model_name_a: str
    model_name_b: str


class Export(BaseModel):
    format: Literal["jsonl", "csv"] = "jsonl"


async def battle(call: Call, body: BattleBody) -> Replies:
    """Two anonymous replies to a conversation, from models of one ranking group."""
    (a, reply_a), (b, reply_b) = await call.gateway.matchmaker.duel(body, body.ranking_group)
    begun = Battle(
        model_a=a.submission_id,
        model_b=b.submission_id,
        ranking_group=a.ranking_group,
        voter=call.key.name,
    )
    battle_id = await call.gateway.battles.begin(begun)
    return Replies(battle_id=battle_id, reply_a=reply_a, reply_b=reply_b)


async def vote(call: Call, body: VoteBody) -> Verdict:
    """Give a battle its one vote, and learn who was who. Repeating the same vote is harmless."""
    battle_id, catalog = call.request.match_info["battle_id"], call.gateway.catalog
    voted = await call.gateway.battles.vote(battle_id, call.key.name, body.winner)
    a, b = await catalog.find(voted.model_a), await catalog.find(voted.model_b)
    return Verdict(
        battle_id=battle_id,
        winner=body.winner,
        model_a=voted.model_a,
        model_b=voted.model_b,
        model_name_a=a.model_name if a else voted.model_a,
        model_name_b=b.model_name if b else voted.model_b,
    )


async def votes(call: Call, query: Export) -> web.StreamResponse:
    """Every vote that has been counted, in LMArena's columns."""
    response = web.StreamResponse()
    response.content_type, response.charset = EXPORT_TYPES[query.format], "utf-8"
    await response.prepare(call.request)
    header, line = (CSV_HEADER, csv_line) if query.format == "csv" else ("", json_line)
    await response.write(header.encode())
    async with contextlib.aclosing(call.gateway.votes.read()) as counted:
        async for _, each in counted:
            await response.write(line(each).encode())
    return response


async def leaderboard(call: Call, query: Selection) -> web.Response:
    """Every submission's rating, interval, throughput, score and thumbs."""
    catalog = call.gateway.catalog
    await catalog.mirror.catch_up()
    await call.gateway.thumb_counts.mirror.catch_up()
    return (await catalog.standings.as_json(query)).response()
