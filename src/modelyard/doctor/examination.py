"""The whole of `modelyard doctor`: the services' own checks, and those for an operator."""

import contextlib
from collections.abc import AsyncIterator, Collection
from pathlib import Path

import nats.errors

from modelyard.bus import Bus
from modelyard.bus.adoptions import Adoptions
from modelyard.bus.endpoints import find_bus
from modelyard.bus.link import Link, ping_subject
from modelyard.bus.slots import Slots
from modelyard.doctor import Finding
from modelyard.doctor.leftovers import find_leftovers
from modelyard.doctor.needs import check_bus, check_needs
from modelyard.errors import ModelyardError
from modelyard.gpus import has_gpu
from modelyard.schemas.source import is_folder, parse_model
from modelyard.serving.engines import describe_engine
from modelyard.settings import Settings
from modelyard.threads import off_loop

_PATIENCE_SECONDS = 5


@contextlib.asynccontextmanager
async def open_bus(settings: Settings) -> AsyncIterator[Bus]:
    url = find_bus(settings)
    link = await Link.connect(settings, url, name="modelyard-doctor", patience=_PATIENCE_SECONDS)
    try:
        yield await Bus.open(link, settings)
    finally:
        await link.close()


async def examine(settings: Settings, services: Collection[str], own: str | None) -> list[Finding]:
    """Check all `services`. With `own`, the credentials at hand are only that service's."""
    installation = "doctor"  # a place for the store's probes, if there is no bus to name one
    try:
        async with open_bus(settings) as bus:
            installation = bus.installation
            findings = [await check_bus(bus.link, installation), await _running(bus.link, services)]
            findings += [await _capacity(bus, settings), *await _submissions(bus)]
            if own in (None, "deleter"):
                findings += await _leftovers(bus, settings)
    except ModelyardError as error:
        idle = error.code == "no_stack" and settings.serving == "process"
        findings = [Finding("bus", "warning" if idle else "failed", error.message)]
    findings += await check_needs([own] if own else services, settings, installation)
    findings.append(await off_loop(lambda: _gpu(settings)))
    if own in (None, "scorer"):
        findings += await off_loop(lambda: _models(settings))
    return findings


async def _running(link: Link, services: Collection[str]) -> Finding:
    silent = []
    for service in services:
        try:
            await link.nats.request(ping_subject(service), timeout=2)
        except (TimeoutError, nats.errors.Error):
            silent.append(service)
    if silent:
        message = f"No answer from: {', '.join(silent)}. Their work waits until they are started."
        return Finding("services", "warning", message)
    return Finding("services", "ok", f"All {len(services)} answer.")


async def _capacity(bus: Bus, settings: Settings) -> Finding:
    slots = await Slots.open(bus.link, settings)
    allocation, cap = await slots.allocation(), slots.cap
    use = f"Slots held: {len(allocation.held)}. Waiting: {len(allocation.waiting)}."
    if cap.total is None:
        unbounded = settings.serving == "kserve"
        return Finding(
            "capacity", "warning" if unbounded else "ok", f"{use} max_services is unset."
        )
    if "profile" in settings.evaluations and not cap.profilers:
        return Finding("capacity", "warning", f"{use} To profile, raise max_services above 1.")
    return Finding("capacity", "ok", f"{use} max_services is {cap.total}.")


async def _submissions(bus: Bus) -> list[Finding]:
    records = {record.submission_id: record async for record in bus.records.scan()}
    blocked: dict[str, list[str]] = {}
    for submission_id, record in records.items():
        for run in record.stages:
            if run.is_open and run.blocked_by and run.blocked_by == run.note:
                blocked.setdefault(run.blocked_by, []).append(f"{submission_id} ({run.name})")
    deployed = sum(record.status == "deployed" for record in records.values())
    return [
        Finding("submissions", "failed", f"Blocked: {', '.join(stages)}. {reason}")
        for reason, stages in blocked.items()
    ] or [Finding("submissions", "ok", f"{deployed} of {len(records)} deployed, none blocked.")]


async def _leftovers(bus: Bus, settings: Settings) -> list[Finding]:
    try:
        found = await find_leftovers(settings, bus.installation)
    except ModelyardError as error:
        return [Finding("leftovers", "warning", f"Could not look. {error.message}")]
    adopted = await (await Adoptions.open(bus.link)).pending()
    findings = []
    for left in found:
        cure = f"If it is no more, `modelyard adopt {left.installation}` has them removed."
        if left.installation in adopted:
            cure = "They are adopted, and the deleter is to remove them."
        findings.append(Finding("leftovers", "warning", f"{left} {cure}"))
    return findings or [Finding("leftovers", "ok", "No other installation has anything here.")]


def _gpu(settings: Settings) -> Finding:
    try:
        serves = describe_engine(settings)
        capability = settings.serving_capability
    except ModelyardError as error:
        return Finding("gpu", "failed", error.message)
    if settings.serving == "kserve" and capability is None:
        risk = "The default scheme is w8a8, which Blackwell cannot run: set compute_capability."
        return Finding("gpu", "ok", f"{serves} {risk}")
    if settings.serving == "process" and settings.quantize_device == "cuda" and not has_gpu():
        return Finding("gpu", "failed", "quantize_device is cuda, but nvidia-smi finds no GPU.")
    return Finding("gpu", "ok", serves)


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
