"""A checkpoint that cannot be served is refused by name, from its config and headers."""

import os
import shutil

import pytest
import torch

from modelyard.errors import PermanentError
from tests.quantizer.checkpoints import (
    EMBEDDING,
    Q_PROJ,
    edit_json,
    edited_tensors,
    json_of,
    plan_for,
    quantize,
    refusal,
    tensors_of,
)
from tests.tiny_models import build_model

INDEX = "model.safetensors.index.json"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 123\n"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a causal language model"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "BertForMaskedLM, which"),
        ({"model_type": "t5", "architectures": ...}, "not a causal language model"),
        ({"quantization_config": {"quant_method": "gptq"}}, "GPTQ. Submit the original"),
        ({"quantization_config": {"quant_method": "awq"}}, "AWQ. Submit the original"),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes. Submit the original"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "no remote code"),
        ({"model_type": "own"}, "'own' is unknown to transformers"),
        ({"model_type": ...}, "no model_type"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"hidden_act": "SiLU."}, "SiLU."),
        ({"rms_norm_eps": "1e-6"}, "rms_norm_eps"),
        ({"num_hidden_layers": 3}, "model.layers.2."),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_hidden_layers": 1}, "leaves no place for"),
        ({"intermediate_size": 512}, "shape [128, 256], but config.json implies [128, 512]"),
    ],
)
async def test_a_config_that_cannot_be_served(model, changes, words):
    edit_json(model / "config.json", **changes)
    assert words in await refusal(model)


async def test_a_config_that_is_missing_or_not_json(model):
    (model / "config.json").write_text('{"model_type": "llama",\n}')
    assert "config.json is not valid JSON" in await refusal(model)
    (model / "config.json").unlink()
    assert "has no config.json" in await refusal(model)


async def test_gguf_only(tmp_path):
    (tmp_path / "model.Q4_K_M.gguf").write_bytes(b"GGUF")
    assert "only GGUF weights (model.Q4_K_M.gguf)" in await refusal(tmp_path)


async def test_a_path_that_is_no_folder(model):
    assert "does not exist" in await refusal(model / "nothing")
    assert "is a file" in await refusal(model / "model.safetensors")


async def test_a_folder_where_folders_are_not_allowed(model):
    assert "only this machine's operator" in await refusal(model, allow_folders=False)


async def test_an_index_that_names_a_missing_shard(sharded):
    shard = sorted(sharded.glob("model-*"))[1]
    shard.unlink()
    assert f"{shard.name} is in {INDEX} but missing" in await refusal(sharded)


async def test_an_index_that_names_a_tensor_that_its_shard_lacks(sharded):
    shard = json_of(sharded / INDEX)["weight_map"][Q_PROJ]
    with edited_tensors(sharded, shard) as tensors:
        del tensors[Q_PROJ]
    assert f"puts {Q_PROJ} in {shard}, which does not hold it" in await refusal(sharded)


@pytest.mark.parametrize("spelling", ["../model/model.safetensors", "{model}/model.safetensors"])
async def test_an_index_that_names_a_path_outside_the_folder(sharded, model, spelling):
    path = spelling.format(model=model)
    edit_json(sharded / INDEX, weight_map=dict.fromkeys(tensors_of(model), path))
    assert f"{path}, a path outside" in await refusal(sharded)


@pytest.mark.parametrize(
    ("name", "words"), [(Q_PROJ, "Save the whole model"), ("lm_head.weight", "tie_word_embeddings")]
)
async def test_a_missing_tensor(model, name, words):
    with edited_tensors(model) as tensors:
        del tensors[name]
    message = await refusal(model)
    assert f"{name} is missing" in message
    assert words in message


async def test_integer_weights_without_a_quantization_config(model):
    with edited_tensors(model) as tensors:
        tensors[Q_PROJ] = tensors[Q_PROJ].to(torch.int8)
    assert f"{Q_PROJ} is stored as I8" in await refusal(model)


@pytest.mark.parametrize("size", [0, 5, 100, 500_000])
async def test_a_truncated_file(model, size):
    os.truncate(model / "model.safetensors", size)
    assert "model.safetensors is truncated" in await refusal(model)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "tokenizer.json"])
async def test_a_git_lfs_pointer(model, name):
    if name.endswith(".bin"):
        (model / "model.safetensors").unlink()
    (model / name).write_text(POINTER)
    assert f"{name} is a Git LFS pointer" in await refusal(model)


async def test_a_pickle_that_holds_code_is_not_run(model, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(tensors_of(model) | {"extra": MakesAFolder()}, model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    assert "pytorch_model.bin holds more than weights" in await refusal(model)
    assert not (tmp_path / "ran").exists()


async def test_a_tokenizer_that_is_damaged_or_missing(model):
    (model / "tokenizer.json").write_text("{}")
    assert "tokenizer.json cannot be loaded" in await refusal(model)
    (model / "tokenizer.json").unlink()
    assert "has no tokenizer" in await refusal(model)


async def test_a_tokenizer_larger_than_the_embedding(tmp_path):
    message = await refusal(build_model(tmp_path, vocab_size=500))
    assert f"512 tokens, but the embedding {EMBEDDING} has only 500 rows" in message


async def test_experts_that_w4a16_cannot_pack(tmp_path):
    model = build_model(tmp_path, "mixtral", intermediate_size=100)
    assert "w2.weight is 100 wide" in await refusal(model, "w4a16")


async def test_a_model_over_the_size_limit(model):
    size = (await plan_for(model)).source_bytes
    assert (await plan_for(model, max_bytes=size)).source_bytes == size
    assert f"size limit of {size - 1:,}" in await refusal(model, max_bytes=size - 1)


async def test_a_model_over_the_free_disk(model, out, monkeypatch):
    usage = shutil.disk_usage(model)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(PermanentError, match="which has 100,000 free"):
        await quantize(model, out)
    assert not list(out.iterdir())


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("name", [Q_PROJ, EMBEDDING, "model.norm.weight"])
@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [("w8a8", "bfloat16"), ("fp8", "float16"), ("w4a16", "float32"), ("none", "bfloat16")],
)
async def test_nan_or_infinity_in_any_tensor(model, out, scheme, dtype, name, value):
    with edited_tensors(model) as tensors:
        tensors[name] = tensors[name].to(getattr(torch, dtype))
        tensors[name].view(-1)[-3] = value
    with pytest.raises(PermanentError, match=f"{name} in model.safetensors holds NaN or infinity"):
        await quantize(model, out, scheme)
    assert not list(out.iterdir())
