import pytest
from greenlet import greenlet

from modelyard.services.quantizer.calibration import layer, products
from modelyard.services.quantizer.calibration.streamed import StoppedError
from modelyard.services.quantizer.calibration.walk import Walk
from tests.quantizer.calibration.calibrated import SMALL, calibrate, planned
from tests.tiny_models import build_model


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_neox", "mixtral"])
async def test_the_text_in_parts_fits_each_matrix_as_it_does_whole(family, tmp_path, monkeypatch):
    monkeypatch.setattr(products, "_HAS_BFLOAT16", False)
    model = build_model(tmp_path / "model", family, **SMALL)
    fit, whole, fitted = layer.fit, [], []

    def note(*given):
        whole.append((given, fit(*given)))
        return whole[-1][1]

    def compare(weights, hessian, pull, *rest):
        (_, *expected, _, _, _), codes = whole[len(fitted)]
        pairs = zip((hessian, pull), expected, strict=True)
        fitted.append(all((a - b).norm() <= 1e-3 * b.norm() + 1e-2 for a, b in pairs))
        return codes  # the same, or one near tie would change all that follows

    monkeypatch.setattr(layer, "fit", note)
    await calibrate(model, tmp_path / "whole")
    monkeypatch.setattr(layer, "fit", compare)
    monkeypatch.setitem(layer._TOKENS_AT_ONCE, "cpu", 700)  # three parts, one of them shorter
    await calibrate(model, tmp_path / "parts")
    assert fitted == [True] * len(whole) != []


async def test_a_stop_within_a_layer_ends_the_parts_that_wait(tmp_path, monkeypatch):
    plan = await planned(build_model(tmp_path / "model", **SMALL))
    walk, fit, parts = Walk(plan, "cpu"), layer.fit, []
    monkeypatch.setitem(layer._TOKENS_AT_ONCE, "cpu", 700)
    monkeypatch.setattr(layer, "greenlet", lambda run: parts.append(greenlet(run)) or parts[-1])
    monkeypatch.setattr(layer, "fit", lambda *given: walk.model.stop.set() or fit(*given))
    walk.open(plan.weights)
    walk.begin(tmp_path, lambda *_: None)
    with pytest.raises(StoppedError):
        walk.step(0, tmp_path / "shard")
    assert [part.dead for part in parts] == [True] * 3
