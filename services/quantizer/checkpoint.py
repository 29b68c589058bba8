"""Reads a checkpoint's config and finds its tensors, refusing what cannot be served."""

import posixpath
from typing import Any

from modelyard.errors import PermanentError
from modelyard.schemas.checkpoint_files import WEIGHT_FILES
from modelyard.services.quantizer.headers import Shape, Stored, read_header
from modelyard.services.quantizer.names import unwrapped_classes
from modelyard.services.quantizer.pickles import read_pickle
from modelyard.services.quantizer.sources import Source, SourceFile, parse_json
from modelyard.system.tasks import together

_CAUSAL_ENDINGS = (
    "ForCausalLM",
    "LMHeadModel",
    "ForConditionalGeneration",
    "ForMultimodalLM",
    "GenerationDecoder",
    "WithLMHead",
)
_OTHER_FORMATS = {
    ".gguf": "GGUF",
    ".onnx": "ONNX",
    ".h5": "TensorFlow",
    ".msgpack": "Flax",
    ".pth": "PyTorch .pth",
}
_LOADER_KEYS = (
    "attn_implementation",
    "experts_implementation",
    "_implementation_internal",
    "transformers_weights",
    "configuration_files",
)
_METHOD_NAMES = {"gptq": "GPTQ", "awq": "AWQ", "fp8": "FP8", "mxfp4": "MXFP4"}
_SUBMIT_THE_ORIGINAL = "Submit the original bf16, fp16 or fp32 checkpoint."


def has_weights(source: Source) -> bool:
    return any(name in source.files for name in WEIGHT_FILES)


async def read_config(source: Source) -> dict[str, Any]:
    """config.json, if it may be that of a causal language model with plain weights."""
    if not has_weights(source):
        raise _no_weights(source)
    if "config.json" not in source.files:
        raise PermanentError(
            "no_config", f"{source.name} has no config.json. Save the model with save_pretrained."
        )
    config = parse_json("config.json", await source.files["config.json"].read_whole())
    if not isinstance(config.get("model_type"), str):
        raise PermanentError(
            "bad_config", "config.json has no model_type. Save the model with save_pretrained."
        )
    classes = config.get("architectures") or []
    classes = unwrapped_classes(list(map(str, classes if isinstance(classes, list) else [classes])))
    causal = not classes or any(name.endswith(_CAUSAL_ENDINGS) for name in classes)
    if not causal or config.get("is_encoder_decoder"):
        raise not_causal(classes[0] if classes else config["model_type"])
    _refuse_other_quantizers(config.get("quantization_config") or config.get("quantization"))
    return without_code(config) | {"architectures": classes}


def without_code(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings, less those that can make a loader fetch a kernel or open another file."""
    return {
        key: without_code(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not key.endswith(_LOADER_KEYS)
    }


async def read_tensors(source: Source) -> dict[str, Stored]:
    """Where each of the model's tensors is, from the headers alone."""
    file = next(source.files[name] for name in WEIGHT_FILES if name in source.files)
    if not file.name.endswith(".json"):
        return await read_weight_file(file)
    index = parse_json(file.name, await file.read_whole()).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
        raise PermanentError("bad_index", f"{file.name} has no weight_map. Save the model again.")
    shards = {name: _shard(source, file.name, name) for name in sorted(set(index.values()))}
    headers = dict(zip(shards, await together(map(read_weight_file, shards.values())), strict=True))
    # transformers also loads what a shard holds beyond the index.
    tensors = {name: tensor for header in headers.values() for name, tensor in header.items()}
    for name, shard in index.items():
        if name not in headers[shard]:
            raise PermanentError(
                "missing_tensor",
                f"{file.name} puts {name} in {shard}, which does not hold it. The files may be "
                "from different saves: save and upload the whole model again.",
            )
        tensors[name] = headers[shard][name]
    return tensors


async def read_weight_file(file: SourceFile) -> dict[str, Stored]:
    return await (read_header if file.name.endswith(".safetensors") else read_pickle)(file)


def saved_empty(name: str, shape: Shape) -> PermanentError:
    return PermanentError(
        "empty_tensor",
        f"{name} was saved empty, with the shape {list(shape)}, as DeepSpeed ZeRO-3 and FSDP "
        "leave a weight that was not gathered. Save the model again with its full state dict "
        "(stage3_gather_16bit_weights_on_model_save, or FULL_STATE_DICT), or run zero_to_fp32.py.",
    )


def not_causal(kind: str) -> PermanentError:
    return PermanentError(
        "not_causal_lm",
        f"config.json describes a {kind}, which is not a causal language model. Submit a model "
        "that AutoModelForCausalLM loads.",
    )


def _shard(source: Source, index: str, name: str) -> SourceFile:
    plain = posixpath.normpath(name.replace("\\", "/"))
    if plain.startswith(("/", "../")):
        raise PermanentError(
            "bad_index",
            f"{index} names {name}, a path outside the model's folder. Keep the shards beside "
            "the index, and name them plainly.",
        )
    if plain not in source.files:
        raise PermanentError(
            "missing_shard",
            f"{name} is in {index} but missing from {source.name}. Put it beside the index and "
            "resubmit.",
        )
    return source.files[plain]


def _refuse_other_quantizers(quantization: Any) -> None:
    if not quantization:
        return
    settings = quantization if isinstance(quantization, dict) else {}
    method = str(settings.get("quant_method") or "another tool").lower()
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        method = "bitsandbytes"
    if method != "compressed-tensors":
        raise PermanentError(
            "already_quantized",
            f"config.json says that the weights are already quantized with "
            f"{_METHOD_NAMES.get(method, method)}. {_SUBMIT_THE_ORIGINAL}",
        )


def _no_weights(source: Source) -> PermanentError:
    if advice := source.unused_subfolders(source):
        return PermanentError("no_weights", f"{source.name} has no weights of its own. {advice[0]}")
    for name in source.files:
        if kind := _OTHER_FORMATS.get(posixpath.splitext(name)[1].lower()):
            return PermanentError(
                "unsupported_format",
                f"{source.name} has only {kind} weights ({name}). Submit the checkpoint in "
                "transformers' format, with config.json and safetensors files.",
            )
    if part := next((n for n in source.files if n.endswith((".distcp", "to_fp32.py"))), None):
        tool = "accelerate merge-weights" if part.endswith(".distcp") else part
        return PermanentError(
            "no_weights",
            f"{source.name} has only a trainer's state, split among its GPUs. Join it with "
            f"`{tool}`, and put the result beside config.json.",
        )
    stray = next((name for name in source.files if name.endswith(".safetensors")), None)
    cause = f"{stray}, but no model.safetensors or index" if stray else "no model weights"
    return PermanentError(
        "no_weights",
        f"{source.name} has {cause}. Give the folder or repo that save_pretrained wrote, with "
        "config.json and model.safetensors, or model.safetensors.index.json and its shards.",
    )
