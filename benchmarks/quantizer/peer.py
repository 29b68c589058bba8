"""Runs llm-compressor, in its own venv: `python peer.py ENTRY SCHEME GROUP MODEL OUT`."""

import json
import sys
import time

from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import model_free_ptq, oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM

PRESETS = {"w8a8": "W8A8", "fp8": "FP8_DYNAMIC", "w4a16": "W4A16"}


def main(entry: str, scheme_name: str, group: str, model: str, out: str) -> None:
    scheme = preset_name_to_scheme(PRESETS[scheme_name], ["Linear"])
    if scheme_name == "w4a16":
        scheme.weights.group_size = int(group)
    started = time.perf_counter()
    if entry == "oneshot":
        loaded = AutoModelForCausalLM.from_pretrained(model, dtype="auto")
        recipe = QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head"])
        oneshot(model=loaded, recipe=recipe)
        loaded.save_pretrained(out, save_compressed=True)
    else:
        model_free_ptq(model, out, scheme, ignore=["lm_head", "model.embed_tokens"], device="cpu")
    print(json.dumps({"work": time.perf_counter() - started}))


if __name__ == "__main__":
    main(*sys.argv[1:])
