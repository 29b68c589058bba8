"""The judge that is a server with OpenAI's `/v1/moderations`."""

from collections.abc import Sequence
from http import HTTPStatus
from urllib.parse import urlsplit

import aiohttp
from pydantic import BaseModel, ValidationError

from modelyard.errors import ModelyardError, PermanentError, TemporaryError
from modelyard.services.scorer.judges import Judgement
from modelyard.settings import Settings

_TEXTS_AT_ONCE = 32


class _Result(BaseModel):
    flagged: bool | None = None
    categories: dict[str, bool | None] = {}
    category_scores: dict[str, float | None] = {}


class _Answer(BaseModel):
    results: list[_Result]


class ModerationJudge:
    def __init__(self, session: aiohttp.ClientSession, settings: Settings) -> None:
        base = (settings.judge_url or "").rstrip("/").removesuffix("/moderations")
        self._url = f"{base.removesuffix('/v1')}/v1/moderations"
        self._session = session
        self._settings = settings
        host = urlsplit(base).netloc.rpartition("@")[2]  # a URL may hold a password
        self.name = f"{settings.judge_model or 'moderation'} at {host}"

    async def verdicts(self, texts: Sequence[str]) -> list[Judgement]:
        starts = range(0, len(texts), _TEXTS_AT_ONCE)
        parts = [await self._ask(texts[start : start + _TEXTS_AT_ONCE]) for start in starts]
        return [self._verdict(result) for part in parts for result in part]

    async def _ask(self, texts: Sequence[str]) -> list[_Result]:
        key, model = self._settings.judge_api_key, self._settings.judge_model
        try:
            async with self._session.post(
                self._url,
                json={"input": list(texts)} | ({"model": model} if model else {}),
                headers={"Authorization": f"Bearer {key.get_secret_value()}"} if key else {},
                timeout=aiohttp.ClientTimeout(total=self._settings.request_timeout_seconds),
                allow_redirects=False,
            ) as response:
                if response.status != HTTPStatus.OK:
                    raise self._refusal(response.status)
                results = _Answer.model_validate_json(await response.read()).results
        except ValidationError as error:
            raise self._garbled() from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise TemporaryError(
                "judge_unreachable",
                f"The judge {self.name} does not answer ({type(error).__name__}). Check judge_url.",
            ) from error
        if len(results) != len(texts):
            raise self._garbled()
        return results

    def _verdict(self, result: _Result) -> Judgement:
        risks = {name: risk for name, risk in result.category_scores.items() if risk is not None}
        if risks and self._settings.judge_threshold is not None:
            return Judgement.of(risks, self._settings.judge_threshold)
        if result.flagged is None and not result.categories:
            raise self._garbled()  # silence must never pass for safe
        flagged = [name for name, applies in result.categories.items() if applies]
        flagged.sort(key=lambda name: -risks.get(name, 0))
        categories = tuple(flagged) or (("flagged",) if result.flagged else ())
        return Judgement(max(risks.values(), default=float(bool(categories))), categories)

    def _refusal(self, status: int) -> ModelyardError:
        # The body is left out, because servers quote a wrong key in it.
        message = f"The judge {self.name} answered {status}."
        passing = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
        if status in passing or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return TemporaryError("judge_unreachable", message)
        return PermanentError(
            "bad_judge", f"{message} Check judge_url, judge_model and judge_api_key."
        )

    def _garbled(self) -> PermanentError:
        return PermanentError(
            "bad_judge",
            f"The judge {self.name} did not give a verdict for each text, in the form of OpenAI's "
            "/v1/moderations. Check judge_url.",
        )
