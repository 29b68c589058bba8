"""Decides where each of an artifact's weights comes from, and how it is encoded."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

from modelyard.errors import PermanentError
from modelyard.schemas.artifact import Scheme
from modelyard.schemas.rope import text_part
from modelyard.services.quantizer.adapters import Adapter, LoraUpdate, check_fit, wrong_base
from modelyard.services.quantizer.codes import same_values
from modelyard.services.quantizer.configs import mend_config
from modelyard.services.quantizer.families import known_layout
from modelyard.services.quantizer.headers import FLOAT_NAMES, Shape, Stored, unstack
from modelyard.services.quantizer.layout import Layout, Shapes
from modelyard.services.quantizer.names import unwrapped_tensors
from modelyard.services.quantizer.placing import Changes, Placer
from modelyard.services.quantizer.schemes import (
    Encoding,
    choose_encodings,
    packed_bits,
    quantization_config,
)
from modelyard.services.quantizer.towers import SEEING, text_model

# What compressed-tensors keeps beside a weight.
_COMPANION = re.compile(r"\.(weight|input|output|[qkv])_(\w*scale|zero_point|shape|g_idx)$")
_OF_PEFT = re.compile(r"\.(base_layer|lora_A\.default)\.")
_ALIKE = {"llamaforcausallm", "mistralforcausallm"}
_WITH_A_TOWER = ("ForConditionalGeneration", "ForMultimodalLM")


@dataclass(frozen=True)
class Weight:
    name: str
    stored: Stored
    delta: LoraUpdate | None = None
    encoding: Encoding | None = None

    @property
    def outputs(self) -> list[tuple[str, str, Shape]]:
        """The name, dtype and shape of what is written: values, then any scales, then any shape."""
        if (encoding := self.encoding) is None:
            return [(self.name, self.stored.dtype, self.stored.shape)]
        rows, width = self.stored.shape
        scales = f"{self.name}_scale", self.stored.dtype, (rows, width // (encoding.group or width))
        if not encoding.packed:
            return [
                (self.name, "I8" if encoding.kind == "int" else "F8_E4M3", (rows, width)),
                scales,
            ]
        packed = f"{self.name}_packed", "I32", (rows, width * encoding.bits // 32)
        return [packed, scales, (f"{self.name}_shape", "I64", (2,))]


@dataclass
class ArtifactDraft:
    """The artifact's config and weights, while they are being worked out."""

    config: dict[str, Any]
    layout: Layout
    weights: dict[str, Weight]
    notes: list[str]

    @property
    def vocabulary(self) -> int | None:
        embedding = self.weights.get(self.layout.embedding)
        return embedding.stored.shape[0] if embedding else None

    @property
    def num_parameters(self) -> int:
        total = 0
        for name, weight in self.weights.items():
            if name.endswith(".weight_packed"):
                total += weight.stored.nbytes * 8 // packed_bits(self.config["quantization_config"])
            elif not _COMPANION.search(name) and not (
                self.layout.tied and name == self.layout.head
            ):
                total += weight.stored.elements
        return total


def check_model(config: dict[str, Any], tensors: dict[str, Stored]) -> ArtifactDraft:
    """The checkpoint as it is, once its tensors are known to fit its architecture."""
    tensors = unwrapped_tensors(tensors)
    _refuse_unmerged_pairs(tensors)
    config, notes = mend_config(config)
    if config["model_type"] in SEEING:
        config, tensors = text_model(config, tensors)
        notes.append("Kept the text decoder, and left out the vision tower: only text is served.")
    compressed = bool(config.get("quantization_config"))
    shapes: Shapes = (
        _uncompressed_shapes(tensors) if compressed else {n: t.shape for n, t in tensors.items()}
    )
    layout = known_layout(config, shapes)
    if layout is None:
        from modelyard.services.quantizer.architecture import derive_layout

        layout = derive_layout(config, shapes)
    for name, pieces in layout.stacks.items():
        tensors = tensors | dict(zip(pieces, unstack(tensors[name], len(pieces)), strict=True))
    names = {name: name for name in tensors} if compressed else layout.names
    weights = {new: Weight(new, tensors[old]) for old, new in names.items()}
    if not compressed:
        _refuse_coded_weights(weights, layout)
    if layout.tied and layout.head in weights:
        # Many loaders read only the embedding. A head with bytes of its own is kept, since
        # transformers uses it if it differs.
        head = weights[layout.head].stored
        if weights.setdefault(layout.embedding, Weight(layout.embedding, head)).stored == head:
            del weights[layout.head]

    config = {key: value for key, value in config.items() if key != "auto_map"}
    notes += _name_the_class(config, layout.architecture)
    if not (config.get("dtype") or config.get("torch_dtype")) and layout.embedding in weights:
        # Else a loader guesses from the first tensor, which may now be a code.
        config["dtype"] = FLOAT_NAMES.get(weights[layout.embedding].stored.dtype, "float32")
    return ArtifactDraft(config, layout, weights, notes + layout.notes)


