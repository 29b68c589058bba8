"""The chart on a real API server, and its pods taking a real checkpoint through S3."""

import asyncio
import json
import re
import subprocess
import sys

import pytest

from modelyard import Client
from modelyard.worker.checks import NEEDS
from tests.cluster.chart import EVERYTHING, pod_of, queries_of, render
from tests.cluster.cluster import running
from tests.cluster.kserve_standin import KServeStandin
from tests.cluster.pods import Pods
from tests.serving.behaviour import answer
from tests.stores.s3_server import ROOT_KEYS
from tests.tiny_models import build_adapter
from tests.waiting import eventually

TOKEN, ADMIN_KEY = "0123-starts-like-a-number", "an-admin-key-for-this-test"
POD_SECURITY = "pod-security.kubernetes.io/warn"


def install(plane, namespace, objects):
    plane.make_namespace(namespace, **{POD_SECURITY: "restricted"})
    for thing in objects.values():
        if thing["apiVersion"] != "monitoring.coreos.com/v1":  # which the operator's CRDs bring
            plane.apply(thing)
    plane.make_namespace(namespace, **{POD_SECURITY: "baseline"})  # vLLM's image runs as root


@pytest.fixture(scope="module")
def installed(plane, chart):
    install(plane, "modelyard", chart)


def test_the_chart_applies_strictly_and_meets_the_restricted_pod_standard(plane, installed):
    assert plane.items("modelyard", "deployments").keys() == {f"modelyard-{name}" for name in NEEDS}


def test_the_chart_applies_with_every_option_on(plane):
    plane.make_namespace("models")
    own = {"nodeSelector": {"pool": "a"}, "env": [{"name": "A", "value": "b"}], "s3SecretName": "k"}
    objects = render(
        "options",
        image={"pullSecrets": ["registry"]},
        models={"namespace": "models", "serviceAccountAnnotations": {"role": "reader"}},
        nats={
            "url": "tls://a:4222,tls://b:4222",
            "replicas": 3,
            "credentialsSecretName": "creds",
            "tlsSecretName": "tls",
            "clientCertificate": True,
        },
        services=dict.fromkeys(NEEDS, own),
        **EVERYTHING,
    )
    install(plane, "options", objects)
    install(plane, "restored", render("restored", restore={"from": "s3://b/f", "replace": True}))
    assert (len(plane.items("models", "roles")), plane.items("options", "roles")) == (3, {})


async def test_no_service_reads_secrets_and_those_that_run_models_have_no_rights(plane, installed):
    def status(service, path, namespace="modelyard"):
        token = plane.token("modelyard", f"modelyard-{service}")
        return plane.send("GET", namespace, path, token=token).status_code

    def rules(account):
        token, review = plane.token("modelyard", account), {"spec": {"namespace": "modelyard"}}
        answer = plane.call("POST", None, "selfsubjectrulesreviews", review, token=token)
        return sorted(map(json.dumps, answer["status"]["resourceRules"]))

    await eventually(lambda: status("deployer", "inferenceservices") == 200)
    assert status("deployer", "inferenceservices", "default") == 403
    for service in NEEDS:
        assert (status(service, "secrets"), status(service, "secrets/modelyard")) == (403, 403)
    nobody = {"name": "nobody", "namespace": "modelyard"}
    plane.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": nobody})
    for service in ("quantizer", "scorer", "checker", "gateway", "models"):
        assert rules(f"modelyard-{service}") == rules("nobody")
    assert rules("modelyard-deployer") != rules("nobody")


@pytest.fixture
def pods(plane, s3, tmp_path, nats_program):
    where, version = s3.settings(), subprocess.check_output([nats_program, "-v"], text=True)
    objects = render(
        "trial",
        nats={"trial": {"image": f"nats:{version.split()[-1]}"}},
        s3={"bucket": where["s3_bucket"], "endpoint": s3.url, "region": "us-east-1"},
        # A tiny model in a folder, served by a CPU that other tests share.
        settings={
            "allow_folders": True,
            "light_defaults": True,
            "stress_gate_seconds": 60,
            "evaluations": [],
            "max_backoff_seconds": 1,
            "repair_seconds": 1,
            "sleep_after_seconds": 1,
        },
    )
    install(plane, "trial", objects)
    secrets = {
        "modelyard": {"nats-token": TOKEN, "admin-key": ADMIN_KEY},
        "modelyard-s3": ROOT_KEYS,
    }
    for name, data in secrets.items():
        metadata = {"name": name, "namespace": "trial"}
        plane.apply(
            {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data}
        )
    with Pods(plane, "trial", objects, tmp_path / "pods", nats_program) as pods:
        pods.bucket = where["s3_bucket"]
        yield pods


