"""Inspects a model without moving its weights, and plans its artifact."""

import hashlib
import importlib
import json
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import cast

from modelyard.errors import PermanentError
from modelyard.schemas.artifact import ARTIFACT_FORMAT_VERSION, ModelFacts, Scheme
from modelyard.schemas.checkpoint_files import GENERATION_CONFIG
from modelyard.schemas.source import is_folder, parse_model
from modelyard.services.quantizer.adapters import Adapter, is_adapter, read_adapter
from modelyard.services.quantizer.checkpoint import read_config, read_tensors
from modelyard.services.quantizer.layout import Layout
from modelyard.services.quantizer.parallelism import tensor_parallel_sizes
from modelyard.services.quantizer.schemes import scheme_of
from modelyard.services.quantizer.sources import Source, dump_json, open_folder, parse_json
from modelyard.services.quantizer.tokenizing import (
    PreparedTokenizer,
    has_tokenizer,
    prepare_tokenizer,
    read_tokenizer_files,
)
from modelyard.services.quantizer.weights import (
    ArtifactDraft,
    Weight,
    assign_encodings,
    check_model,
    merge_adapter,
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
    adapter: Adapter | None = field(repr=False)
    """The LoRA that is merged into `weights`."""

    @property
    def merges(self) -> bool:
        return any(weight.delta for weight in self.weights)


@dataclass
class _Opener:
    token: str | None = field(repr=False)
    hub_url: str | None
    allow_folders: bool
    stack: AsyncExitStack
    opened: list[Source] = field(default_factory=list)

    async def open(self, model: str | Source, revision: str | None) -> Source:
        source = model if isinstance(model, Source) else await self._find(model, revision)
        await self.stack.enter_async_context(source.connected())
        self.opened.append(source)
        return source

    async def _find(self, model: str, revision: str | None) -> Source:
        try:
            name, named_revision = parse_model(model)
        except ValueError as error:
            raise PermanentError("no_such_model", str(error)) from error
        if revision and named_revision and revision != named_revision:
            raise PermanentError(
                "no_such_revision", f"{model} names another revision than {revision}. Give one."
            )
        if not is_folder(name):
            # Imported late and off the loop: it is slow, and a folder needs no HTTP client.
            await off_loop(lambda: importlib.import_module(f"{__package__}.hub"))
            from modelyard.services.quantizer.hub import open_repo

            return await open_repo(name, revision or named_revision, self.token, self.hub_url)
        if not self.allow_folders:
            raise PermanentError(
                "folder_not_allowed",
                f"{name} is a folder, which only this machine's operator may submit. Upload the "
                "model to the Hub and give its id.",
            )
        if revision:
            raise PermanentError(
                "no_such_revision", f"{name} is a folder, which has no revisions. Leave it out."
            )
        return await off_loop(lambda: open_folder(name))

    async def open_base(self, adapter: Adapter) -> Source:
        # An adapter that is no folder is a stranger's, and must not reach this machine's folders.
        self.allow_folders &= self.opened[0].revision is None
        try:
            return await self.open(adapter.base, adapter.config.get("revision"))
        except PermanentError as error:
            message = f"The adapter's base_model_name_or_path cannot be used: {error.message}"
            raise PermanentError(error.code, message) from error


async def make_plan(
    model: str | Source,
    *,
    revision: str | None,
    scheme: Scheme,
    token: str | None = None,
    hub_url: str | None = None,
    max_bytes: int | None = None,
    allow_folders: bool = True,
) -> Plan:
    """Plan the artifact of a Hub id, `id@revision`, Hub URL or folder, or of an open source.

    With no `token` the machine's own is used, and with an empty one none.
    Raises PermanentError for a model that cannot be served, TemporaryError for the Hub's trouble.
    """
    async with AsyncExitStack() as stack:
        opener = _Opener(token, hub_url, allow_folders, stack)
        source = base = await opener.open(model, revision)
        adapter = await read_adapter(source) if is_adapter(source) else None
        if adapter:
            base = await opener.open_base(adapter)
        config, tensors = await read_config(base), await read_tensors(base)
        checked = await off_loop(lambda: check_model(config, tensors))
        if adapter:
            merge_adapter(checked, adapter)
        source_bytes = _check_size(checked, source.name, max_bytes)

        tokenizer_files = await read_tokenizer_files(source if has_tokenizer(source) else base)
        plain_config = dump_json(_tokenizer_hints(checked.config))
        tokenizer = await off_loop(lambda: prepare_tokenizer(tokenizer_files, plain_config))
        _check_vocabulary(checked, tokenizer.size)
        scheme_made = await off_loop(lambda: _apply_scheme(checked, scheme))
        configs = {"config.json": dump_json(checked.config)}
        if file := source.files.get(GENERATION_CONFIG) or base.files.get(GENERATION_CONFIG):
            configs[file.name] = dump_json(parse_json(file.name, await file.read_whole()))

        weights = list(checked.weights.values())
        digest = await _digest(scheme_made, weights, configs | dict(tokenizer_files))
    facts = ModelFacts(
        architecture=checked.layout.architecture,
        num_parameters=checked.num_parameters,
        context_length=checked.layout.context_length,
        kv_bytes_per_token=checked.layout.kv_bytes_per_token,
        has_chat_template=tokenizer.has_chat_template,
        tensor_parallel_sizes=await off_loop(lambda: tensor_parallel_sizes(checked.config)),
    )
    return Plan(
        digest=digest,
        revision=source.revision,
        model=facts,
        scheme=scheme_made,
        source_bytes=source_bytes,
        notes=checked.notes,
        weights=weights,
        small_files=configs | tokenizer.files,
        sources=opener.opened,
        layout=checked.layout,
        tokenizer=tokenizer,
        adapter=adapter,
    )


async def plan_base(merged: Plan) -> Plan:
    """The plan that a LoRA's base has when it is submitted itself."""
    return await make_plan(merged.sources[1], revision=None, scheme=cast("Scheme", merged.scheme))


def _tokenizer_hints(config: dict[str, object]) -> dict[str, object]:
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


async def _digest(scheme: str, weights: list[Weight], small_files: dict[str, bytes]) -> str:
    """A hash of all that decides the artifact's bytes, and of no name of a repo or folder."""
    files = [weight.stored.file for weight in weights]
    files += [weight.delta.a.file for weight in weights if weight.delta]
    ids = {file: await file.content_id() for file in dict.fromkeys(files)}

    def compute() -> str:
        recipe = [
            ARTIFACT_FORMAT_VERSION,
            scheme,
            {name: hashlib.sha256(data).hexdigest() for name, data in small_files.items()},
            {
                weight.name: [
                    ids[weight.stored.file],
                    weight.delta
                    and [ids[weight.delta.a.file], weight.delta.scale, weight.delta.transposed],
                ]
                for weight in weights
            },
        ]
        return hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()

    return (await off_loop(compute))[:DIGEST_LENGTH]
