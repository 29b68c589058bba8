"""Reads an adapter in peft's format, and refuses one that cannot be applied in whole."""

import json
import math
import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from modelyard.services.predictor.adapters import Factors, Form, Target
from modelyard.services.predictor.protocol import RequestError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_FLOATS = ("F64", "F32", "F16", "BF16")
_MERGE_IT = "Merge it into its base, and serve that"
# peft gains variants of LoRA with each release, so any other setting must be off.
_PLAIN_SETTINGS = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "bias", "init_lora_weights"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "ensure_weight_tying"),
    *("megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
}
# The other ways to start a LoRA change its base too.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


class AdapterFiles:
    """Opening checks all but the numbers themselves."""

    def __init__(self, folder: Path, targets: Mapping[str, Target], max_rank: int) -> None:
        self._folder = folder
        rank, self._scale = self._rank_and_scale(self._config(), max_rank)
        try:
            self._file: Any = safe_open(folder / WEIGHTS, framework="pt", backend="pread")
        except (OSError, SafetensorError) as error:
            raise self._damaged(f"{WEIGHTS} cannot be read ({error})") from error
        self._names: dict[tuple[Target, str], str] = {}
        for name in self._file.keys():  # noqa: SIM118
            if self._names.setdefault(self._factor(name, targets, rank), name) != name:
                raise self._damaged(f"{name} is for a layer that another tensor changes too")
        if not self._names:
            raise self._damaged(f"{WEIGHTS} holds no tensors")
        for (target, side), name in self._names.items():
            if (target, other := "B" if side == "A" else "A") not in self._names:
                raise self._damaged(f"{name} has no lora_{other} to go with it")
        self.form = Form.of(rank, (target for target, _ in self._names))

    def read_into(self, sites: Mapping[Hashable, Factors]) -> None:
        for factors in sites.values():
            parts = factors.a[0].chunk(len(factors.b), dim=1)
            for a, (target, b) in zip(parts, factors.b.items(), strict=True):
                a.copy_(self._tensor(target, "A").T)
                rows = self._tensor(target, "B") * self._scale
                b[0].copy_((rows if target.order is None else rows[target.order]).T)

    def _tensor(self, target: Target, side: str) -> Tensor:
        name = self._names[target, side]
        try:
            tensor: Tensor = self._file.get_tensor(name).float()
        except (OSError, SafetensorError) as error:
            raise self._damaged(f"{name} cannot be read ({error})") from error
        if not math.isfinite(tensor.sum()):
            raise self._error(f"{name} holds NaN or infinity. Use an earlier checkpoint of it")
        return tensor

    def _config(self) -> dict[str, Any]:
        try:
            config = json.loads((self._folder / CONFIG).read_bytes())
        except (OSError, ValueError) as error:
            raise self._damaged(f"{CONFIG} cannot be read ({error})") from error
        if not isinstance(config, dict):
            raise self._damaged(f"{CONFIG} is not a JSON object")
        return config

    def _rank_and_scale(self, config: dict[str, Any], max_rank: int) -> tuple[int, float]:
        plain = {"peft_type": ("LORA",), "bias": ("none", None), "init_lora_weights": _PLAIN_STARTS}
        unplain = [key for key, values in plain.items() if config.get(key) not in values]
        unplain += [key for key, value in config.items() if value and key not in _PLAIN_SETTINGS]
        if unplain:
            setting = f"{unplain[0]} is {json.dumps(config.get(unplain[0]))}"
            raise self._error(f"its {setting}, and only plain LoRA is attached. {_MERGE_IT}")
        rank, alpha = config.get("r"), config.get("lora_alpha")
        if type(rank) is not int or rank < 1:
            raise self._damaged(f"the r in {CONFIG} is not a whole number above 0")
        if not isinstance(alpha, int | float) or not abs(alpha) < 2**32:
            raise self._damaged(f"the lora_alpha in {CONFIG} is not a usable number")
        if rank > max_rank:
            cause = f"its rank is {rank}, and this server takes up to {max_rank}"
            raise self._error(f"{cause}. Raise --max-lora-rank")
        return rank, alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)

    def _factor(self, name: str, targets: Mapping[str, Target], rank: int) -> tuple[Target, str]:
        if not (match := _FACTOR.fullmatch(name)):
            raise self._error(f"{name} is not a linear layer's lora_A or lora_B. {_MERGE_IT}")
        module, side = match.groups()
        if not (target := targets.get(module)):
            raise self._error(
                f"it changes {module}, which is not a linear layer that can be adapted in this "
                "model's decoder. Check that this model is its base, or merge the two"
            )
        header = self._file.get_slice(name)
        wanted = [rank, target.columns] if side == "A" else [target.rows, rank]
        if header.get_shape() != wanted:
            raise self._error(
                f"{name} has the shape {header.get_shape()}, but the model and its r imply "
                f"{wanted}. Check that this model is its base"
            )
        if header.get_dtype() not in _FLOATS:
            raise self._damaged(f"{name} is {header.get_dtype()}, not {' or '.join(_FLOATS)}")
        return target, side

    def _damaged(self, cause: str) -> RequestError:
        return self._error(f"{cause}. Save or copy it again")

    def _error(self, cause: str) -> RequestError:
        message = f"The adapter `{self._folder.name}` cannot be served: {cause}."
        return RequestError(404, message, "model")
