"""Inspects a model without moving its weights, and plans its artifact."""

import hashlib
import json
from collections.abc import Collection
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, cast

from modelyard.errors import PermanentError
from modelyard.schemas.artifact import ARTIFACT_FORMAT_VERSION, ModelFacts, Scheme
from modelyard.schemas.calibration import Calibrated, why_not_calibrated
from modelyard.schemas.checkpoint_files import GENERATION_CONFIG, WEIGHT_FILES
from modelyard.schemas.rope import scaled_context
from modelyard.schemas.upload import UPLOAD_PREFIX
from modelyard.services.quantizer.adapter_configs import (
    END,
    adapted_config,
    other_ends,
    untaken_values,
)
from modelyard.services.quantizer.calibrating import Calibration as Calibration
from modelyard.services.quantizer.calibration import families
from modelyard.services.quantizer.checkpoint import read_tensors
from modelyard.services.quantizer.configs import check_generation_config, vllm_objection
from modelyard.services.quantizer.layout import Layout
from modelyard.services.quantizer.opening import Opened, Opener
from modelyard.services.quantizer.parallelism import tensor_parallel_sizes
from modelyard.services.quantizer.placing import Changes
from modelyard.services.quantizer.schemes import scheme_of
from modelyard.services.quantizer.sources import Source, dump_json, parse_json
from modelyard.services.quantizer.tokenizer_files import TEMPLATE, read_tokenizer_files
from modelyard.services.quantizer.tokenizing import PreparedTokenizer, prepare_tokenizer
from modelyard.services.quantizer.towers import has_tower
from modelyard.services.quantizer.weights import (
    ArtifactDraft,
    Weight,
    assign_encodings,
    check_model,
    merge_adapter,
    untie_trained_head,
)
from modelyard.system.threads import off_loop

DIGEST_LENGTH = 24


@dataclass(frozen=True)
class Plan:
    """Everything about an artifact that is known before any weight moves."""

    digest: str
    revision: str | None
    model: ModelFacts
    scheme: str
    """As asked, except that a checkpoint already in compressed-tensors keeps its own."""
    source_bytes: int
    notes: list[str]
    weights: list[Weight] = field(repr=False)
    small_files: dict[str, bytes] = field(repr=False)
    sources: list[Source] = field(repr=False)
    """The model's, and then its base's if it is a LoRA."""
    layout: Layout = field(repr=False)
    tokenizer: PreparedTokenizer = field(repr=False)
    adapter: Changes | None = field(repr=False)
    """The LoRA that is merged into `weights`."""
    vllm_objection: str | None = None
    calibration: Calibration | None = None

    @property
    def merges(self) -> bool:
        return any(weight.delta for weight in self.weights)

    @property
    def hub_base(self) -> str | None:
        """A LoRA's base as `id@commit`, if that is on the Hub."""
        base = self.sources[-1]
        is_on_hub = base.revision and not base.name.startswith(UPLOAD_PREFIX)
        return f"{base.name}@{base.revision}" if self.adapter and is_on_hub else None


