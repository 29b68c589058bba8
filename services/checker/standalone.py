"""Profiles any OpenAI-compatible server, with no bus."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import aiohttp

from modelyard.errors import PermanentError
from modelyard.inference.completions import CompletionsClient, open_session
from modelyard.inference.tokenizer import TOKENIZER_FILES, ChatTokenizer
from modelyard.schemas.profile import LatencyLevel, Profile
from modelyard.schemas.prompting import GenerationParams
from modelyard.schemas.source import is_folder, parse_model
from modelyard.services.checker.profile import describe_level, run_sweep
from modelyard.services.checker.sweep import Plan, Sweep
from modelyard.services.checker.workload import Workload
from modelyard.settings import Settings
from modelyard.system.threads import off_loop


async def profile_server(
    url: str,
    model: str,
    tokenizer: str | None,
    params: GenerationParams,
    plan: Plan,
    settings: Settings,
    say: Callable[[str], None],
) -> Profile:
    """Lengths that `params` leaves unset shrink to fit the context, if the server tells it."""
    endpoint = url if "://" in url else f"http://{url}"
    endpoint = endpoint.rstrip("/").removesuffix("/completions").removesuffix("/v1")
    loaded = await off_loop(lambda: _tokenizer(tokenizer)) if tokenizer else None
    key = settings.profile_api_key
    headers = {"Authorization": f"Bearer {key.get_secret_value()}"} if key else {}

    async def measured(_: Sweep, level: LatencyLevel | None) -> None:
        if level is not None:
            say(describe_level(level))

    async with open_session(headers) as session:
        context = await _context_length(session, endpoint, model)
        try:
            params = params.resolved(light=False, context_length=context)
        except ValueError as error:
            raise PermanentError("bad_settings", str(error)) from error
        timeout = settings.request_timeout_seconds
        client = CompletionsClient(session, endpoint, model, timeout=timeout)
        workload = await Workload.warmed_up(client, params, loaded)
        sweep = await run_sweep(workload.send, Sweep(plan=plan), measured=measured)
    return workload.described(sweep.profile())


async def _context_length(session: aiohttp.ClientSession, endpoint: str, model: str) -> int | None:
    """As vLLM lists it. Other servers need have neither the route nor the field."""
    with contextlib.suppress(aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
        async with session.get(
            f"{endpoint}/v1/models", timeout=aiohttp.ClientTimeout(total=10), allow_redirects=False
        ) as response:
            listed = {entry["id"]: entry for entry in (await response.json())["data"]}
            return int(listed[model]["max_model_len"])
    return None


def _tokenizer(name: str) -> ChatTokenizer:
    path = Path(name).expanduser()
    try:
        if path.is_file():
            return ChatTokenizer({"tokenizer.json": path.read_bytes()})
        if not path.is_dir():
            path = _download(name)
        if not (path / "tokenizer.json").is_file():
            raise ValueError("it has no tokenizer.json")
        return ChatTokenizer.from_folder(path)
    except (OSError, ValueError, PermanentError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise PermanentError(
            "bad_file",
            f"Cannot read the tokenizer {name}: {cause}. Give a Hub id, a folder or a "
            "tokenizer.json, or leave --tokenizer out.",
        ) from error


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and seldom needed

    if is_folder(name):
        raise ValueError("there is no such file or folder")
    repo, revision = parse_model(name)
    return Path(snapshot_download(repo, revision=revision, allow_patterns=list(TOKENIZER_FILES)))
