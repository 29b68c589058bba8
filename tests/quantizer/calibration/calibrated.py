"""Calibrates tiny models, and measures them on text that they might write."""

import torch

from modelyard.services.quantizer.build import build_artifact
from modelyard.services.quantizer.calibrating import Calibration
from modelyard.stores.folder import FolderStore
from tests.predictor.harness import plain_model, some_tokens
from tests.quantizer.checkpoints import plan_for

SMALL = {"hidden_size": 64, "intermediate_size": 64}
HELD_OUT = torch.tensor([some_tokens(96, seed) for seed in range(4)])


async def planned(model, scheme="w4a16", **calibration):
    return await plan_for(model, scheme, calibration=Calibration(**calibration))


async def build(plan, out, **options):
    options = {"device": "cpu", "verify": False} | options
    return await build_artifact(plan, FolderStore(out.parent), out.name, **options)


async def calibrate(model, out, scheme="w4a16", **calibration):
    return await build(await planned(model, scheme, **calibration), out)


def kl(original, artifact):
    """Of the weights alone: no activation is rounded."""
    expected, found = (
        plain_model(f)(HELD_OUT).logits.log_softmax(-1) for f in (original, artifact)
    )
    return (expected.exp() * (expected - found)).sum(-1).mean().item()
