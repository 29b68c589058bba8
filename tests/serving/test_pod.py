"""A model's pod under both back ends. tests/cluster has an API server judge it."""

import socket
import subprocess
import sys
from dataclasses import replace

import pytest

from modelyard import ModelyardError, Settings
from modelyard.schemas.service import ServiceId
from modelyard.serving import ServiceSpec
from modelyard.serving.adapter_support import engine_obstacle
from modelyard.serving.kubernetes import pod as pods
from modelyard.serving.kubernetes.template import engine_name_of, gpus_of, render
from modelyard.settings.sections import OnCluster
from tests.records import ARTIFACT, FACTS

SPEC = ServiceSpec(ServiceId("org-m_v1", 1), ARTIFACT, FACTS, 1088, adapter_rank=16)
CHART = {"slim_image": "r/slim", "torch_image": "r/torch", "pod_s3_secret": "keys"}


@pytest.fixture(autouse=True)
def no_engine_chosen(monkeypatch):
    monkeypatch.delenv("MODELYARD_ENGINE")


def rendered(serving="deployment", spec=SPEC, **settings):
    return render(spec, Settings(serving=serving, **CHART | settings), "i1")


def containers(serving="deployment", **settings):
    spec = rendered(serving, **settings)["spec"]
    pod = spec.get("predictor") or spec["template"]["spec"]
    return {each["name"]: each for each in (*pod.get("initContainers", ()), *pod["containers"])}


def variables(container):
    return {each["name"]: each.get("value") for each in container["env"]}


def test_both_back_ends_get_the_defaults_of_a_cluster():
    plain, kserve = Settings(serving="deployment"), Settings(serving="kserve")
    fields = Settings.model_fields.items()
    marks = {
        name: it.default for name, f in fields for it in f.metadata if isinstance(it, OnCluster)
    }
    assert marks == plain.model_dump(include=set(marks)) == kserve.model_dump(include=set(marks))


@pytest.mark.parametrize(
    ("serving", "settings", "engine", "gpus"),
    [
        ("deployment", {}, "vllm", 1),
        ("deployment", {"gpus_per_replica": 0}, "predictor", 0),
        ("deployment", {"serving_device": "cpu"}, "predictor", 0),
        ("deployment", {"engine": "predictor"}, "predictor", 0),
        ("deployment", {"engine": "predictor", "serving_device": "cuda"}, "predictor", 1),
        ("deployment", {"engine": "vllm", "gpus_per_replica": 0}, "vllm", 0),
        ("kserve", {"gpus_per_replica": 0}, "vllm", 0),
    ],
)
def test_vllm_serves_on_gpus_and_the_predictor_on_cpus(serving, settings, engine, gpus):
    service = rendered(serving, **settings)
    assert (engine_name_of(service), gpus_of(service, "nvidia.com/gpu")) == (engine, gpus)
    obstacle = engine_obstacle(Settings(serving=serving, **settings), "PhiForCausalLM", "w4a16")
    assert (obstacle is None) == (engine == "predictor")


def test_the_predictor_is_not_given_gpus_that_it_cannot_use():
    with pytest.raises(ModelyardError, match="the predictor uses only 1"):
        rendered(engine="predictor", gpus_per_replica=2)


def test_the_predictor_keeps_within_the_limit_that_its_container_really_has():
    overrides = {"resources": {"limits": {"memory": "3Gi"}}}
    engine = containers(gpus_per_replica=0, container_overrides=overrides)["engine"]
    assert (engine["image"], engine["args"][-2]) == ("r/torch", "--memory-bytes")
    assert 2 * 2**30 < int(engine["args"][-1]) < 3 * 2**30


@pytest.mark.parametrize(
    ("serving", "downloader", "engine"),
    [("deployment", "downloader", "engine"), ("kserve", "storage-initializer", "kserve-container")],
)
def test_the_downloader_has_the_endpoint_the_keys_and_room_for_a_large_model(
    serving, downloader, engine
):
    large = replace(SPEC, artifact=ARTIFACT.model_copy(update={"bytes": 70 * 10**9}))
    found = containers(serving, spec=large, s3_endpoint="http://s3.inside:9000", gpu_memory="141GB")
    for name in (downloader, "adapter-loader"):
        assert variables(found[name])["MODELYARD_S3_ENDPOINT"] == "http://s3.inside:9000"
        assert (found[name]["image"], "AWS_ACCESS_KEY_ID" in variables(found[name])) == (
            "r/slim",
            True,
        )
    assert "AWS_ACCESS_KEY_ID" not in variables(found[engine])
    assert found[downloader]["resources"]["limits"]["memory"] == "74Gi"


def test_kserve_keeps_its_own_downloader_where_ours_is_unknown_or_replaced():
    assert "storage-initializer" not in containers("kserve", slim_image=None)
    theirs = {"name": "storage-initializer", "image": "mine", "args": ["a", "b"]}
    found = containers("kserve", predictor_overrides={"initContainers": [theirs]})
    assert found["storage-initializer"] == theirs


@pytest.mark.parametrize("serving", ["deployment", "kserve"])
@pytest.mark.parametrize("name", ["engine", "kserve-container"])
def test_an_override_outlasts_a_change_of_back_end(serving, name):
    overrides = {"containers": [{"name": name, "image": "mine"}]}
    images = [each["image"] for each in containers(serving, predictor_overrides=overrides).values()]
    assert images == ["r/slim", "mine", "r/slim"]


def test_an_override_labels_the_pods_and_cannot_take_their_own_labels():
    labels = {"team": "a", "modelyard/service": "other"}
    pod = rendered(predictor_overrides={"labels": labels})["spec"]["template"]
    assert pod["metadata"]["labels"].items() >= {("team", "a"), ("modelyard/service", "org-m-v1")}


def test_only_the_downloader_sees_the_nodes_cache():
    found = containers(node_cache="/var/cache/models", node_cache_bytes="2GB")
    assert [name for name, each in found.items() if "node-cache" in str(each)] == ["downloader"]
    assert found["downloader"]["args"][-2:] == ["--cache-bytes", "2000000000"]


@pytest.mark.parametrize("replicas", [2, 3])
def test_kserve_calls_a_service_ready_as_long_as_one_pod_is(replicas):
    """It follows the Deployment's Available, which is true from replicas - maxUnavailable pods."""
    predictor = rendered("kserve", service_replicas=replicas)["spec"]["predictor"]
    bounds = predictor["deploymentStrategy"]["rollingUpdate"]
    assert (replicas - bounds["maxUnavailable"], bounds["maxSurge"]) == (1, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="Pods run on Linux.")
def test_a_pod_that_is_deleted_goes_on_until_its_last_request_has_ended():
    engine, loader = (containers()[name]["lifecycle"] for name in ("engine", "adapter-loader"))
    assert engine == loader
    _, flag, script = engine["preStop"]["exec"]["command"]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script = script.replace(f"{pods.PORT:04X}", f"{listener.getsockname()[1]:04X}")
        ticking = f"import time; time.sleep = lambda _: input('.')\n{script}"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen([sys.executable, flag, ticking], **pipes) as draining:
            with socket.create_connection(listener.getsockname()), listener.accept()[0]:
                for _ in range(3):
                    assert draining.stdout.read(1) == b"."
                    draining.stdin.write(b"\n")
            draining.communicate(b"\n" * 1000, 60)
    assert draining.returncode == 0
