"""A key's comparisons, through a gateway."""

from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel

from modelyard.client.connection import LONG_PATIENCE_SECONDS, Connection, path
from modelyard.errors import PermanentError
from modelyard.schemas.comparison import Choice, Comparison, ComparisonRequest, NextBallot, Report

M = TypeVar("M", bound=BaseModel)


@dataclass(frozen=True)
class ComparisonsOverHttp:
    _gateway: Connection

    async def start(self, request: ComparisonRequest, judge_key: str | None) -> Comparison:
        body = request.model_dump(mode="json") | {"judge_key": judge_key}
        try:
            return await self._call(Comparison, "POST", json=body)
        except PermanentError as error:
            cure = " Compare on fewer --rows." * (error.code == "too_large")
            raise PermanentError(error.code, error.message + cure) from error

    async def get(self, comparison_id: str) -> Comparison:
        return await self._call(Comparison, "GET", comparison_id, patience=LONG_PATIENCE_SECONDS)

    async def newest(
        self, *, submission_id: str | None = None, limit: int = 20
    ) -> list[Comparison]:
        query = {"submission_id": submission_id or "", "limit": limit}
        page = await self._gateway.call("GET", "/comparisons", params=query)
        return [Comparison.model_validate(each, extra="ignore") for each in page["comparisons"]]

    async def report(self, comparison_id: str) -> Report:
        return await self._call(Report, "GET", comparison_id, "report")

    async def cancel(self, comparison_id: str) -> Comparison:
        return await self._call(Comparison, "POST", comparison_id, "cancel")

    async def ballot(self, comparison_id: str) -> NextBallot:
        return await self._call(NextBallot, "GET", comparison_id, "ballot")

    async def vote(self, comparison_id: str, ballot_id: str, choice: Choice) -> NextBallot:
        body = {"ballot_id": ballot_id, "choice": choice}
        return await self._call(NextBallot, "POST", comparison_id, "votes", json=body)

    async def conclude(self, comparison_id: str) -> Comparison:
        return await self._call(Comparison, "POST", comparison_id, "conclude")

    async def _call(self, model: type[M], method: str, *parts: str, **options: Any) -> M:
        answer = await self._gateway.call(method, path("comparisons", *parts), **options)
        return model.model_validate(answer, extra="ignore")