async def in_pod(pods, service, *arguments):
    """As `kubectl exec` would run the command."""
    command = [sys.executable, "-m", "modelyard", *arguments, "--json"]
    options = {"env": pods.environments[service], "capture_output": True, "text": True}
    done = await asyncio.to_thread(subprocess.run, command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def assert_all_that_the_chart_watches_is_in(metrics):
    watched = set(re.findall(r"modelyard_\w+", " ".join(queries_of(render(**EVERYTHING)))))
    only_after_a_setback = {"modelyard_setbacks_total"}
    assert watched - set(re.findall(r"(?m)^\w+", metrics)) <= only_after_a_setback
    for (kind, _), scaled in render(keda={"enabled": True}).items():
        for trigger in scaled["spec"]["triggers"] if kind == "ScaledObject" else ():
            assert f'modelyard_backlog{{consumer="{trigger["metadata"]["consumer"]}"}}' in metrics


@pytest.mark.timeout(600)
async def test_the_charts_pods_take_an_adapter_and_its_base_through_one_service_that_sleeps(
    pods, plane, s3, tiny_llama, tmp_path
):
    for service in ("nats", *NEEDS):
        pods.start(service)
    for service in ("nats", *NEEDS):
        await eventually(lambda service=service: pods.passes(service, "readinessProbe"), 300)
    assert all(pods.passes(service, "livenessProbe") for service in NEEDS)

    async with (
        running(KServeStandin(plane, "trial", tmp_path / "node", s3)),
        Client(f"nats://{TOKEN}@{pods.addresses['nats']}:4222") as client,
    ):
        lora = build_adapter(tmp_path / "lora", tiny_llama)
        submission_id = (await client.submit(lora)).submission_id
        record = await asyncio.wait_for(client.wait(submission_id), 240)
        assert (record.status, record.error, record.stress.passed) == ("deployed", None, True)
        assert record.artifact.uri.startswith(f"s3://{pods.bucket}/modelyard/")
        assert record.gpu_counts == {"nvidia.com/gpu": 1}
        assert record.service.describe() == "vLLM on cuda"
        assert record.adapter.how == "attached"

        base = await asyncio.wait_for(client.submit(tiny_llama, wait=True), 240)
        assert (base.status, base.service.shared_with) == ("deployed", (submission_id,))
        assert plane.items("trial", "inferenceservices").keys() == {base.service.name}
        assert base.endpoint.startswith(f"http://{pods.addresses['gateway']}:8081/")

        async def answers():
            return [await answer(it.endpoint, it.submission_id) for it in (record, base)]

        async def sleeps():
            asleep = (await client.status(submission_id)).service.asleep
            return asleep and plane.items("trial", "pods") == {}

        texts = await answers()
        assert (len(set(texts)), set(map(type, texts))) == (2, {str})

        (service,) = plane.items("trial", "inferenceservices").values()
        dry_run, *examined = await asyncio.gather(  # while the service falls asleep
            in_pod(pods, "deployer", "manifest", submission_id),
            *(in_pod(pods, name, "doctor") for name in ("deleter", "gateway")),
        )
        assert dry_run["spec"] == service["spec"]
        for findings in examined:
            assert {finding["result"] for finding in findings} == {"ok"}, findings
        key = {"Authorization": f"Bearer {ADMIN_KEY}"}
        shown = pods.get("gateway", f"/models/{submission_id}", "http", headers=key)
        assert shown.json()["status"] == "deployed"

        await eventually(sleeps, 120)
        assert await answers() == texts

        assert (await client.teardown(submission_id, wait=True)).status == "torndown"
        assert plane.items("trial", "inferenceservices").keys() == {base.service.name}
        assert not [name for name in s3.objects(pods.bucket) if record.artifact.key in name]
        assert (await client.teardown(base.submission_id, wait=True)).status == "torndown"
        assert s3.objects(pods.bucket) == []
        assert plane.items("trial", "inferenceservices") == plane.items("trial", "pods") == {}

    metrics = "".join(pods.get(service, "/metrics").text for service in NEEDS)
    assert 'modelyard_stage_seconds_count{outcome="done",stage="teardown"} 2.0' in metrics
    assert_all_that_the_chart_watches_is_in(metrics)
    for service in NEEDS:
        pods.processes[service].terminate()
    for service in NEEDS:
        grace = pod_of(pods.objects, service)["terminationGracePeriodSeconds"]
        assert pods.processes[service].wait(grace) == 0
        for secret in (TOKEN, ADMIN_KEY, ROOT_KEYS["AWS_SECRET_ACCESS_KEY"]):
            assert secret not in pods.log(service)
