"""Turns an error into a status and JSON, in the shape that the route's clients expect."""

from typing import Any, Literal

from aiohttp import web
from pydantic import BaseModel

from modelyard.errors import BusyError, ModelyardError, PermanentError
from modelyard.inference.completions import UNREACHABLE
from modelyard.inference.routing import STILL_ASLEEP

_STATUSES = {
    "unauthorized": 401,
    "bad_ticket": 401,
    "forbidden": 403,
    "quota_reached": 403,
    "not_found": 404,
    "wrong_method": 405,
    "rejected": 409,
    "not_deployed": 409,
    "already_voted": 409,
    "too_few_models": 409,
    "upload_gone": 409,
    "upload_incomplete": 409,
    "too_large": 413,
    "internal_error": 500,
    "no_battle": 502,
    "service_error": 502,
    UNREACHABLE: 502,
    STILL_ASLEEP: 503,
    "service_timeout": 504,
    "gateway_timeout": 504,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Problem(BaseModel):
    message: str
    type: str
    code: str
    param: Literal[None] = None


class Failure(BaseModel):
    """OpenAI's shape, which every route but KServe's uses."""

    error: Problem


class KServeFailure(BaseModel):
    error: str


def status_of(error: ModelyardError) -> int:
    usual = (
        400 if isinstance(error, PermanentError) else 429 if isinstance(error, BusyError) else 503
    )
    return _STATUSES.get(error.code, usual)


def failure_of(error: ModelyardError) -> Failure:
    status, message = status_of(error), error.message
    if error.code == UNREACHABLE:  # its own message holds an address inside the cluster
        message = "The model's inference service cannot be reached. Try again once it is restored."
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return Failure(error=Problem(message=message, type=kind, code=error.code))


def failure_response(request: web.Request, error: ModelyardError, **headers: Any) -> web.Response:
    failure, status = failure_of(error), status_of(error)
    body = KServeFailure(error=failure.error.message) if is_kserve(request.path) else failure
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    if status in (429, 503):
        headers["Retry-After"] = "1"
    if isinstance(error, PermanentError):
        headers["X-Should-Retry"] = "false"  # or OpenAI's clients would repeat a 409
    return web.json_response(text=body.model_dump_json(), status=status, headers=headers)


def is_kserve(path: str) -> bool:
    return path.endswith(":predict")
