"""Reads a LoRA adapter, and says how it changes each tensor of its base model."""

import math
import re
from dataclasses import dataclass
from typing import Any

from modelyard.errors import PermanentError
from modelyard.schemas.checkpoint_files import ADAPTER_CONFIG, ADAPTER_WEIGHT_FILES
from modelyard.services.quantizer.checkpoint import has_weights, read_weight_file
from modelyard.services.quantizer.codes import Floats, as_floats, read_bits
from modelyard.services.quantizer.headers import FLOAT_NAMES, Stored
from modelyard.services.quantizer.sources import Source, parse_json
from modelyard.system.threads import off_loop

_MERGE_IT = "Merge it with PEFT's merge_and_unload(), and submit the result."
_UNMERGED_OPTIONS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "lora_bias": "LoRA with a bias",
    "layer_replication": "LoRA with replicated layers",
    "target_parameters": "LoRA on bare parameters",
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
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_WRAPPERS = re.compile(r"^base_model\.model\.|base_layer\.|modules_to_save\.(default\.)?")


@dataclass(frozen=True)
class LoraUpdate:
    """Adds `scale * b @ a` to a weight, or its transpose."""

    a: Stored
    b: Stored
    scale: float
    transposed: bool


@dataclass(frozen=True)
class Adapter:
    config: dict[str, Any]
    deltas: dict[str, LoraUpdate]
    replacements: dict[str, Stored]
    """Whole tensors, from `modules_to_save` and trained biases."""

    @property
    def base(self) -> str:
        return str(self.config["base_model_name_or_path"])

    @property
    def rank(self) -> int:
        """The highest of its layers'."""
        return max((delta.a.shape[0] for delta in self.deltas.values()), default=0)


def is_adapter(source: Source) -> bool:
    """Whole weights beside an adapter are taken to have it merged already."""
    return ADAPTER_CONFIG in source.files and not has_weights(source)


async def read_adapter(source: Source) -> Adapter:
    config = parse_json(ADAPTER_CONFIG, await source.files[ADAPTER_CONFIG].read_whole())
    _refuse_other_kinds(config)
    if not config.get("base_model_name_or_path"):
        raise _bad(
            f"{ADAPTER_CONFIG} has no base_model_name_or_path. Set it to the base model's id."
        )
    file = next((source.files[name] for name in ADAPTER_WEIGHT_FILES if name in source.files), None)
    if file is None:
        lacking = ADAPTER_WEIGHT_FILES[0]
        raise _bad(f"{source.name} has {ADAPTER_CONFIG} but no {lacking}. Add it and resubmit.")

    factors: dict[tuple[str, bool], dict[str, Stored]] = {}
    replacements = {}
    for saved_name, tensor in (await read_weight_file(file)).items():
        name = _WRAPPERS.sub("", saved_name)
        if factor := _FACTOR.fullmatch(name):
            factors.setdefault((factor[1], bool(factor[2])), {})[factor[3]] = tensor
        elif "lora_" in name:
            raise _unmerged(f"LoRA with {saved_name}")
        elif ".original_module." not in name:
            replacements[name] = tensor
    if not factors and not replacements:
        raise _bad(f"{file.name} holds no tensors. Gather the weights and save the adapter again.")
    deltas = {
        f"{module}.weight": _delta(config, module, pair, embedding=embedding)
        for (module, embedding), pair in factors.items()
    }
    return Adapter(config, deltas, replacements)


async def read_factors(delta: LoraUpdate) -> tuple[Floats, Floats]:
    """Two matrices whose product is the change."""
    a, b = await read_bits(delta.a), await read_bits(delta.b)

    def widen() -> tuple[Floats, Floats]:
        left, right = as_floats(b, delta.b.dtype), as_floats(a, delta.a.dtype)
        left *= delta.scale
        return (right.T, left.T) if delta.transposed else (left, right)

    return await off_loop(widen)


def check_fit(name: str, delta: LoraUpdate, weight: Stored | None) -> None:
    shape = (delta.b.shape[0], delta.a.shape[1])[:: -1 if delta.transposed else 1]
    if weight is None or weight.shape != shape or weight.dtype not in FLOAT_NAMES:
        found = f"it as {weight.dtype} {list(weight.shape)}" if weight else "no such tensor"
        raise wrong_base(f"The adapter changes {name} as {list(shape)}, but its base has {found}")


def wrong_base(cause: str) -> PermanentError:
    return _bad(f"{cause}. Set base_model_name_or_path to the model that it was trained on.")


def _delta(
    config: dict[str, Any], module: str, pair: dict[str, Stored], *, embedding: bool
) -> LoraUpdate:
    a, b = pair.get("A"), pair.get("B")
    if a is None or b is None:
        raise _bad(f"The adapter has only one of lora_A and lora_B for {module}. Save it again.")
    matrices = all(len(factor.shape) == 2 and factor.dtype in FLOAT_NAMES for factor in (a, b))
    if not matrices or not 0 < a.shape[0] == b.shape[1]:
        raise _bad(f"The adapter's lora_A and lora_B for {module} do not fit. Save it again.")
    rank, alpha = a.shape[0], config.get("lora_alpha", 8)
    try:
        for pattern, own_alpha in (config.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                alpha = own_alpha
                break
        scale = float(alpha) / (math.sqrt(rank) if config.get("use_rslora") else rank)
        if not math.isfinite(scale):
            raise ValueError(alpha)
    except (AttributeError, OverflowError, TypeError, ValueError, re.error) as error:
        raise _bad(
            f"{ADAPTER_CONFIG} has a bad lora_alpha or alpha_pattern. Correct it."
        ) from error
    # PEFT sets fan_in_fan_out for Conv1D layers, and a model with those has a Linear head.
    conv = bool(config.get("fan_in_fan_out")) and not module.endswith("lm_head")
    return LoraUpdate(a, b, scale, transposed=embedding or conv)


def _refuse_other_kinds(config: dict[str, Any]) -> None:
    if not config.get("peft_type"):
        raise _bad(f'{ADAPTER_CONFIG} has no peft_type. For a LoRA, set it to "LORA".')
    if str(kind := config["peft_type"]).strip().upper() != "LORA":
        raise _unmerged(f"{kind!r} (peft_type)")
    if (task := config.get("task_type")) not in (None, "CAUSAL_LM"):
        raise PermanentError(
            "not_causal_lm",
            f"{ADAPTER_CONFIG} describes an adapter for {task}, not for a causal language model. "
            "Submit one with task_type CAUSAL_LM.",
        )
    for option, name in _UNMERGED_OPTIONS.items():
        if config.get(option):
            raise _unmerged(f"{name} ({option})")
    start = str(config.get("init_lora_weights")).lower().partition("_niter")[0]
    if start in _UNMERGED_STARTS:
        raise _unmerged(f"{_UNMERGED_STARTS[start]} (init_lora_weights)")


def _unmerged(kind: str) -> PermanentError:
    return PermanentError(
        "unsupported_adapter",
        f"The adapter's kind is {kind}, which modelyard does not merge. {_MERGE_IT}",
    )


def _bad(message: str) -> PermanentError:
    return PermanentError("bad_adapter", message)
