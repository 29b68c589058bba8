"""Each kind of checkpoint gives the same artifact when it is uploaded."""

import torch

from modelyard import Client
from tests.gateway.harness import Site
from tests.quantizer.checkpoints import assert_same_tensors, edit_json, quantize, tensors_of, train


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
