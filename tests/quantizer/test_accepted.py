"""Checkpoints as people really save them give the same artifact as a clean one."""

import codecs
import shutil

import pytest
import torch

from modelyard.services.quantizer import shards, sources
from tests.quantizer.checkpoints import (
    EMBEDDING,
    Q_PROJ,
    assert_same_tensors,
    copy_of,
    distance,
    edit_json,
    edited_tensors,
    json_of,
    load,
    plan_for,
    quantize,
    tensors_of,
)
from tests.tiny_models import build_model


@pytest.fixture
async def clean(tiny_llama, tmp_path):
    await quantize(tiny_llama, tmp_path / "clean")
    return tmp_path / "clean"


async def test_shards_with_an_index(sharded, out, clean):
    await quantize(sharded, out)
    assert_same_tensors(out, clean)
    assert distance(load(out), load(clean)) == 0


@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "w4a16"])
async def test_the_way_that_work_is_cut_up_changes_no_byte(model, tmp_path, monkeypatch, scheme):
    whole = await quantize(model, tmp_path / "whole", scheme)
    monkeypatch.setattr(shards, "SHARD_SOURCE_BYTES", 200_000)
    monkeypatch.setattr(shards, "_JOB_ELEMENTS", 5000)
    monkeypatch.setattr("modelyard.services.quantizer.numpy_kernel.NumpyKernel.block_elements", 900)
    cut = await quantize(model, tmp_path / "cut", scheme)
    assert len(cut.files) > len(whole.files) + 3
    assert_same_tensors(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.parametrize("kind", ["float16", "float32", "mixed"])
async def test_other_and_mixed_dtypes(model, out, tiny_llama, kind):
    with edited_tensors(model) as tensors:
        for number, name in enumerate(tensors):
            mixed = ("bfloat16", "float16", "float32")[number % 3]
            tensors[name] = tensors[name].to(getattr(torch, mixed if kind == "mixed" else kind))
    await quantize(model, out)
    assert distance(load(out), load(tiny_llama)) < 0.1


@pytest.mark.parametrize("saved", ["embedding", "both", "head"])
async def test_tied_embeddings_with_or_without_a_saved_head(tmp_path, out, saved):
    model = build_model(tmp_path / "model", tie_word_embeddings=True)
    tied = await quantize(model, tmp_path / "tied")
    with edited_tensors(model) as tensors:
        if saved != "embedding":
            tensors["lm_head.weight"] = tensors[EMBEDDING].clone()
        if saved == "head":
            del tensors[EMBEDDING]
    manifest = await quantize(model, out)
    assert distance(load(out), load(tmp_path / "tied")) == 0
    assert EMBEDDING in tensors_of(out)
    assert manifest.model == tied.model


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before-torch-1.6"])
@pytest.mark.parametrize("where", ["folder", "hub"])
async def test_only_pytorch_model_bin(model, out, clean, hub, zipped, where):
    tensors = tensors_of(model)
    tensors[Q_PROJ] = tensors[Q_PROJ].T.contiguous().T  # not in row order
    tensors[EMBEDDING], tensors["lm_head.weight"] = torch.stack(  # views of one storage
        [tensors[EMBEDDING], tensors["lm_head.weight"]]
    )
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    torch.save(tensors, model / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (model / "model.safetensors").unlink()
    hub.publish("org/pickled", model)
    await quantize(model if where == "folder" else "org/pickled", out)
    assert_same_tensors(out, clean)


@pytest.mark.parametrize(("inner", "group"), [(256, 128), (192, 64), (96, 32)])
async def test_w4a16_takes_the_largest_group_that_divides_every_width(tmp_path, out, inner, group):
    model = build_model(tmp_path / "model", intermediate_size=inner)
    await quantize(model, out, "w4a16")
    groups = json_of(out / "config.json")["quantization_config"]["config_groups"]
    assert groups["group_0"]["weights"]["group_size"] == group
    assert distance(load(out), load(model)) < 0.6


async def test_w4a16_leaves_a_layer_that_no_group_divides_and_says_so(tmp_path, out):
    model = build_model(tmp_path / "model", intermediate_size=100)
    manifest = await quantize(model, out, "w4a16")
    ignore = json_of(out / "config.json")["quantization_config"]["ignore"]
    assert ignore == ["lm_head", "model.layers.0.mlp.down_proj", "model.layers.1.mlp.down_proj"]
    assert "down_proj" in manifest.notes[0]
    assert distance(load(out), load(model)) < 0.6


@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "w4a16"])
async def test_a_row_of_zeros_stays_zero(model, out, scheme):
    with edited_tensors(model) as tensors:
        tensors[Q_PROJ][3] = 0
        tensors["model.layers.1.mlp.down_proj.weight"].zero_()
    manifest = await quantize(model, out, scheme)
    loaded = load(out)
    assert distance(loaded, load(model)) < 0.6
    assert not loaded.get_parameter(Q_PROJ)[3].any()
    assert manifest.relative_errors["model.layers.1.mlp.down_proj.weight"] == 0


