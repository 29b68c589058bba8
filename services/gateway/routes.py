"""Every route. The router and the OpenAPI document are both made from this table."""

from functools import cache
from typing import Any

from modelyard.arena.board import Board
from modelyard.services.gateway.api import (
    account,
    arena,
    artifacts,
    calibration,
    chat,
    comparisons,
    console,
    feedback,
    following,
    keys,
    openai,
    submissions,
    tokens,
    uploads,
)
from modelyard.services.gateway.calls import Call
from modelyard.services.gateway.openapi import describe
from modelyard.services.gateway.routing import Route
from modelyard.services.gateway.standings import Leaderboard
from modelyard.system.threads import off_loop


async def document(call: Call) -> dict[str, Any]:
    """This document."""
    return await off_loop(_document)


@cache
def _document() -> dict[str, Any]:
    return describe(ROUTES)


_MODEL = "/models/{submission_id}"
_ARTIFACT = f"{_MODEL}/artifacts/{{digest}}"
_COMPARISON = "/comparisons/{comparison_id}"

ROUTES = (
    Route("POST", "/models/submit", "developer", submissions.submit),
    Route("POST", "/sweeps", "developer", submissions.sweep),
    Route("GET", "/models/", "developer", submissions.statuses, reply=submissions.Statuses),
    Route("GET", "/submissions", "developer", submissions.search),
    Route("GET", "/records", "developer", submissions.records),
    Route("POST", "/uploads", "developer", uploads.offer, "endless"),
    Route("PUT", "/uploads/{upload_id}/{file}/{piece}", "developer", uploads.piece, "endless"),
    Route("POST", "/calibration-data", "developer", calibration.keep),
    Route("GET", _MODEL, "owner", submissions.status),
    Route("GET POST", f"{_MODEL}/deactivate", "owner", submissions.deactivate),
    Route("GET POST", f"{_MODEL}/teardown", "owner", submissions.teardown),
    Route("GET POST", f"{_MODEL}/redeploy", "owner", submissions.redeploy),
    Route("GET POST", f"{_MODEL}/evaluate", "owner", submissions.evaluate),
    Route("GET", f"{_MODEL}/watch", "owner", following.watch, "endless"),
    Route("GET", f"{_MODEL}/logs", "owner", following.logs, "endless"),
    Route("GET", _ARTIFACT, "owner", artifacts.manifest),
    Route(
        "GET", f"{_ARTIFACT}/{{file}}", "owner", artifacts.file, "endless", streams=artifacts.TYPES
    ),
    Route("POST", f"{_MODEL}/pin", "admin", submissions.pin),
    Route("GET", "/events", "developer", following.events, "endless"),
    Route("POST", f"{_MODEL}/chat", "any key", chat.chat, "inference"),
    Route("POST", f"{_MODEL}/reply", "any key", chat.reply, "inference"),
    Route("POST", f"/v1{_MODEL}:predict", "any key", chat.predict, "inference"),
    Route("GET", "/v1/models", "any key", openai.models),
    Route("GET", f"/v1{_MODEL}", "any key", openai.model),
    Route("POST", "/v1/chat/completions", "any key", openai.chat_completion, "inference"),
    Route("POST", "/v1/completions", "any key", openai.completion, "inference"),
    Route("POST", "/tokenize", "any key", tokens.tokenize, "inference"),
    Route("POST", "/detokenize", "any key", tokens.detokenize, "inference"),
    Route("POST", "/comparisons", "developer", comparisons.start),
    Route("GET", "/comparisons", "developer", comparisons.newest),
    Route("GET", _COMPARISON, "developer", comparisons.status),
    Route("GET", f"{_COMPARISON}/report", "developer", comparisons.report),
    Route(
        "GET",
        f"{_COMPARISON}/report.html",
        "developer",
        console.report_file,
        streams=("text/html",),
    ),
    Route("POST", f"{_COMPARISON}/cancel", "developer", comparisons.cancel),
    Route("GET", f"{_COMPARISON}/ballot", "developer", comparisons.ballot),
    Route("POST", f"{_COMPARISON}/votes", "developer", comparisons.vote),
    Route("POST", f"{_COMPARISON}/conclude", "developer", comparisons.conclude),
    Route("POST", "/battles", "any key", arena.battle, "inference"),
    Route("POST", "/battles/{battle_id}/vote", "any key", arena.vote),
    Route(
        "GET", "/votes", "admin", arena.votes, "endless", streams=(*arena.EXPORT_TYPES.values(),)
    ),
    Route("POST", "/votes/forget", "admin", arena.forget, "endless"),
    Route("GET", "/leaderboard", "any key", arena.leaderboard, reply=Leaderboard),
    Route("GET", "/board", "any key", arena.board, reply=Board),
    Route("GET", "/contenders", "any key", arena.contenders),
    Route("POST", "/feedback/{submission_id}", "any key", feedback.give),
    Route("GET", "/feedback/{submission_id}", "any key", feedback.read),
    Route("GET", "/me", "any key", account.me),
    Route("GET", "/costs", "developer", account.costs),
    Route("GET", "/keys", "admin", keys.every),
    Route("POST", "/keys/create", "admin", keys.create),
    Route("POST", "/keys/revoke", "admin", keys.revoke),
    Route("POST", "/keys/link", "admin", keys.link),
    Route("POST", "/sessions", "any key", account.begin_session),
    Route("POST", "/sign-out", "any key", account.sign_out),
    Route("POST", "/sign-in", "anyone", account.sign_in),
    Route("GET", "/openapi.json", "anyone", document),
    Route("GET", "/", "anyone", console.file),
    Route("GET", "/console/{file}", "anyone", console.file),
)
