"""A service's way up, on a real API server, with only the chart's rights."""

import asyncio
import http.server
import ssl
import threading
from dataclasses import replace

import pytest

from modelyard.errors import BlockedError, PermanentError
from modelyard.serving import ServiceSpec
from modelyard.serving.kubernetes import api, deployment, kserve
from modelyard.serving.kubernetes.backend import open_kubernetes
from modelyard.serving.kubernetes.template import context_of
from modelyard.system.processes import free_port
from modelyard.worker.checks import NEEDS, check_needs
from tests import records
from tests.cluster.cluster import BOTH
from tests.waiting import eventually

ID, NAME = "org-m_v1", "org-m-v1"
SPEC = ServiceSpec.of(records.deployed(ID))
VLLM_LOG = """\
(EngineCore pid=71) ERROR 03-01 10:00:00 [core.py:900] Traceback (most recent call last):
(EngineCore pid=71) ERROR 03-01 10:00:00 [core.py:900] torch.OutOfMemoryError: CUDA out of memory.
(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.
"""


@pytest.fixture
async def starting(cluster):
    """A submission whose pod exists, and goes no further by itself."""
    cluster.standin.starts_pods = False
    await cluster.quantized(ID)
    return cluster


@pytest.fixture
def node(plane):
    """A node whose kubelet answers every request for a log with vLLM's."""

    class Kubelet(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(VLLM_LOG.encode())

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(plane.certificate, plane.certificate.with_suffix(".key"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Kubelet) as kubelet:
        kubelet.socket = context.wrap_socket(kubelet.socket, server_side=True)
        threading.Thread(target=kubelet.serve_forever, args=(0.01,)).start()
        plane.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "gpu"}})
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet.server_port}},
        }
        plane.merge(None, "nodes/gpu/status", {"status": status})
        yield "gpu"
        kubelet.shutdown()


async def the_failure(cluster):
    return (await cluster.yard.until(ID, lambda record: record.status == "failed")).error


async def test_every_override_passes_strict_validation_and_gpu_counts_reach_the_record(cluster):
    await cluster.start(
        "deployer",
        vllm_image="mirror.example/vllm:1",
        slim_image="mirror.example/modelyard:1",
        node_cache="/var/cache/modelyard",
        vllm_arguments=("--max-num-seqs", "64"),
        node_selector={"nvidia.com/gpu.product": "NVIDIA-RTX-A5000"},
        tolerations=({"key": "nvidia.com/gpu", "operator": "Exists"},),
        service_replicas=2,
        container_overrides={"resources": {"limits": {"memory": "64Gi"}}},
    )
    await cluster.quantized(ID)
    record = await cluster.yard.until(ID, lambda record: record.endpoint)
    assert record.endpoint == f"http://{NAME}-predictor.{cluster.namespace}.svc.cluster.local"
    assert (record.gpu_counts, record.service.context) == ({"NVIDIA-RTX-A5000": 2}, 2048)
    (pod,) = cluster.pods().values()
    (container,) = pod["spec"]["containers"]
    assert (container["image"], container["args"][-1]) == ("mirror.example/vllm:1", "64")
    assert container["resources"]["limits"] == {"cpu": "8", "memory": "64Gi", "nvidia.com/gpu": "1"}
    (entry, *_) = cluster.services()[NAME]["metadata"]["managedFields"]
    assert entry["operation"] == "Apply"


@BOTH
async def test_applying_twice_changes_nothing_and_an_earlier_generation_touches_nothing(cluster):
    later = replace(SPEC, id=replace(SPEC.id, generation=2))
    async with cluster.serving("deployer") as deploying, cluster.serving("deleter") as deleting:
        for spec in (later, later, SPEC):
            await deploying.apply(spec)
        await deleting.delete(SPEC.id)
        assert [found.id for found in await deleting.services()] == [later.id]
    assert cluster.services()[NAME]["metadata"]["generation"] == 1


async def test_a_field_that_the_crd_does_not_know_fails_at_once(cluster):
    async with cluster.serving("deployer", predictor_overrides={"minReplica": 1}) as serving:
        with pytest.raises(PermanentError, match="minReplica: field not declared"):
            await serving.apply(SPEC)


async def test_what_the_operator_must_change_is_named(cluster, monkeypatch):
    async with cluster.serving("deployer") as serving:
        for verb in ("create", "patch"):
            async with cluster.without_right("deployer", verb, "inferenceservices"):
                with pytest.raises(BlockedError, match=f"right to {verb} inferenceservices"):
                    await serving.apply(SPEC)
    monkeypatch.setattr(
        api, "SERVICES", api.Resource("serving.kserve.io", "v9", "inferenceservices")
    )
    async with open_kubernetes(cluster.settings("deleter")) as kubernetes:
        for request in (kubernetes.require_crd(), kubernetes.find(api.SERVICES)):
            with pytest.raises(BlockedError, match="Install KServe"):
                await request


async def test_the_checks_name_a_missing_right_and_each_service_has_just_its_own(cluster):
    both = {use: {*kserve.RIGHTS[use], *deployment.RIGHTS[use]} for use in kserve.RIGHTS}
    every_right = set().union(*both.values())
    for service, needs in NEEDS.items():
        granted = {right for right in every_right if cluster.may(service, *right.split())}
        assert granted == both.get(needs.serving, set()), service
    settings = cluster.settings("deleter")
    await check_needs(["quantizer"], settings, "i")  # which makes the bucket
    assert {found.result for found in await check_needs(["deleter"], settings, "i")} == {"ok"}
    async with cluster.without_right("deleter", "delete", "inferenceservices"):
        findings = await check_needs(["deleter"], settings, "i")
    assert [f.check for f in findings if f.result != "ok"] == ["right: delete inferenceservices"]


