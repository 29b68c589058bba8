"""A Hugging Face sequence classifier, loaded as data and run in batches."""

import json
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from modelyard.errors import ModelyardError
from modelyard.services.scorer.fetching import unusable

Row = Mapping[str, list[int]]
"""One tokenized text: its `input_ids`, and `token_type_ids` if the model has them."""

_LONGEST_INPUT = 2048
_BATCH_TOKENS = {"cpu": 1024, "cuda": 16_384}
# Each of these has transformers read other files, or fetch and run a kernel.
_REFUSED_KEYS = ("quantization_config", "transformers_weights", "configuration_files")


class Classifier:
    """Everything here blocks. Loading is not safe beside another load."""

    def __init__(self, folder: Path, device: str) -> None:
        transformers.utils.logging.disable_progress_bar()
        self.device = _device(device)
        try:
            self._model = _load(folder, self.device)
            self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True, split_special_tokens=True
            )
        except ModelyardError:
            raise
        except Exception as error:  # transformers raises errors of every kind
            raise unusable(f"transformers cannot load it: {error}") from error
        # For a folder with no tokenizer, transformers makes one that knows no words.
        if len(self.tokenizer) <= len(self.tokenizer.all_special_tokens) + 1:
            raise unusable("it has no tokenizer")
        self.config = self._model.config
        self.labels: list[str] = [str(label) for _, label in sorted(self.config.id2label.items())]
        positions = getattr(self.config, "max_position_embeddings", None) or _LONGEST_INPUT
        # RoBERTa and its kin keep two positions for themselves.
        self.max_tokens: int = min(self.tokenizer.model_max_length, positions - 2, _LONGEST_INPUT)

    def logits(self, rows: Sequence[Row], stop: threading.Event) -> torch.Tensor:
        """[rows, labels], in float32 on the CPU. Once `stop` is set, the result is void."""
        result = torch.zeros(len(rows), len(self.labels), dtype=torch.float32)
        pad = getattr(self.config, "pad_token_id", None)
        longest_first = sorted(range(len(rows)), key=lambda at: -len(rows[at]["input_ids"]))
        while longest_first and not stop.is_set():
            width = len(rows[longest_first[0]]["input_ids"])
            # Without a padding token, a decoder cannot tell where each text of a batch ends.
            size = 1 if pad is None else max(1, _BATCH_TOKENS[self.device.type] // width)
            batch, longest_first = longest_first[:size], longest_first[size:]
            result[batch] = self._forward([rows[at] for at in batch], width, pad or 0)
        if not result.isfinite().all():
            raise unusable("its outputs are not finite")
        return result

    @torch.no_grad()
    def _forward(self, rows: Sequence[Row], width: int, pad: int) -> torch.Tensor:
        def padded(lists: Sequence[list[int]], value: int) -> torch.Tensor:
            full = [each + [value] * (width - len(each)) for each in lists]
            return torch.tensor(full, device=self.device)

        ids = [row["input_ids"] for row in rows]
        inputs = {
            "input_ids": padded(ids, pad),
            "attention_mask": padded([[1] * len(each) for each in ids], 0),
        }
        if "token_type_ids" in rows[0]:
            inputs["token_type_ids"] = padded([row["token_type_ids"] for row in rows], 0)
        try:
            logits: torch.Tensor = self._model(**inputs).logits
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            raise unusable(f"it failed on a text: {error}") from error
        return logits.float().cpu()


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise unusable(f"scorer_device is {name}, and torch sees no such GPU")
    return device


def _load(folder: Path, device: torch.device) -> Any:
    _check_is_data(folder)
    factory = transformers.AutoModelForSequenceClassification
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # A config may name a kernel on the Hub as its attention, and that is code.
    safely: dict[str, Any] = {"trust_remote_code": False, "attn_implementation": "eager"}
    with torch.device("meta"):
        parameters = factory.from_config(config, **safely).num_parameters()
    weights = (file for sort in ("*.safetensors", "*.bin") for file in folder.glob(sort))
    if parameters > sum(file.stat().st_size for file in weights):
        raise unusable("its weights are missing, or fewer than its config.json describes")
    model, report = factory.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32 if device.type == "cpu" else "auto",
        weights_only=True,
        local_files_only=True,
        output_loading_info=True,
        use_kernels=False,  # else transformers may fetch code from the Hub
        **safely,
    )
    if missing := sorted(report["missing_keys"]):  # they would be random
        raise unusable(f"it is no trained sequence classifier: it lacks {missing[0]}")
    return model.to(device).eval()


def _check_is_data(folder: Path) -> None:
    if not (folder / "config.json").is_file():
        raise unusable("it has no config.json")
    text = (folder / "config.json").read_bytes()
    config = json.loads(text)
    if config.get("model_type") not in transformers.CONFIG_MAPPING and "auto_map" in config:
        raise unusable("it needs its own code, which modelyard never runs")
    for key in (*_REFUSED_KEYS, "experts_implementation", "_experts_implementation"):
        if config.get(key):
            raise unusable(f"its config.json has {key}, which the scorer does not take")
    for index in folder.glob("*.index.json"):
        for shard in json.loads(index.read_bytes())["weight_map"].values():
            if Path(shard).name != shard:
                raise unusable(f"{index.name} names {shard}, which is outside its folder")
