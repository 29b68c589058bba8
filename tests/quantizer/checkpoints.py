"""What the quantizer's tests do with checkpoints: edit, quantize, load and compare them."""

import json
import shutil
from contextlib import contextmanager

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from modelyard.errors import PermanentError
from modelyard.services.quantizer.build import build_artifact
from modelyard.services.quantizer.plan import make_plan
from modelyard.stores.folder import FolderStore

Q_PROJ = "model.layers.0.self_attn.q_proj.weight"
EMBEDDING = "model.embed_tokens.weight"
PROMPT = torch.arange(5, 45)[None]

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


async def plan_for(model, scheme="w8a8", revision=None, **options):
    return await make_plan(str(model), revision=revision, scheme=scheme, **options)


async def quantize(model, out, scheme="w8a8", verify=False, **options):
    plan = await plan_for(model, scheme, **options)
    return await build_artifact(plan, FolderStore(out.parent), out.name, verify=verify)


async def refusal(model, scheme="w8a8", **options):
    """The message with which the plan refuses the model, so before any weight has moved."""
    with pytest.raises(PermanentError) as caught:
        await plan_for(model, scheme, **options)
    return caught.value.message


def copy_of(folder, to):
    return shutil.copytree(folder, to)


def tensors_of(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def json_of(file):
    return json.loads(file.read_text())


def edit_json(file, **changes):
    """An ellipsis removes its key."""
    document = json_of(file) | changes
    file.write_text(json.dumps({key: value for key, value in document.items() if value is not ...}))


@contextmanager
def edited_tensors(folder, name="model.safetensors"):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / name).items()}
    yield tensors
    save_file(tensors, folder / name, {"format": "pt"})


def assert_same_tensors(folder, other):
    ours, theirs = tensors_of(folder), tensors_of(other)
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert tensor.dtype == theirs[name].dtype, name
        assert torch.equal(tensor.view(torch.uint8), theirs[name].view(torch.uint8)), name


def load(folder):
    """By stock transformers, which must find every key in its place."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def load_seeing(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def rename_tensors(folder, rename, name="model.safetensors"):
    with edited_tensors(folder, name) as tensors:
        renamed = {rename(key): tensors.pop(key) for key in list(tensors)}
        tensors.update(renamed)


def train(base, folder, *, vocabulary=None, load=load, **options):
    """A PEFT model whose trainable weights have all moved, saved in `folder`."""
    import peft  # slow, and few tests need it

    torch.manual_seed(0)
    model = load(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    options = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    adapted.save_pretrained(folder)
    return adapted


@torch.no_grad()
def logits_of(model):
    return model(input_ids=PROMPT).logits[0]


def distance(model, reference):
    """The relative difference of two models' logits. Unrelated models are 1.4 apart."""
    ours, theirs = logits_of(model), logits_of(reference)
    return ((ours - theirs).norm() / theirs.norm()).item()