async def make_plan(
    model: str | Source,
    *,
    revision: str | None,
    scheme: Scheme,
    token: str | None = None,
    hub_url: str | None = None,
    max_bytes: int | None = None,
    allow_folders: bool = True,
    offline_repos: Collection[str] | None = None,
    base_model: str | None = None,
    calibration: Calibration | None = None,
) -> Plan:
    """Plan the artifact of a Hub id, `id@revision`, Hub URL or folder, or of an open source.

    With no `token` the machine's own is used, and with an empty one none. Under
    HF_HUB_OFFLINE only the `offline_repos` are taken from the cache, or with None any.
    Raises PermanentError for a model that cannot be served, TemporaryError for the Hub's trouble.
    """
    async with AsyncExitStack() as stack:
        opener = Opener(token, hub_url, allow_folders, stack, offline_repos)
        opened = await opener.open(model, revision, base_model)
        source, base = opened.source, opened.base
        own = await _adapters_config(opened)
        checked, adapter = await _draft(opened, own)
        source_bytes = _check_size(checked, source.name, max_bytes)

        tokenizer_files = await read_tokenizer_files(source, base)
        plain_config = dump_json(_tokenizer_hints(opened.config))
        tokenizer = await off_loop(lambda: prepare_tokenizer(tokenizer_files, plain_config))
        checked.notes += tokenizer.notes
        if adapter and TEMPLATE in base.files and not tokenizer.has_chat_template:
            checked.notes.append("The adapter's tokenizer has no chat template, unlike its base's.")
        _check_vocabulary(checked, tokenizer.size)
        scheme_made = await off_loop(lambda: _apply_scheme(checked, scheme))
        configs = await _generation_config(source, base, other_ends(own, opened.config))
        await untie_trained_head(checked)  # last, since it may read weights
        if own:
            checked.notes += await off_loop(
                lambda: untaken_values(own, opened.config, checked.config)
            )
        checked.notes += source.unused_subfolders(base)
        configs = {"config.json": dump_json(checked.config)} | configs

        weights = list(checked.weights.values())
        digest = await _digest(scheme_made, weights, configs | tokenizer.recipe)
        calibration = await off_loop(lambda: _calibration(checked, scheme, calibration))
    positions, objection = checked.layout.context_length, vllm_objection(checked.config)
    facts = ModelFacts(
        architecture=checked.layout.architecture,
        num_parameters=checked.num_parameters,
        context_length=positions and scaled_context(checked.config, positions),
        kv_bytes_per_token=checked.layout.kv_bytes_per_token,
        has_chat_template=tokenizer.has_chat_template,
        tensor_parallel_sizes=await off_loop(lambda: tensor_parallel_sizes(checked.config)),
        has_tower=has_tower(checked.config),
    )
    return Plan(
        digest=calibrated_digest(digest, calibration.recorded if calibration else None),
        revision=source.revision,
        model=facts,
        scheme=scheme_made,
        source_bytes=source_bytes,
        notes=checked.notes + ([objection] if objection else []),
        weights=weights,
        small_files=configs | tokenizer.files,
        sources=[source, base] if adapter else [source],
        layout=checked.layout,
        tokenizer=tokenizer,
        adapter=adapter,
        vllm_objection=objection,
        calibration=calibration,
    )


async def plan_base(merged: Plan) -> Plan:
    """The plan that a LoRA's base has when it is submitted itself, in the same way."""
    base, scheme = merged.sources[1], cast("Scheme", merged.scheme)
    return await make_plan(base, revision=None, scheme=scheme, calibration=merged.calibration)


def calibrated_digest(plain: str, how: Calibrated | None) -> str:
    """From the plain artifact's, so that a manifest is enough to tell whether a source is its."""
    if how is None:
        return plain
    recipe = json.dumps([plain, how.method, how.seed, how.data])
    return hashlib.sha256(recipe.encode()).hexdigest()[:DIGEST_LENGTH]


async def _adapters_config(opened: Opened) -> dict[str, Any]:
    file = opened.source.files.get("config.json")
    return parse_json(file.name, await file.read_whole()) if opened.adapter and file else {}


async def _draft(opened: Opened, own: dict[str, Any]) -> tuple[ArtifactDraft, Changes | None]:
    config, adapter, notes = opened.config, opened.adapter, list(opened.notes)
    if own:
        config, taken = await off_loop(lambda: adapted_config(own, opened.config))
        notes += taken
    if {*WEIGHT_FILES[:2]} <= opened.base.files.keys():  # one of which an earlier save has left
        notes.append(f"Used {WEIGHT_FILES[0]}, as transformers does, and not {WEIGHT_FILES[1]}.")
    tensors = await read_tensors(opened.base)
    model = await off_loop(lambda: check_model(config, tensors))
    model.notes[:0] = notes
    return model, await off_loop(lambda: merge_adapter(model, adapter)) if adapter else None


