"""What is rendered for KServe. tests/cluster has an API server judge it."""

import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard import ModelyardError, Settings
from modelyard.schemas.service import ServiceId
from modelyard.schemas.sharing import Shape
from modelyard.serving import ServiceSpec
from modelyard.serving.kubernetes.naming import id_of, metadata_of, name_of
from modelyard.serving.kubernetes.template import context_of, gpu_counts, render
from tests.records import ARTIFACT, FACTS

SPEC = ServiceSpec(ServiceId("org-m_v1", 1), ARTIFACT, FACTS, 1088)
IDS = st.from_regex(r"[aA1][aA1v_-]{0,63}", fullmatch=True)


def container_of(spec=SPEC, **settings):
    return render(spec, Settings(**settings), "i1")["spec"]["predictor"]["containers"][0]


def sized(gigabytes, kv_bytes_per_token, tokens=1088):
    artifact = ARTIFACT.model_copy(update={"bytes": gigabytes * 10**9})
    model = FACTS.model_copy(update={"kv_bytes_per_token": kv_bytes_per_token})
    return ServiceSpec(SPEC.id, artifact, model, tokens)


@given(IDS, st.integers(1, 42))
def test_names_fit_kserves_hosts_and_differ_for_ids_that_look_alike(submission_id, length):
    namespace = "n" * length
    alike = {submission_id, submission_id.swapcase(), submission_id.replace("_", "-")}
    alike |= {
        f"{submission_id[:55]}-profiler",
        f"{submission_id[:61]}_v1",
        f"{submission_id[:61]}-v1",
    }
    services = [ServiceId(each, 1, run) for each in alike for run in (None, 1)]
    services += [ServiceId(Shape("abc", 2048, rank).key, 1) for rank in (0, 16)]
    names = {name_of(service, namespace) for service in services}
    assert len(names) == len(services)
    for name in names:
        assert re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name)
        assert max(len(f"{name}-predictor-{namespace}"), len(f"isvc.{name}-predictor")) <= 63


def test_a_namespace_with_no_room_for_a_name_is_refused():
    with pytest.raises(ModelyardError, match="42 characters or fewer"):
        name_of(SPEC.id, "n" * 43)


@given(IDS, st.integers(1, 99), st.none() | st.integers(0, 9))
def test_the_marks_give_the_id_back(submission_id, generation, run):
    service = ServiceId(submission_id, generation, run)
    assert id_of({"metadata": metadata_of(service, "n", "i1")}) == service


def test_vllm_serves_the_artifact_under_the_submissions_id():
    artifact = ARTIFACT.model_copy(update={"uri": "s3://b/m-v1"})
    container = container_of(replace(SPEC, artifact=artifact))
    assert " ".join(container["command"] + container["args"]) == (
        "vllm serve /mnt/models --served-model-name org-m_v1 --max-model-len 1088 --port 8080 "
        "--generation-config vllm "
        '--structured-outputs-config {"backend":"guidance","disable_any_whitespace":true} '
        "--tensor-parallel-size 1"
    )
    assert {"name": "STORAGE_URI", "value": "s3://b/m-v1/"} in container["env"]
    startup = container["startupProbe"]
    assert (
        startup["periodSeconds"] * startup["failureThreshold"] > Settings().deploy_timeout_seconds
    )


@pytest.mark.parametrize(
    ("spec", "memory", "gpus"),
    [
        (sized(9, 131_072), "24GB", 1),
        (sized(9, 131_072, tokens=131_072), "24GB", 2),
        (sized(25, 163_840), "24GB", 2),
        (sized(73, 327_680), "24GB", 8),
        (sized(73, 327_680), "80GB", 2),
        (sized(9, None), "24GB", 1),
    ],
)
def test_gpus_and_memory_follow_from_the_model(spec, memory, gpus):
    container = container_of(spec, gpu_memory=memory)
    limits = container["resources"]["limits"]
    assert (limits["nvidia.com/gpu"], container["args"][-1]) == (str(gpus), str(gpus))
    assert int(limits["memory"].removesuffix("Gi")) * 2**30 > spec.artifact.bytes


def test_a_model_that_no_node_can_hold_fails_before_anything_is_applied():
    with pytest.raises(ModelyardError, match="needs 32 GPUs of 24 GB, and the limit is 8"):
        container_of(sized(410, 516_096))