@pytest.mark.parametrize(
    ("backend", "status", "code", "words"),
    [
        (
            "kserve",
            {"conditions": [{"type": "PodScheduled", "status": "False", "message": "No gpu left"}]},
            "unschedulable",
            "No gpu left",
        ),
        (
            "deployment",
            {"waiting": {"reason": "ImagePullBackOff", "message": "denied"}},
            "image_pull_failed",
            "denied",
        ),
    ],
)
async def test_the_deadline_carries_the_true_cause(starting, status, code, words):
    async with starting.serving("deployer", deploy_timeout_seconds=2) as serving:
        record = await starting.yard.state.records.get(ID)
        await serving.apply(ServiceSpec.of(record, max_context=starting.yard.settings.max_context))
    await eventually(starting.pods)
    change = starting.standin.set_container if "waiting" in status else starting.standin.set_pod
    change(NAME, status)
    await starting.start("deployer", "deleter", deploy_timeout_seconds=2)
    error = await the_failure(starting)
    assert (error.code, words in error.message, "after 2 s" in error.message) == (code, True, True)
    await eventually(lambda: not starting.services())


@pytest.mark.parametrize(
    ("backend", "container", "ending", "with_log", "code", "words"),
    [
        ("deployment", None, {"reason": "OOMKilled"}, False, "out_of_memory", "memory limit"),
        ("kserve", None, {"message": "See root cause"}, True, "out_of_memory", "CUDA out of"),
        ("deployment", None, {"message": "KeyError: 'q'"}, False, "load_failed", "KeyError: 'q'"),
        ("kserve", "storage-initializer", {"message": "403"}, False, "download_failed", "403"),
    ],
)
async def test_a_pod_that_crashes_twice_fails_with_its_own_words(
    starting, node, container, ending, with_log, code, words
):
    starting.standin.node = node if with_log else None
    await starting.start("deployer")
    await eventually(starting.pods)
    ended = {"terminated": {"exitCode": 1, "reason": "Error"} | ending}
    looping = {"waiting": {"reason": "CrashLoopBackOff"}}

    starting.standin.set_container(NAME, ended, container)
    starting.standin.set_status(NAME, ready=False, transition="BlockedByFailedLoad")

    async def warned():
        return any(words in line for line in await starting.yard.log(ID))

    await eventually(warned)
    record = await starting.yard.state.records.get(ID)
    run = record.run_of("deploy")
    assert (record.status, run.code, words in run.note) == ("pending", code, True)
    starting.standin.set_container(NAME, looping, container, lastState=ended, restartCount=1)
    starting.standin.set_status(NAME, ready=False, transition="BlockedByFailedLoad", failure="x")
    error = await the_failure(starting)
    assert (error.code, words in error.message) == (code, True)
    ends = [line for line in await starting.yard.log(ID) if line.startswith("The end of the log")]
    assert [words in end for end in ends] == [True] * with_log


@BOTH
async def test_a_pod_that_refuses_the_longer_context_is_given_what_is_needed(starting):
    async def warned():
        return any("KV cache is needed" in line for line in await starting.yard.log(ID))

    await starting.start("deployer")
    await eventually(starting.pods)
    assert context_of(starting.services()[NAME]) == 2048
    ended = {"terminated": {"exitCode": 1, "message": "ValueError: 1 GiB KV cache is needed"}}
    starting.standin.set_container(NAME, ended)
    await eventually(warned)
    starting.standin.set_container(NAME, ended, restartCount=1)
    await eventually(lambda: context_of(starting.services()[NAME]) == SPEC.max_model_len)
    starting.standin.starts_pods = True
    record = await starting.yard.until(ID, lambda record: record.endpoint)
    assert record.service.context == SPEC.max_model_len


async def test_a_watch_wakes_on_a_change_and_survives_a_410(cluster):
    async with open_kubernetes(cluster.settings("deployer")) as kubernetes:
        seen = await kubernetes.find(api.SERVICES)
        watching = asyncio.create_task(kubernetes.until_changed(seen, 600))
        async with cluster.serving("deployer") as serving:
            await serving.apply(SPEC)
        await asyncio.wait_for(watching, 60)

        stale = api.Listing(api.SERVICES, {}, "1", [])
        query = {"watch": "true", "resourceVersion": "1"}
        refusal = cluster.plane.call("GET", cluster.namespace, "inferenceservices", **query)
        assert refusal["object"]["code"] == 410
        await asyncio.wait_for(kubernetes.until_changed(stale, 600), 60)


async def test_a_deploy_rides_out_a_lost_connection_without_spending_an_attempt(starting):
    plane, port, open_ends = starting.plane, free_port(), []

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", plane.port)
        open_ends.extend((writer, far_writer))

        async def copy(source, target):
            while data := await source.read(65536):
                target.write(data)

        await asyncio.gather(
            copy(reader, far_writer), copy(far_reader, writer), return_exceptions=True
        )

    def cut(listener):
        listener.close()
        for end in open_ends:
            end.transport.abort()

    async def logged():
        return any("does not answer" in line for line in await starting.yard.log(ID))

    file = starting.kubeconfig("deployer")
    file.write_text(file.read_text().replace(plane.url, f"https://127.0.0.1:{port}"))
    listener = await asyncio.start_server(relay, "127.0.0.1", port)
    await starting.yard.start("deployer", kubeconfig=file)
    await starting.yard.until(ID, lambda record: record.ledger.saved and starting.pods())
    cut(listener)
    await eventually(logged)
    starting.standin.starts_pods = True
    listener = await asyncio.start_server(relay, "127.0.0.1", port)
    record = await starting.yard.until(ID, lambda record: record.endpoint)
    cut(listener)
    assert record.run_of("deploy").attempts == 1