@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "w4a16"])
@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
async def test_compressed_tensors_pass_through(tiny, tmp_path, out, architecture, scheme):
    first = await quantize(tiny(architecture), tmp_path / "first", scheme)
    second = await quantize(tmp_path / "first", out, "w8a8", verify=True)
    assert_same_tensors(out, tmp_path / "first")
    assert json_of(out / "config.json") == json_of(tmp_path / "first" / "config.json")
    assert (second.scheme, second.model) == (scheme, first.model)


async def test_an_embedding_padded_beyond_the_tokenizer_is_kept(tmp_path, out):
    await quantize(build_model(tmp_path / "model", vocab_size=576), out)
    assert load(out).get_input_embeddings().num_embeddings == 576


async def test_a_cache_snapshot_of_symlinks_under_a_path_with_spaces_and_accents(
    tiny_llama, tmp_path, clean
):
    root = tmp_path / "mes modèles"
    snapshot, blobs = root / "snapshots" / "7b révisé", copy_of(tiny_llama, root / "blobs")
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../../blobs/{blob.name}")
    await quantize(snapshot, root / "sortie à moi")
    assert_same_tensors(root / "sortie à moi", clean)
    assert not any(path.is_symlink() for path in (root / "sortie à moi").iterdir())


async def test_text_files_with_a_bom_and_crlf_come_out_clean(model, out, clean):
    for file in [*model.glob("*.json"), model / "chat_template.jinja"]:
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    await quantize(model, out)
    for file in clean.iterdir():
        assert (
            file.name.startswith("modelyard") or file.read_bytes() == (out / file.name).read_bytes()
        )


async def test_a_config_without_a_dtype_gets_that_of_its_weights(model, out):
    edit_json(model / "config.json", dtype=..., architectures=...)
    await quantize(model, out, "fp8")
    config = json_of(out / "config.json")
    assert (config["dtype"], config["architectures"]) == ("bfloat16", ["LlamaForCausalLM"])


async def test_a_value_head_is_left_out_with_a_note(model, out, clean):
    with edited_tensors(model) as tensors:
        tensors["v_head.summary.weight"] = torch.ones(1, 128)
    manifest = await quantize(model, out)
    assert_same_tensors(out, clean)
    assert "v_head.summary.weight" in manifest.notes[0]


async def test_the_digest_follows_content_and_scheme_but_no_name(model, tmp_path):
    digest = (await plan_for(model)).digest
    (model / "README.md").write_text("Notes change nothing.")
    assert (await plan_for(copy_of(model, tmp_path / "other name"))).digest == digest
    digests = {digest, (await plan_for(model, "fp8")).digest}
    edit_json(model / "tokenizer_config.json", eos_token="<|im_end|>")
    digests.add((await plan_for(model)).digest)
    edit_json(model / "config.json", rms_norm_eps=1e-3)
    digests.add((await plan_for(model)).digest)
    assert len(digests) == 4


async def test_a_folder_is_hashed_once_until_a_weight_changes(model, tmp_path, monkeypatch):
    hashed, hash_file = [], sources.hash_file
    monkeypatch.setattr(sources, "_COARSEST_TICK_NS", 0)
    monkeypatch.setattr(sources, "hash_file", lambda *a: hashed.append(a) or hash_file(*a))
    digest = (await plan_for(model)).digest
    assert (await plan_for(model)).digest == digest
    assert len(hashed) == 1

    weights = model / "model.safetensors"
    before = shutil.copy2(weights, tmp_path / "before")
    with weights.open("r+b") as file:
        file.seek(-1000, 2)
        file.write(b"\0\0")
    shutil.copystat(before, weights)  # the same size, inode and modification time
    assert (await plan_for(model)).digest != digest
