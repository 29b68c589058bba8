"""Opens what was submitted and, for a LoRA, decides which weights are its base."""

import importlib
import posixpath
import re
from collections.abc import Collection
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from modelyard.errors import ModelyardError, PermanentError, TemporaryError
from modelyard.schemas.checkpoint_files import ADAPTER_CONFIG, ADAPTER_WEIGHT_FILES
from modelyard.schemas.source import is_folder, parse_model
from modelyard.schemas.upload import UPLOAD_PREFIX
from modelyard.services.quantizer.adapters import (
    NAME_THE_BASE,
    Adapter,
    bad_adapter,
    is_adapter,
    read_adapter,
    read_adapter_config,
)
from modelyard.services.quantizer.checkpoint import has_weights, read_config, read_tensors
from modelyard.services.quantizer.codes import same_values
from modelyard.services.quantizer.sources import Source, open_folder
from modelyard.services.quantizer.weights import check_model, merge_adapter
from modelyard.system.threads import off_loop

_ADAPTER_FILES = (ADAPTER_CONFIG, *ADAPTER_WEIGHT_FILES)
_QUANTIZED_NAME = re.compile(r"(-unsloth)?-bnb-[48]bit$")


@dataclass(frozen=True)
class Opened:
    source: Source
    base: Source
    """Whose weights are used: the source itself, unless it is a LoRA."""
    config: dict[str, Any]
    adapter: Adapter | None = None
    notes: tuple[str, ...] = ()


@dataclass
class Opener:
    token: str | None = field(repr=False)
    hub_url: str | None
    allow_folders: bool
    stack: AsyncExitStack
    offline_repos: Collection[str] | None = None

    async def open(self, model: str | Source, revision: str | None, base: str | None) -> Opened:
        source = await self._connect(model, revision, self.allow_folders)
        present = [name for name in _ADAPTER_FILES if name in source.files]
        if present and has_weights(source) and not base:
            return await self._beside_weights(source)
        if present:
            return await self._on_its_base(source, await read_adapter(source), base)
        config = await read_config(source)
        if base:
            raise PermanentError(
                "not_an_adapter",
                f"base_model is for a LoRA, and {source.name} holds whole weights. Leave "
                "base_model out.",
            )
        return Opened(source, source, config)

    async def _on_its_base(self, source: Source, adapter: Adapter, given: str | None) -> Opened:
        base = await self._open_base(source, adapter, given)
        if is_adapter(base):
            raise bad_adapter(
                f"The adapter's base, {base.name}, is itself an adapter. Merge that one with "
                f"`modelyard quantize --scheme none`. {NAME_THE_BASE} the result."
            )
        try:
            config = await read_config(base)
        except PermanentError as error:
            if error.code != "already_quantized":
                raise
            original = _QUANTIZED_NAME.sub("", base.name)
            guess = f", which may be {original}" if original != base.name else ""
            raise PermanentError(
                error.code,
                f"The adapter's base, {base.name}, is already quantized, as for QLoRA, so nothing "
                f"can be merged into it. {NAME_THE_BASE} the unquantized model{guess}.",
            ) from error
        notes = []
        if not base.is_same(source) and has_weights(source):
            notes.append("Used base_model, and left out the whole weights beside the adapter.")
        if not base.is_same(source) and ADAPTER_CONFIG in base.files:
            notes.append(f"Left out the other adapter that lies in {base.name}.")
        return Opened(source, _without_adapter(base), config, adapter, tuple(notes))

    async def _beside_weights(self, source: Source) -> Opened:
        """They are either the base, or the result of merging, which must not be done twice."""
        config = await read_config(source)
        try:
            adapter = await read_adapter(source)
            if await self._holds_base(source, config, adapter):
                note = "The weights beside the adapter are its base, so the adapter is applied."
                return Opened(source, _without_adapter(source), config, adapter, (note,))
            why = "They differ from its base's, so they are taken to have it merged already."
        except ModelyardError as error:
            # Only a folder has to work with no Hub, and a base must not pass for what it became.
            may_pass = isinstance(error, TemporaryError) and source.revision is not None
            if may_pass or await _names_itself(source):
                raise
            why = error.message
        note = (
            f"Used the whole weights, and left out the adapter beside them. {why} To apply an "
            "adapter to those weights, name them in base_model too."
        )
        return Opened(source, source, config, notes=(note,))

    async def _holds_base(self, source: Source, config: dict[str, Any], adapter: Adapter) -> bool:
        tensors = await read_tensors(source)
        ours = await off_loop(lambda: check_model(config, tensors))
        before = dict(ours.weights)
        changes = await off_loop(lambda: merge_adapter(ours, adapter))
        try:
            base = await self._open_base(source, adapter, None)
        except PermanentError:
            if await _names_itself(source):
                return True
            raise
        if base.is_same(source):
            return True
        base_config, base_tensors = await read_config(base), await read_tensors(base)
        theirs = (await off_loop(lambda: check_model(base_config, base_tensors))).weights
        changed = {*(changes.deltas or changes.replacements)} & before.keys() & theirs.keys()
        # A tower's pairs stay zero in training on text, so they would prove nothing.
        name = min(changed & ours.layout.linear or changed, default=None)
        return name is not None and await same_values(before[name].stored, theirs[name].stored)

    async def _open_base(self, source: Source, adapter: Adapter, given: str | None) -> Source:
        if not (given or adapter.base):
            raise bad_adapter(
                f"{ADAPTER_CONFIG} has no base_model_name_or_path. {NAME_THE_BASE} the base model."
            )
        try:
            if given:
                return await self._connect(given, None, self.allow_folders)
            # An adapter that is no folder is a stranger's, and must not reach this machine's.
            folders = self.allow_folders and source.revision is None
            return await self._connect(adapter.base, adapter.config.get("revision"), folders)
        except PermanentError as error:
            named = "base_model" if given else "The adapter's base_model_name_or_path"
            cure = "" if given else " base_model (--base-model) can name another base."
            message = f"{named} cannot be used: {error.message}{cure}"
            raise PermanentError(error.code, message) from error

    async def _connect(self, model: str | Source, revision: str | None, folders: bool) -> Source:
        source = model if isinstance(model, Source) else await self._find(model, revision, folders)
        await self.stack.enter_async_context(source.connected())
        return source

    async def _find(self, model: str, revision: str | None, folders: bool) -> Source:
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

            self._require_offered(name)
            return await open_repo(name, revision or named_revision, self.token, self.hub_url)
        if not folders:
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

    def _require_offered(self, name: str) -> None:
        """The cache proves no right. The refusal does not say whether the repo is in it."""
        from huggingface_hub import constants

        is_limited = constants.HF_HUB_OFFLINE and self.offline_repos is not None
        if is_limited and name not in (self.offline_repos or ()):
            raise PermanentError(
                "not_offered",
                f"This installation is offline, so it cannot ask the Hub whether you may read "
                f"{name}. Upload the model, or ask the operator to name it in offline_repos.",
            )


async def _names_itself(source: Source) -> bool:
    """Whether its adapter's base is this repo or folder, which may since have been moved."""
    try:
        config = await read_adapter_config(source)
    except (KeyError, PermanentError):
        return False
    base = str(config.get("base_model_name_or_path")).rstrip("/")
    if "/" in base and not is_folder(base):
        return source.name == base or source.name.endswith(f"/{base}")
    return posixpath.basename(base) == posixpath.basename(source.name.removeprefix(UPLOAD_PREFIX))


def _without_adapter(source: Source) -> Source:
    files = {name: file for name, file in source.files.items() if name not in _ADAPTER_FILES}
    return replace(source, files=files)