def merge_adapter(model: ArtifactDraft, adapter: Adapter) -> Changes:
    if model.config.get("quantization_config"):
        raise wrong_base("The base is already quantized, so nothing can be merged into it")
    layout, weights = model.layout, model.weights
    shapes = {name: weight.stored.shape for name, weight in weights.items()}
    changes = Placer(adapter, model.config, layout, shapes).changes()
    replacements, deltas = changes.replacements, changes.deltas
    if changes.left_out:
        if not (replacements or deltas):
            raise PermanentError(
                "bad_adapter",
                "The adapter changes only the vision tower, and only text is served. Train one "
                "on the text decoder.",
            )
        model.notes.append(
            f"Left out the adapter's {len(changes.left_out)} changes to the vision tower, such as "
            f"{changes.left_out[0]}."
        )
    ends = {layout.embedding, layout.head}
    if layout.tied and layout.head and ends & {*replacements, *deltas}:
        _untie(model, layout.head, replacements, deltas, adapter)

    vocabulary = model.vocabulary
    for name, tensor in replacements.items():
        base = weights[name].stored.shape if name in weights else None
        if base is None or tensor.shape[name in ends :] != base[name in ends :]:
            found = f"it as {list(base)}" if base else "no such tensor"
            raise wrong_base(
                f"The adapter has {name} as {list(tensor.shape)}; its base has {found}"
            )
        weights[name] = Weight(name, tensor)
    if len({weights[name].stored.shape[0] for name in ends if name in weights}) > 1:
        raise PermanentError(
            "bad_adapter",
            f"The adapter resizes only one of {layout.embedding} and {layout.head}. Train with "
            "both in modules_to_save.",
        )
    if model.vocabulary != vocabulary:
        text_part(model.config)["vocab_size"] = model.vocabulary
    for name, delta in deltas.items():
        check_fit(name, delta, weights[name].stored if name in weights else None)
        weights[name] = dataclasses.replace(weights[name], delta=delta)
    return changes


async def untie_trained_head(model: ArtifactDraft) -> None:
    """transformers compares the two and uses the head. vLLM believes the config, and would not."""
    layout, weights = model.layout, model.weights
    if not (layout.tied and layout.head in weights):
        return
    if not await same_values(weights[layout.head].stored, weights[layout.embedding].stored):
        _mark_untied(model)
        model.notes.append(
            f"Set tie_word_embeddings to false, since {layout.head} differs from the embedding."
        )


def assign_encodings(model: ArtifactDraft, scheme: Scheme) -> None:
    layout, weights = model.layout, model.weights
    if layout.only_schemes and scheme not in layout.only_schemes:
        raise PermanentError(
            "unsupported_scheme",
            f"transformers cannot load {layout.architecture} as {scheme}. Use the scheme "
            f"{' or '.join(layout.only_schemes)}.",
        )
    widths = {name: weights[name].stored.shape[1] for name in layout.linear | layout.experts}
    dense, experts = choose_encodings(scheme, widths.values())
    left = []
    for name, width in sorted(widths.items()):
        encoding = experts if name in layout.experts else dense
        if encoding.fits(width) and not (encoding.packed and name in layout.unpackable):
            weights[name] = dataclasses.replace(weights[name], encoding=encoding)
        elif name in layout.experts:  # loaders need all of a layer's experts alike
            raise PermanentError(
                "unsupported_width",
                f"{name} is {width} wide, which {scheme} cannot pack. Use the scheme fp8.",
            )
        else:
            left.append(name)
    if left:
        model.notes.append(
            f"Left {len(left)} layers unquantized, such as {left[0]}: no group fits their "
            "width, or transformers cannot load them packed."
        )
    elif not widths:
        model.notes.append(
            f"Nothing was quantized: {layout.architecture} has no layer that compressed-tensors "
            "loaders can read quantized."
        )
    left += [layout.renamed[name] for name in left if name in layout.renamed]
    ignore = sorted(layout.ignore | {name.removesuffix(".weight") for name in left})
    model.config["quantization_config"] = quantization_config(
        dense, experts if layout.experts else dense, ignore
    )


def _untie(
    model: ArtifactDraft,
    head: str,
    replacements: dict[str, Stored],
    deltas: dict[str, LoraUpdate],
    adapter: Adapter,
) -> None:
    """PEFT trains the two ends of a tied model apart, unless it is told to keep them tied."""
    embedding = model.layout.embedding
    if adapter.config.get("ensure_weight_tying") and embedding in {*replacements, *deltas}:
        for changes in (replacements, deltas, model.weights):
            changes.pop(head, None)
        return
    model.weights.setdefault(head, Weight(head, model.weights[embedding].stored))
    _mark_untied(model)


def _mark_untied(model: ArtifactDraft) -> None:
    model.layout = dataclasses.replace(model.layout, tied=False)
    for config in (model.config, text_part(model.config)):
        config["tie_word_embeddings"] = False


def _name_the_class(config: dict[str, Any], architecture: str) -> list[str]:
    """transformers picks the model by model_type, and vLLM by this name."""
    named = config["architectures"] = config.get("architectures") or [architecture]
    both = {named[0].lower(), architecture.lower()}
    if len(both) == 1 or both == _ALIKE:
        return []
    if "text_config" in config and named[0].endswith(_WITH_A_TOWER):
        return []
    config["architectures"] = [architecture]
    return [f"Set architectures to {architecture}, which these weights are, from {named[0]}."]


def _refuse_unmerged_pairs(tensors: dict[str, Stored]) -> None:
    if name := next((name for name in tensors if _OF_PEFT.search(name)), None):
        raise PermanentError(
            "unsupported_adapter",
            f"The weights are those of a model that is still inside PEFT's layers, as {name} "
            "shows. Call save_pretrained on the PEFT model, or on what merge_and_unload() returns.",
        )


def _uncompressed_shapes(tensors: dict[str, Stored]) -> Shapes:
    return {
        name.removesuffix("_packed"): None if name.endswith("_packed") else tensor.shape
        for name, tensor in tensors.items()
        if not _COMPANION.search(name)
    }


def _refuse_coded_weights(weights: dict[str, Weight], layout: Layout) -> None:
    for name in sorted(layout.linear | layout.experts):
        if (dtype := weights[name].stored.dtype) not in FLOAT_NAMES:
            raise PermanentError(
                "unsupported_dtype",
                f"{name} is stored as {dtype}. Submit a bf16, fp16 or fp32 checkpoint.",
            )
