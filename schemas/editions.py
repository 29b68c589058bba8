"""An edition is a submission with one set of weights and settings. A redeploy can begin another."""

import hashlib
from collections.abc import Mapping

from modelyard.schemas.prompting import Formatter, GenerationParams

_MARK = "@"  # which no submission's id has


def fingerprint(digest: str, formatter: Formatter | None, params: GenerationParams) -> str:
    settings = [it and it.model_dump_json(exclude_defaults=True) for it in (formatter, params)]
    return hashlib.sha256(repr((digest, settings)).encode()).hexdigest()[:16]


def edition_name(submission_id: str, editions: Mapping[int, str], generation: int) -> str:
    """The id, with the generation that first had these weights and settings unless that is 1."""
    latest = editions.get(max((at for at in editions if at <= generation), default=1))
    first = min((at for at, edition in editions.items() if edition == latest), default=1)
    return submission_id if first == 1 else f"{submission_id}{_MARK}{first}"


def submission_of(edition: str) -> str:
    return edition.partition(_MARK)[0]
