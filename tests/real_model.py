"""The real chat model of the tests and benchmarks, from the Hub."""

from pathlib import Path

from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZER = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
WHOLE = (*TOKENIZER, "generation_config.json", "model.safetensors")


def download(files=WHOLE, model=MODEL):
    """The folder that holds the files."""
    (folder,) = {Path(hf_hub_download(model, name)).parent for name in files}
    return folder
