"""The whole of `modelyard doctor`: the services' own checks, and those for an operator."""

from collections.abc import Collection
from pathlib import Path

from modelyard.bus.link import Link, ping_subject
from modelyard.doctor.leftovers import find_leftovers
from modelyard.errors import ModelyardError
from modelyard.schemas.source import is_folder, parse_model
from modelyard.serving.backends import check_devices
from modelyard.settings import Settings
from modelyard.state import State, open_state
from modelyard.state.adoptions import Adoptions
from modelyard.state.durability import check_durability
from modelyard.state.slots import Slots
from modelyard.system.findings import Finding
from modelyard.system.gpus import has_gpu
from modelyard.system.threads import off_loop
from modelyard.worker.checks import check_bus, check_needs

_PATIENCE_SECONDS = 5


async def examine(settings: Settings, services: Collection[str], own: str | None) -> list[Finding]:
    """Check all `services`. With `own`, the credentials at hand are only that service's."""
    installation = "doctor"  # a place for the store's probes, if there is no bus to name one
    try:
        async with open_state(settings, "doctor", _PATIENCE_SECONDS) as state:
            installation = state.installation
            findings = [await check_bus(state), *await check_durability(state.link, settings)]
            findings.append(await _running(state.link, services))
            findings += [await _capacity(state, settings), *await _submissions(state)]
            if own in (None, "deleter"):
                findings += await _leftovers(state, settings)
    except ModelyardError as error:
        idle = error.code == "no_stack" and not settings.on_cluster
        findings = [Finding("bus", "warning" if idle else "failed", error.message)]
    findings += await check_needs([own] if own else services, settings, installation)
    findings.append(await check_devices(settings))
    if settings.quantize_device == "cuda" and not (settings.on_cluster or has_gpu()):
        findings.append(Finding("gpu", "failed", "quantize_device is cuda, but there is no GPU."))
    if own in (None, "scorer"):
        findings += await off_loop(lambda: _models(settings))
    return findings


async def _running(link: Link, services: Collection[str]) -> Finding:
    silent = []
    for service in services:
        try:
            await link.request(ping_subject(service), seconds=2)
        except (TimeoutError, ModelyardError):
            silent.append(service)
    if silent:
        message = f"No answer from: {', '.join(silent)}. Their work waits until they are started."
        return Finding("services", "warning", message)
    return Finding("services", "ok", f"All {len(services)} answer.")


async def _capacity(state: State, settings: Settings) -> Finding:
    slots = await Slots.open(state.link, settings)
    allocation, cap = await slots.allocation(), slots.cap
    use = f"Slots held: {len(allocation.held)}. Waiting: {len(allocation.waiting)}."
    if cap.total is None:
        unbounded = f"{use} max_services is unset."
        return Finding("capacity", "warning" if settings.on_cluster else "ok", unbounded)
    if "profile" in settings.evaluations and not cap.profilers:
        return Finding(
            "capacity", "warning", f"{use} With one slot, profiles run on the live service."
        )
    return Finding("capacity", "ok", f"{use} max_services is {cap.total}.")


async def _submissions(state: State) -> list[Finding]:
    records, total = await state.records.live(), await state.records.stream.count()
    blocked: dict[str, list[str]] = {}
    for record in records:
        for run in record.stages:
            if run.is_open and run.blocked_by and run.blocked_by == run.note:
                stage = f"{record.submission_id} ({run.name})"
                blocked.setdefault(run.blocked_by, []).append(stage)
    deployed = sum(record.status == "deployed" for record in records)
    return [
        Finding("submissions", "failed", f"Blocked: {', '.join(stages)}. {reason}")
        for reason, stages in blocked.items()
    ] or [Finding("submissions", "ok", f"{deployed} of {total} deployed, none blocked.")]


async def _leftovers(state: State, settings: Settings) -> list[Finding]:
    try:
        found = await find_leftovers(settings, state.installation)
    except ModelyardError as error:
        return [Finding("leftovers", "warning", f"Could not look. {error.message}")]
    adopted = await (await Adoptions.open(state.link)).pending()
    findings = []
    for left in found:
        cure = f"If it is no more, `modelyard adopt {left.installation}` has them removed."
        if left.installation in adopted:
            cure = "They are adopted, and the deleter is to remove them."
        findings.append(Finding("leftovers", "warning", f"{left} {cure}"))
    return findings or [Finding("leftovers", "ok", "No other installation has anything here.")]


def _models(settings: Settings) -> list[Finding]:
    """The scorer's models, looked for without the network."""
    judged = "score" in settings.evaluations and settings.judge != "moderation"
    named = {"judge": judged and settings.judge_repo, "reward": settings.default_reward_repo}
    return [_model(f"model: {role}", model) for role, model in named.items() if model]


def _model(check: str, model: str) -> Finding:
    from huggingface_hub import constants, try_to_load_from_cache

    repo, revision = parse_model(model)
    if is_folder(repo):
        if (Path(repo) / "config.json").is_file():
            return Finding(check, "ok", f"{repo} is there.")
        return Finding(check, "failed", f"{repo} has no config.json. Name a model's folder.")
    if isinstance(try_to_load_from_cache(repo, "config.json", revision=revision), str):
        return Finding(check, "ok", f"{repo} is in the Hugging Face cache.")
    if constants.HF_HUB_OFFLINE:
        return Finding(check, "failed", f"{repo} is not cached, and HF_HUB_OFFLINE is set.")
    return Finding(check, "ok", f"{repo} will be downloaded when it is first needed.")
