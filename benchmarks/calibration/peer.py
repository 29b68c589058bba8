"""Runs llm-compressor's GPTQ, in its own venv: `peer.py GROUP MODEL OUT TEXT DTYPE [DAMPING]`."""

import json
import sys
from pathlib import Path

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM


def main(group: str, model: str, out: str, text: str, dtype: str, damping: str = "0.1") -> None:
    scheme = preset_name_to_scheme("W4A16", ["Linear"])
    scheme.weights.group_size = int(group)
    scheme.weights.observer = "imatrix_mse"
    rows = json.loads(Path(text).read_text())
    masks = [[1] * len(row) for row in rows]
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
    oneshot(
        model=loaded,
        dataset=Dataset.from_dict({"input_ids": rows, "attention_mask": masks}),
        recipe=GPTQModifier(
            config_groups={"group_0": scheme}, ignore=["lm_head"], dampening_frac=float(damping)
        ),
        num_calibration_samples=len(rows),
        max_seq_length=len(rows[0]),
    )
    loaded.save_pretrained(out, save_compressed=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
