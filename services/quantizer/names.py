"""Undoes what training leaves in the names of tensors and classes."""

import re

from modelyard.errors import PermanentError
from modelyard.services.quantizer.headers import Stored

# torch.compile, FSDP and activation checkpointing wrap any module.
_INSIDE = re.compile(r"(?<![^.])(_orig_mod|_orig_module|_(fsdp|checkpoint)_wrapped_module)\.")
# DDP and DeepSpeed, Lightning, TRL's value head and PEFT wrap the whole model.
_AROUND = re.compile(r"^(module\.|_forward_module\.|pretrained_model\.|base_model\.model\.)+")
# Some releases of transformers add this level again at each save.
_REPEATED = re.compile(r"(?<![^.])(language_model\.){2,}|language_model\.(?=visual\.)")
_WRAPPER_CLASS = re.compile(
    r"OptimizedModule|\w*DataParallel|DeepSpeedEngine|CheckpointWrapper|PeftModel(ForCausalLM)?"
    r"|AutoModelForCausalLM(WithValueHead)?"
)
_DECODER = re.compile(r"^(model\.)?(language_model|text_model)\.(model\.)?")
_TOWER = re.compile(
    r"(^|\.)((vision|audio)_(tower|model)|visual|multi_modal_projector|connector|image_newline)\b"
)


def unwrapped(name: str) -> str:
    name = _AROUND.sub("", _INSIDE.sub("", name))
    return _REPEATED.sub(lambda match: match[1] or "", name)


def unwrapped_tensors(tensors: dict[str, Stored]) -> dict[str, Stored]:
    plain: dict[str, Stored] = {}
    for name, tensor in tensors.items():
        if plain.setdefault(unwrapped(name), tensor) != tensor:
            raise PermanentError(
                "unexpected_tensor",
                f"The weights hold {unwrapped(name)} twice, with and without a wrapper's prefix. "
                "Unwrap the model, and save it again into an empty folder.",
            )
    # A training module, such as Lightning's, usually holds the model under this name.
    if all(name.startswith(("model.model.", "model.lm_head.")) for name in plain):
        return {name.removeprefix("model."): tensor for name, tensor in plain.items()}
    return plain


def unwrapped_classes(classes: list[str]) -> list[str]:
    plain = (name.removeprefix("FSDP") for name in classes)
    return [name for name in plain if not _WRAPPER_CLASS.fullmatch(name)]


def text_name(name: str) -> str:
    """What the text decoder of a model that sees calls this tensor when it stands alone."""
    return _DECODER.sub("model.", name).replace("model.lm_head.", "lm_head.")


def in_tower(name: str) -> bool:
    return bool(_TOWER.search(name))
