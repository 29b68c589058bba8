"""Each kind of checkpoint gives the same artifact when it is uploaded."""

import pytest
import torch

from modelyard import Client
from modelyard.errors import PermanentError
from tests.gateway.harness import Site
from tests.quantizer.checkpoints import (
    assert_same_tensors,
    edit_json,
    json_of,
    quantize,
    tensors_of,
    train,
)
from tests.tiny_models import CHATML, build_adapter, save_tokenizer


async def test_an_uploaded_adapter_and_pickle_are_quantized_as_their_folders(
    yard, hub, model, tiny_llama, tmp_path
):
    hub.publish("org/base", tiny_llama)
    train(tiny_llama, adapter := tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="org/base")
    torch.save(tensors_of(model), model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    await yard.start("quantizer", verify=True)
    async with Site(yard) as site, Client(url=site.url, key=site.alice.key) as alice:
        for folder in (adapter, model):
            record = await alice.submit(folder, scheme="w8a8", adapter="merge")
            record = await alice.wait(record.submission_id, lambda r: r.stage != "quantize")
            assert record.error is None
            assert record.artifact.fidelity.kl < 0.1
            await quantize(folder, expected := tmp_path / f"of-{folder.name}")
            [made] = [place for place in yard.artifacts() if place.name == record.artifact.key]
            assert_same_tensors(made, expected)
        record = await alice.submit(adapter)
        record = await alice.wait(record.submission_id, lambda r: r.stage != "quantize")
        [made] = [place for place in yard.artifacts() if place.name == record.attached.key]
        assert_same_tensors(made, adapter)


async def test_an_upload_carries_named_templates_and_an_adapter_beside_its_base(
    yard, hub, model, tiny_llama, tmp_path
):
    hub.publish("org/base", tiny_llama)
    save_tokenizer(build_adapter(model, model), chat_template={"default": CHATML, "rag": "rag"})
    alone = build_adapter(tmp_path / "alone", tiny_llama)
    await quantize(alone, expected := tmp_path / "expected")
    await yard.start("quantizer")
    async with Site(yard) as site, Client(url=site.url, key=site.alice.key) as alice:

        async def artifact_of(folder, **fields):
            record = await alice.submit(folder, scheme="w8a8", adapter="merge", **fields)
            record = await alice.wait(record.submission_id, lambda r: r.stage != "quantize")
            return next(place for place in yard.artifacts() if place.name == record.artifact.key)

        assert_same_tensors(await artifact_of(alone, base_model="org/base"), expected)
        assert_same_tensors(made := await artifact_of(model), expected)
        templates = json_of(made / "tokenizer_config.json")["chat_template"]
        assert [each["name"] for each in templates] == ["default", "rag"]

        with pytest.raises(PermanentError, match="base_model is the folder"):
            await alice.submit(alone, base_model=str(tiny_llama))
        with pytest.raises(PermanentError, match="base_model is for a LoRA"):
            await alice.submit(tiny_llama, base_model="org/base")
        body = {"model_repo": "org/lora", "base_model": str(tiny_llama)}
        assert (await site.alice.send("POST", "/models/submit", body)).refusal == (403, "forbidden")
