"""Keeps every module and name of an earlier release importable where it was.

Paths are below `modelyard`. In NAMES, a module goes by its present path.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

MODULES = {
    "backends": "serving.backends",
    "bus.activity": "state.activity",
    "bus.adoptions": "state.adoptions",
    "bus.artifacts": "state.artifacts",
    "bus.battles": "state.battles",
    "bus.endpoints": "state.endpoints",
    "bus.feedback": "state.feedback",
    "bus.intake": "state.intake",
    "bus.journal": "state.journal",
    "bus.keys": "state.keys",
    "bus.records": "state.records",
    "bus.requests": "state.requests",
    "bus.rewards": "inference.rewards",
    "bus.slots": "state.slots",
    "bus.turns": "worker.turns",
    "bus.votes": "state.votes",
    "chat_models": "inference.models",
    "doctor.needs": "worker.checks",
    "files": "system.files",
    "gpus": "system.gpus",
    "plain_yaml": "documents.plain_yaml",
    "processes": "system.processes",
    "prompts": "inference",
    "prompts.building": "inference.prompts",
    "prompts.chat": "inference.chat",
    "prompts.chat_template": "inference.chat_template",
    "prompts.completions": "inference.completions",
    "prompts.control_tokens": "inference.control_tokens",
    "prompts.sandbox": "inference.sandbox",
    "prompts.sandbox_process": "inference.sandbox_process",
    "prompts.stop_words": "inference.stop_words",
    "prompts.tokenizer": "inference.tokenizer",
    "prompts.tokenizer_cache": "inference.tokenizer_cache",
    "services.gateway.inference": "inference.models",
    "services.manager.grounds": "services.manager.retirement_rules",
    "services.manager.standings": "services.manager.rating",
    "serving.kserve": "serving.kubernetes",
    "serving.kserve.api": "serving.kubernetes.api",
    "serving.kserve.naming": "serving.kubernetes.naming",
    "serving.kserve.serving": "serving.kubernetes.kserve",
    "serving.kserve.status": "serving.kubernetes.status",
    "serving.kserve.template": "serving.kubernetes.template",
    "stores.disk": "system.disk",
    "tasks": "system.tasks",
    "threads": "system.threads",
}
NAMES = {
    **{
        f"services.gateway.api.openai_shapes.{name}": f"services.gateway.api.openai_{module}.{name}"
        for module, names in {
            "messages": "TextPart ChatMessage",
            "answers": "TokenCounts Said Choice ChatChoice TextChoice Answer ChatCompletion "
            "TextCompletion Model Models",
        }.items()
        for name in names.split()
    },
    "bus.Bus": "state.State",
    "bus.Installation": "state.Installation",
    "bus.layout.create_layout": "state.create_layout",
    "bus.leases.stage_lease": "worker.job.stage_lease",
    "cli.inspecting.every_record": "cli.listing.every_record",
    "cli.inspecting.list_": "cli.listing.list_",
    "client.asynchronous.has_verdict": "client.reading.has_verdict",
    "doctor.Finding": "system.findings.Finding",
    "doctor.examination.open_bus": "state.open_state",
    "doctor.finding": "system.findings.finding",
    "inference.models.Inference": "inference.models.ChatModels",
    "schemas.lifecycle.pipeline.service_lost": "schemas.lifecycle.serving.lost",
    "schemas.lifecycle.pipeline.service_ready": "schemas.lifecycle.serving.ready",
    "services.deleter.leftovers.Leftovers": "services.deleter.leftovers.AdoptedLeftovers",
    "services.deleter.sweep.Sweep": "services.deleter.sweep.OrphanSweep",
    "services.manager.rating.Standings": "services.manager.rating.Rater",
    "services.manager.retirement.Docket": "services.manager.retirement.LatestDecision",
    "services.manager.retirement_rules.Verdict": "services.manager.retirement_rules.Decision",
    "services.predictor.models.Model": "services.predictor.models.LanguageModel",
    "services.predictor.protocol.Delta": "services.predictor.protocol.TokenChunk",
    "services.quantizer.adapters.Delta": "services.quantizer.adapters.LoraUpdate",
    "services.quantizer.adapters.read_factors": "services.quantizer.factors.read_factors",
    "services.quantizer.journal.Journal": "services.quantizer.journal.StoredShards",
    "services.quantizer.tokenizing.has_tokenizer": (
        "services.quantizer.tokenizer_files.has_tokenizer"
    ),
    "services.quantizer.tokenizing.read_tokenizer_files": (
        "services.quantizer.tokenizer_files.read_tokenizer_files"
    ),
    "services.quantizer.weights.Model": "services.quantizer.weights.ArtifactDraft",
    "services.scorer.judges.Verdict": "services.scorer.judges.Judgement",
    "serving.Found": "serving.ListedService",
    "serving.Holdup": "serving.Delay",
    "serving.engines.RUNTIME_BYTES": "serving.placement.RUNTIME_BYTES",
    "serving.backends.open_store": "stores.opening.open_store",
    "serving.ServiceId": "schemas.service.ServiceId",
    "serving.backends.open_kubernetes": "serving.kubernetes.backend.open_kubernetes",
    "serving.kubernetes.kserve.open_kubernetes": "serving.kubernetes.backend.open_kubernetes",
    "serving.kubernetes.kserve.open_serving": "serving.kubernetes.backend.open_serving",
    "serving.kubernetes.kserve.check_rights": "serving.kubernetes.backend.check_rights",
    "serving.kubernetes.kserve.check_devices": "serving.kubernetes.backend.check_devices",
    "serving.kubernetes.kserve.KServeServing": "serving.kubernetes.serving.PodServing",
    "serving.kubernetes.status.Crash": "serving.kubernetes.diagnosis.Crash",
    "serving.kubernetes.status.crashes": "serving.kubernetes.diagnosis.crashes",
    "serving.kubernetes.template.gpu_counts": "serving.kubernetes.sizing.gpu_counts",
    "serving.kubernetes.template.LOADER": "serving.kubernetes.pod.LOADER",
    "serving.kubernetes.template.CONTAINER": "serving.kubernetes.pod.KSERVE_ENGINE",
    "inference.completions.IDLE_SECONDS": "system.connections.IDLE_SECONDS",
    "serving.kubernetes.status.holdup": "serving.kubernetes.status.delay",
    "state.slots.Claim": "schemas.service.ServiceId",
    "state.artifacts.Usage": "state.artifacts.ArtifactUsage",
}

_RENAMING = {old.rpartition(".")[0] for old in NAMES}


def _load(path: str) -> ModuleType:
    return importlib.import_module(f"modelyard.{path}")


class _Alias:
    """Loads an old path as the module that it has become."""

    def __init__(self, path: str) -> None:
        self._path = path

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new = _load(self._path)
        if hasattr(new, "__path__"):  # a package keeps its old name, by which its parts are found
            module.__path__ = []
        else:
            sys.modules[module.__name__] = new


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)

        def old_name(name: str) -> Any:
            new = NAMES.get(f"{module.__name__.removeprefix('modelyard.')}.{name}")
            if new is None:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            path, _, name = new.rpartition(".")
            return getattr(_load(path), name)

        vars(module)["__getattr__"] = old_name


class OldPaths:
    """An entry for `sys.meta_path`."""

    def find_spec(self, name: str, path: Sequence[str] | None, *_: object) -> ModuleSpec | None:
        package, _dot, below = name.partition(".")
        if package != "modelyard":
            return None
        if below in MODULES:
            return ModuleSpec(name, _Alias(MODULES[below]))  # type: ignore[arg-type]
        spec = PathFinder.find_spec(name, path) if below in _RENAMING else None
        if spec is not None and spec.origin is not None:
            spec.loader = _WithOldNames(name, spec.origin)
        return spec