async def _generation_config(
    source: Source, base: Source, ends: int | list[int] | None
) -> dict[str, bytes]:
    if not (file := source.files.get(GENERATION_CONFIG) or base.files.get(GENERATION_CONFIG)):
        return {}
    settings = parse_json(file.name, await file.read_whole())
    if ends is not None and GENERATION_CONFIG not in source.files:
        settings[END] = ends  # or the base's would win over the adapter's config.json
    await off_loop(lambda: check_generation_config(settings))
    return {file.name: dump_json(settings)}


def _tokenizer_hints(config: dict[str, Any]) -> dict[str, object]:
    """The part of config.json by which AutoTokenizer picks a class."""
    return {key: config[key] for key in ("model_type", "tokenizer_class") if config.get(key)}


def _check_size(model: ArtifactDraft, name: str, max_bytes: int | None) -> int:
    size = sum(weight.stored.nbytes for weight in model.weights.values())
    if max_bytes is not None and size > max_bytes:
        raise PermanentError(
            "too_large",
            f"{name} has {size:,} bytes of weights, over the operator's size limit of "
            f"{max_bytes:,}. Submit a smaller model, or ask for a higher limit.",
        )
    return size


def _check_vocabulary(model: ArtifactDraft, tokens: int) -> None:
    if model.vocabulary is not None and tokens > model.vocabulary:
        raise PermanentError(
            "tokenizer_too_large",
            f"The tokenizer has {tokens:,} tokens, but the embedding {model.layout.embedding} has "
            f"only {model.vocabulary:,} rows. Call resize_token_embeddings(len(tokenizer)) before "
            "training, or use the tokenizer that the model was trained with.",
        )


def _apply_scheme(model: ArtifactDraft, scheme: Scheme) -> str:
    if existing := model.config.get("quantization_config"):
        model.notes.append("The checkpoint is already in compressed-tensors, and is kept as it is.")
        return scheme_of(existing)
    if scheme != "none":
        assign_encodings(model, scheme)
    return scheme


def _calibration(
    model: ArtifactDraft, scheme: Scheme, asked: Calibration | None
) -> Calibration | None:
    if asked is None:
        return None
    if refusal := why_not_calibrated(scheme):
        raise PermanentError("cannot_calibrate", refusal)
    if not any(weight.encoding for weight in model.weights.values()):
        model.notes.append("No layer is rounded, so there is nothing to calibrate.")
        return None
    if obstacle := families.objection(model.config):
        model.notes.append(f"Not calibrated, since {obstacle}.")
        return None
    calibration, notes = asked.without_verify_text()
    model.notes += notes
    return calibration


async def _digest(scheme: str, weights: list[Weight], small_files: dict[str, bytes]) -> str:
    """A hash of all that decides the artifact's bytes, and of no name of a repo or folder."""
    files = [weight.stored.file for weight in weights]
    files += [weight.delta.a.file for weight in weights if weight.delta]
    ids = {file: await file.content_id() for file in dict.fromkeys(files)}

    def origin(weight: Weight) -> list[object]:
        if (delta := weight.delta) is None:
            return [ids[weight.stored.file], None]
        change: list[object] = [ids[delta.a.file], delta.scale, delta.transposed]
        # Which of a module's pairs is whose depends on the adapter's config.
        return [ids[weight.stored.file], change + [delta.a.offset] * (delta.experts > 1)]

    def compute() -> str:
        recipe = [
            ARTIFACT_FORMAT_VERSION,
            scheme,
            {name: hashlib.sha256(data).hexdigest() for name, data in small_files.items()},
            {weight.name: origin(weight) for weight in weights},
        ]
        return hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()

    return (await off_loop(compute))[:DIGEST_LENGTH]
