"""What is made of nvidia-smi's words, and of a cluster's labels."""

import psutil
import pytest

from modelyard import ModelyardError, Settings
from modelyard.services.quantizer.schemes import default_scheme
from modelyard.system.gpus import find_gpus


@pytest.mark.parametrize(("visible", "indexes"), [("2, 0", [2, 0]), ("GPU-1", [1])])
def test_only_the_visible_gpus_count(gpus, monkeypatch, visible, indexes):
    gpus.have(80, 80, 80)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.index for gpu in find_gpus()] == indexes


def test_a_visible_device_that_is_not_listed_is_an_error_and_not_the_cpu(gpus, monkeypatch):
    gpus.have(80)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-4")
    with pytest.raises(ModelyardError, match="names MIG-4"):
        find_gpus()


def test_a_gpu_with_no_memory_of_its_own_has_the_machines(gpus):
    gpus.prints("0, GPU-0f, [N/A], [N/A], 12.1, NVIDIA GB10, rev. 2")
    (gpu,) = find_gpus()
    assert (gpu.memory, gpu.name) == (psutil.virtual_memory().total, "NVIDIA GB10, rev. 2")


@pytest.mark.parametrize(
    ("capability", "settings", "scheme"),
    [
        (12.0, {}, "fp8"),
        (8.6, {}, "w8a8"),
        (12.0, {"compute_capability": 8.0}, "w8a8"),
        (12.0, {"serving_device": "cpu"}, "w8a8"),
        (12.0, {"serving": "kserve"}, "w8a8"),  # the quantizer's own GPU is not a serving one
    ],
)
def test_the_default_scheme_follows_the_gpu_that_will_serve(gpus, capability, settings, scheme):
    gpus.have(80, capability=capability)
    assert default_scheme(Settings(**settings).serving_capability) == scheme


@pytest.mark.parametrize(
    ("selector", "capability"),
    [
        ({"nvidia.com/gpu.compute.major": "12"}, 12.0),
        ({"nvidia.com/gpu.compute.major": "8", "nvidia.com/gpu.compute.minor": "9"}, 8.9),
        ({"nvidia.com/gpu.product": "NVIDIA-B200"}, 10.0),
        ({"nvidia.com/gpu.product": "NVIDIA-GeForce-RTX-5090"}, 10.0),
        ({"nvidia.com/gpu.family": "hopper"}, 9.0),
        ({"cloud.google.com/gke-accelerator": "nvidia-l4"}, 8.9),
        ({"nvidia.com/gpu.product": "NVIDIA-RTX-A5000", "rack": "b200"}, None),
    ],
)
def test_on_a_cluster_the_node_selector_tells_the_capability(selector, capability):
    assert Settings(serving="kserve", node_selector=selector).serving_capability == capability
