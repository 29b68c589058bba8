"""Reads a LoRA adapter, and refuses the kinds that cannot be merged."""

import re
from dataclasses import dataclass
from typing import Any

from modelyard.errors import PermanentError
from modelyard.schemas.checkpoint_files import ADAPTER_CONFIG, ADAPTER_WEIGHT_FILES
from modelyard.services.quantizer.checkpoint import has_weights, read_weight_file, saved_empty
from modelyard.services.quantizer.headers import FLOAT_NAMES, Stored
from modelyard.services.quantizer.names import in_tower, unwrapped
from modelyard.services.quantizer.sources import Source, parse_json
from modelyard.system.threads import off_loop

NAME_THE_BASE = "Set base_model (--base-model) to"
_MOST_CONFIG_BYTES = 8 << 20  # room to name every expert of the largest models
_LONGEST_NAME = 1024
_MERGE_IT = "Merge it with PEFT's merge_and_unload(), and submit the result."
_UNMERGED_OPTIONS = {
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "lora_bias": "LoRA with a bias",
    "layer_replication": "LoRA with replicated layers",
    "trainable_token_indices": "LoRA with trainable tokens",
}
# These change the base model's weights before training, in a way that the adapter does not hold.
_UNMERGED_STARTS = {
    "pissa": "PiSSA",
    "olora": "OLoRA",
    "corda": "CorDA",
    "loftq": "LoftQ",
    "astra": "Astra",
    "lora_ga": "LoRA-GA",
}
_FACTOR = re.compile(
    r"(.+?)((?:\.base_layer)*)\.lora_(embedding_)?(A|B|magnitude_vector)"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?:\.weight)?"
)


@dataclass(frozen=True)
class Pair:
    a: Stored
    b: Stored
    magnitude: Stored | None
    embedding: bool


@dataclass(frozen=True)
class LoraUpdate:
    """Adds `scale * b @ a` to a weight, or its transpose."""

    a: Stored
    b: Stored
    scale: float
    transposed: bool
    magnitude: Stored | None = None
    """DoRA's: the norm that each output's weights then have."""
    experts: int = 1
    """How many pairs `a` and `b` hold."""
    piece: tuple[int, int] | None = None
    """For a weight that is a part of one expert: that expert, and its first row there."""


@dataclass(frozen=True)
class Adapter:
    config: dict[str, Any]
    pairs: dict[tuple[str, int], Pair]
    """By module, and by how many other pairs are wrapped around this one there."""
    replacements: dict[str, Stored]
    """Whole tensors, from `modules_to_save` and trained biases."""

    @property
    def base(self) -> str:
        return str(self.config.get("base_model_name_or_path") or "")


def is_adapter(source: Source) -> bool:
    """Whether it is an adapter and nothing more."""
    return ADAPTER_CONFIG in source.files and not has_weights(source)


async def read_adapter_config(source: Source) -> dict[str, Any]:
    if (file := source.files[ADAPTER_CONFIG]).size > _MOST_CONFIG_BYTES:
        raise bad_adapter(
            f"{ADAPTER_CONFIG} has {file.size:,} bytes, and the limit is "
            f"{_MOST_CONFIG_BYTES >> 20} MiB. Use the one that was saved with the adapter."
        )
    data = await file.read_whole()
    return await off_loop(lambda: parse_json(ADAPTER_CONFIG, data))


async def read_adapter(source: Source) -> Adapter:
    file = next((source.files[name] for name in ADAPTER_WEIGHT_FILES if name in source.files), None)
    if file and ADAPTER_CONFIG not in source.files:
        raise bad_adapter(f"{source.name} has {file.name} but no {ADAPTER_CONFIG}. Add it.")
    config = await read_adapter_config(source)
    _refuse_other_kinds(config)
    if file is None:
        lacking = ADAPTER_WEIGHT_FILES[0]
        raise bad_adapter(f"{source.name} has {ADAPTER_CONFIG} but no {lacking}. Add it.")

    factors: dict[tuple[str, int], dict[str, Stored]] = {}
    replacements, embeddings = {}, set()
    tensors = await read_weight_file(file)
    adapter_name = re.escape(_adapter_name(file.name, tensors))
    wrappers = re.compile(rf"base_layer\.|modules_to_save\.({adapter_name}\.)?")
    for saved_name, tensor in tensors.items():
        name = unwrapped(saved_name)
        if not tensor.elements:
            raise saved_empty(saved_name, tensor.shape)
        if factor := _FACTOR.fullmatch(name):
            factors.setdefault((factor[1], factor[2].count(".")), {})[factor[4]] = tensor
            if factor[3]:
                embeddings.add(factor[1])
        elif "lora_" in name:
            raise unmerged(f"LoRA with {saved_name}")
        elif ".original_module." not in name:
            replacements[wrappers.sub("", name)] = tensor
    if not factors and not replacements:
        raise bad_adapter(
            f"{file.name} holds no tensors. Gather the weights and save the adapter again."
        )
    pairs = {
        place: _pair(config, place[0], parts, embedding=place[0] in embeddings)
        for place, parts in factors.items()
    }
    return Adapter(config, pairs, replacements)


