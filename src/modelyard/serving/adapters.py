"""An engine's folder of adapters, and the requests that load and unload one."""

import contextlib
import json
import shutil
import tempfile
from pathlib import Path

import aiohttp

from modelyard.errors import PermanentError, TemporaryError
from modelyard.stores.integrity import DamagedArtifactError
from modelyard.system.connections import Tries, open_session

CONFIG_NAME = "adapter_config.json"
DAMAGED = 507
"""The status with which a pod says that an adapter's files fail their hashes."""

_LOAD_SECONDS = 120
_UNLOAD_SECONDS = 5
_REFUSALS = (400, 404, 422)


def lay(files: Path, target: Path, base: str) -> None:
    """Make `target` appear, whole, with links to an adapter's files. Blocks.

    vLLM takes an adapter only if its config names the very path that the base was loaded from.
    """
    config = json.loads((files / CONFIG_NAME).read_bytes()) | {"base_model_name_or_path": base}
    target.parent.mkdir(exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=target.parent, prefix=".draft-"))
    try:
        draft.chmod(0o755)
        (draft / CONFIG_NAME).write_text(json.dumps(config))
        for file in files.glob("[!.]*"):
            if file.name != CONFIG_NAME:
                (draft / file.name).symlink_to(file.absolute())
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


async def refusal_of(endpoint: str, key: str) -> str | None:
    """Ask for one token under the adapter's key. Returns the engine's words if it refuses."""
    request = {"model": key, "prompt": [0], "max_tokens": 1}
    tries = Tries()
    timeout = aiohttp.ClientTimeout(_LOAD_SECONDS, sock_connect=tries.connect_seconds)
    while True:
        try:
            async with (
                open_session() as session,
                session.post(f"{endpoint}/v1/completions", json=request, timeout=timeout) as answer,
            ):
                if answer.ok:
                    return None
                words = _message_in(await answer.text(errors="replace"))
        except (aiohttp.ClientError, TimeoutError) as error:
            if await tries.again(error):
                continue
            raise unreachable(endpoint, str(error) or "it took too long") from error
        if answer.status == DAMAGED or words == not_stored(key):
            raise DamagedArtifactError(words)
        if answer.status in _REFUSALS:
            return words
        if not await tries.again(answer.status):
            raise unreachable(endpoint, words or f"it answered {answer.status}.")


def not_stored(key: str) -> str:
    """What a pod's loader says with a 404. Of a submission's own adapter, it means a loss."""
    return f"The model `{key}` does not exist in the store."


def unreachable(endpoint: str, why: str) -> TemporaryError:
    message = f"The inference service at {endpoint} did not load the adapter: {why}"
    return TemporaryError("service_unreachable", message)


def refused(key: str, words: str, log: str) -> PermanentError:
    """vLLM answers only that it failed, and has the cause in its log."""
    told = (line.partition(f"LoRA '{key}' resolved by ") for line in reversed(log.splitlines()))
    logged = next((rest.partition(": ")[2] for _, found, rest in told if found), "")
    cause = (logged.removesuffix("Trying next resolver.") or words).rstrip(". ")
    return PermanentError(
        "adapter_refused",
        f'The inference service refused the adapter: {cause}. Resubmit with adapter = "merge".',
    )


async def unload(endpoint: str, key: str) -> None:
    """An engine that is gone, or never loaded the adapter, holds nothing of it either."""
    with contextlib.suppress(aiohttp.ClientError, TimeoutError):
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_UNLOAD_SECONDS)) as session,
            session.post(f"{endpoint}/v1/unload_lora_adapter", json={"lora_name": key}),
        ):
            pass


def _message_in(body: str) -> str:
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, KeyError, TypeError):
        return body[:500]
