"""Finds the files of a judge or reward model: its weights, config and tokenizer, and no code."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatch
from http import HTTPStatus
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, RepoFile, constants, errors, get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils.tqdm import disable_progress_bars

from modelyard.errors import BusyError, PermanentError, TemporaryError
from modelyard.schemas.source import is_folder, parse_model

_SMALL_FILES = (
    "config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.*",
    "merges.txt",
    "*.model",
)
_WEIGHTS = (  # the first sort that a model has is the one that is used
    ("model*.safetensors", "model.safetensors.index.json"),
    ("pytorch_model*.bin", "pytorch_model.bin.index.json"),
)
_TIMEOUT_SECONDS = 30
_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


@dataclass(frozen=True)
class Fetched:
    folder: Path
    name: str
    """With its commit, if it is from the Hub."""


def unusable(cause: str) -> PermanentError:
    """Callers say which model it was, and what to do."""
    return PermanentError("unusable_model", cause.strip().partition("\n")[0][:400].rstrip("."))


def fetch(
    model: str, *, trusted: bool, max_bytes: float = math.inf, offline_repos: Collection[str] = ()
) -> Fetched:
    """Only a `trusted` name reaches the operator's folders, Hub token and cache. Blocks."""
    repo, revision = parse_model(model)
    if is_folder(repo):
        return Fetched(_folder(repo, trusted=trusted), repo)
    if constants.HF_HUB_OFFLINE and not (trusted := trusted or repo in offline_repos):
        raise unusable("this installation is offline, and its setting offline_repos lacks it")
    disable_progress_bars()  # they would fill the log
    api = HfApi(token=None if trusted else False)
    try:
        folder = _download(api, repo, revision, max_bytes)
    except errors.GatedRepoError as error:
        raise unusable("it is gated, and the scorer has no access to it") from error
    except errors.RevisionNotFoundError as error:
        raise unusable(f"it has no revision {revision}") from error
    except errors.RemoteEntryNotFoundError as error:
        raise unusable("it has no config.json") from error
    except (OSError, errors.HTTPError) as error:  # type: ignore[attr-defined]
        answer = error.response if isinstance(error, errors.HfHubHTTPError) else None
        status = answer and answer.status_code
        if status in _REFUSALS and answer and _is_the_hubs(api, answer):
            raise unusable("the Hub has no such model, or it is private") from error
        if not trusted or (cached := _cached(api, repo, revision)) is None:
            if status == HTTPStatus.TOO_MANY_REQUESTS:  # for minutes, which no attempts outlast
                raise BusyError("hub_unreachable", "the Hub's rate limit is reached") from error
            cause = f"it could not be downloaded ({status or type(error).__name__})"
            raise TemporaryError("hub_unreachable", cause) from error
        folder = cached
    return Fetched(folder, f"{repo}@{folder.name[:12]}")


def _is_the_hubs(api: HfApi, answer: Any) -> bool:
    """Else it is from the CDN, to which the Hub sends only those who have access."""
    return "X-Error-Code" in answer.headers or str(answer.url).startswith(f"{api.endpoint}/")


def _folder(name: str, *, trusted: bool) -> Path:
    if not trusted:
        raise unusable("only the operator may name a folder")
    if not (folder := Path(name).expanduser()).is_dir():
        raise unusable("there is no such folder on the scorer's machine")
    return folder


def _download(api: HfApi, repo: str, revision: str | None, max_bytes: float) -> Path:
    # A download is served from the cache even if the Hub refuses it, so access is proven first.
    config = hf_hub_url(repo, "config.json", revision=revision, endpoint=api.endpoint)
    get_hf_file_metadata(config, token=api.token, timeout=_TIMEOUT_SECONDS, endpoint=api.endpoint)
    listing = api.list_repo_tree(repo, revision=revision)
    sizes = {file.path: file.size for file in listing if isinstance(file, RepoFile)}

    def matching(patterns: tuple[str, ...]) -> list[str]:
        plain = (name for name in sizes if not set(name) & set("*?["))  # each becomes a pattern
        return [name for name in plain if any(fnmatch(name, pattern) for pattern in patterns)]

    if not (weights := next(filter(None, map(matching, _WEIGHTS)), None)):
        raise unusable("it has neither model.safetensors nor pytorch_model.bin")
    names = [*weights, *matching(_SMALL_FILES)]
    if (total := sum(sizes[name] for name in names)) > max_bytes:
        limit = f"the limit is {max_bytes / 1e6:,.0f} MB"
        raise unusable(f"it has {total / 1e6:,.0f} MB, and {limit}")
    return Path(api.snapshot_download(repo, revision=revision, allow_patterns=names))


def _cached(api: HfApi, repo: str, revision: str | None) -> Path | None:
    try:
        config = api.hf_hub_download(repo, "config.json", revision=revision, local_files_only=True)
    except OSError:
        return None
    folder = Path(config).parent
    return folder if any(any(folder.glob(sort[0])) for sort in _WEIGHTS) else None