def splitting(gigabytes, *sizes):
    spec = sized(gigabytes, 131_072)
    return replace(spec, model=spec.model.model_copy(update={"tensor_parallel_sizes": sizes}))


def test_the_number_of_gpus_is_one_that_the_heads_and_groups_split_over():
    assert container_of(splitting(25, 1, 3, 9))["args"][-1] == "3"
    assert container_of(splitting(73, 1, 2, 7))["args"][-1] == "7"
    with pytest.raises(ModelyardError, match=r"needs 4 GPUs .* split only over 1, 2\."):
        container_of(splitting(73, 1, 2))


def test_a_fixed_number_of_gpus_that_cannot_be_used_fails_unless_it_is_split_by_hand():
    with pytest.raises(ModelyardError, match=r"gpus_per_replica is 2, .* over 1, 3 GPUs"):
        container_of(splitting(9, 1, 3), gpus_per_replica=2)
    by_hand = ("--tensor-parallel-size", "1", "--pipeline-parallel-size=2")
    container = container_of(splitting(9, 1, 3), gpus_per_replica=2, vllm_arguments=by_hand)
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "2"


def test_overrides_merge_by_key_and_by_name_and_null_removes():
    variables = [{"name": "HF_HUB_OFFLINE", "value": "0"}, {"name": "MINE", "value": "1"}]
    container = container_of(container_overrides={"env": variables, "livenessProbe": None})
    values = {variable["name"]: variable["value"] for variable in container["env"]}
    assert (values["HF_HUB_OFFLINE"], values["MINE"], "STORAGE_URI" in values) == ("0", "1", True)
    assert "livenessProbe" not in container


def test_a_profiling_replica_is_one_pod_and_no_gpu_is_no_count():
    profiler = replace(SPEC, id=ServiceId("org-m_v1", 1, 1))
    settings = Settings(service_replicas=3, gpu_name="L4")
    assert [gpu_counts(spec, settings) for spec in (SPEC, profiler)] == [{"L4": 3}, {"L4": 1}]
    assert gpu_counts(SPEC, Settings(gpus_per_replica=0)) == {}
    assert "nvidia.com/gpu" not in container_of(gpus_per_replica=0)["resources"]["limits"]


def test_adapters_get_the_slots_that_the_gpus_have_room_for():
    def gpus_and_slots(gigabytes, rank):
        spec = sized(gigabytes, 131_072)
        model = spec.model.model_copy(update={"num_parameters": gigabytes * 10**9})
        flags = container_of(replace(spec, model=model, adapter_rank=rank))["args"]
        return [int(flags[flags.index(f) + 1]) for f in ("--tensor-parallel-size", "--max-loras")]

    assert gpus_and_slots(9, 16) == [1, 8]
    assert gpus_and_slots(9, 256) == [1, 2]
    assert gpus_and_slots(14, 256)[0] == 2


def test_a_vllm_that_would_answer_to_any_name_gets_no_adapters():
    overrides = {"env": [{"name": "VLLM_SKIP_MODEL_NAME_VALIDATION", "value": "1"}]}
    assert container_of(container_overrides=overrides)["env"][-1] == overrides["env"][0]
    with pytest.raises(ModelyardError, match="the base would answer in an adapter's name"):
        container_of(replace(SPEC, adapter_rank=16), container_overrides=overrides)


@pytest.mark.parametrize(
    ("gigabytes", "settings", "context"),
    [
        (10, {}, 8192),
        (19, {}, 8192),
        (18, {"gpus_per_replica": 1}, 6817),
        (19, {"gpus_per_replica": 1}, 1088),
        (1, {"gpus_per_replica": 0}, 8192),
        (1, {"vllm_arguments": ("--max_model_len=3000",)}, 3000),
        (1, {"vllm_arguments": ("--max-model-len", "auto")}, None),
    ],
)
def test_a_longer_context_takes_what_the_pods_gpus_have_left(gigabytes, settings, context):
    short, settings = sized(gigabytes, 163_840), Settings(**settings)
    long = replace(short, wanted_context=8192)
    assert context_of(render(long, settings, "i1")) == context
    assert gpu_counts(long, settings) == gpu_counts(short, settings)