def check_fit(name: str, delta: LoraUpdate, weight: Stored | None) -> None:
    shape = (delta.b.shape[0], delta.a.shape[1])[:: -1 if delta.transposed else 1]
    is_whole = delta.piece is None  # a piece has been fitted to its stack
    shape = shape if delta.experts == 1 else (delta.experts, *shape)
    if weight is None or (is_whole and weight.shape != shape) or weight.dtype not in FLOAT_NAMES:
        found = f"it as {weight.dtype} {list(weight.shape)}" if weight else "no such tensor"
        raise wrong_base(f"The adapter changes {name} as {list(shape)}, but its base has {found}")


def wrong_base(cause: str) -> PermanentError:
    return bad_adapter(
        f"{cause}. {NAME_THE_BASE} the unquantized model that it was trained on, or correct "
        "base_model_name_or_path."
    )


def _adapter_name(file: str, tensors: dict[str, Stored]) -> str:
    """save_pretrained takes it out of the keys, but a state dict that is saved by hand keeps it."""
    if (longest := max(map(len, tensors), default=0)) > _LONGEST_NAME:
        raise bad_adapter(
            f"A tensor's name in {file} has {longest:,} characters, and the limit is "
            f"{_LONGEST_NAME:,}. Save the adapter again."
        )
    factors = filter(None, map(_FACTOR.fullmatch, map(unwrapped, tensors)))
    names = sorted({factor["adapter"] or "default" for factor in factors})
    if len(names) > 1:
        raise bad_adapter(
            f"{file} holds several adapters: {', '.join(names)}. Save the one to serve with "
            "save_pretrained(selected_adapters=[NAME]), and submit its folder."
        )
    return names[0] if names else "default"


def _pair(
    config: dict[str, Any], module: str, parts: dict[str, Stored], *, embedding: bool
) -> Pair:
    a, b, magnitude = parts.get("A"), parts.get("B"), parts.get("magnitude_vector")
    if a is None or b is None:
        raise bad_adapter(
            f"The adapter has only one of lora_A and lora_B for {module}. Save it again."
        )
    if len(a.shape) > 2 and not in_tower(module):
        raise unmerged(f"LoRA on a convolution, {module}")
    floats = all(part.dtype in FLOAT_NAMES for part in parts.values())
    if not floats or min(len(a.shape), len(b.shape)) < 2 or a.shape[0] != b.shape[1]:
        raise bad_adapter(
            f"The adapter's lora_A and lora_B for {module} do not fit. Gather its weights, if "
            "FSDP or DeepSpeed had split them, and save it again."
        )
    if bool(config.get("use_dora")) != bool(magnitude):
        raise bad_adapter(
            f"{ADAPTER_CONFIG} and the tensors of {module} disagree on whether this is DoRA "
            "(use_dora). Use the config that was saved with them."
        )
    if magnitude and magnitude.elements != b.shape[0]:
        raise bad_adapter(f"DoRA's magnitudes for {module} do not fit its lora_B. Save it again.")
    return Pair(a, b, magnitude, embedding)


def _refuse_other_kinds(config: dict[str, Any]) -> None:
    if not config.get("peft_type"):
        raise bad_adapter(f'{ADAPTER_CONFIG} has no peft_type. For a LoRA, set it to "LORA".')
    if str(kind := config["peft_type"]).strip().upper() != "LORA":
        raise unmerged(f"{kind!r} (peft_type)")
    if (task := config.get("task_type")) not in (None, "CAUSAL_LM"):
        raise PermanentError(
            "not_causal_lm",
            f"{ADAPTER_CONFIG} describes an adapter for {task}, not for a causal language model. "
            "Submit one with task_type CAUSAL_LM.",
        )
    for option, name in _UNMERGED_OPTIONS.items():
        if config.get(option):
            raise unmerged(f"{name} ({option})")
    start = str(config.get("init_lora_weights")).lower().partition("_niter")[0]
    if start in _UNMERGED_STARTS:
        raise unmerged(f"{_UNMERGED_STARTS[start]} (init_lora_weights)")


def unmerged(kind: str) -> PermanentError:
    return PermanentError(
        "unsupported_adapter",
        f"The adapter's kind is {kind}, which modelyard does not merge. {_MERGE_IT}",
    )


def bad_adapter(message: str) -> PermanentError:
    return PermanentError("bad_adapter", message)
