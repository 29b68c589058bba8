"""What is particular to plain Deployments, and to changing the back end, on a real API server."""

from dataclasses import replace

import pytest

from modelyard import Settings
from modelyard.errors import BlockedError
from modelyard.serving import ServiceSpec
from modelyard.serving.kubernetes import api
from modelyard.serving.kubernetes.backend import check_rights
from modelyard.serving.kubernetes.kserve import InferenceService
from modelyard.serving.kubernetes.template import render
from tests import records
from tests.cluster.cluster import BOTH, DEPLOYMENT, OWNER, STANDINS, running
from tests.waiting import eventually

ID, NAME = "org-m_v1", "org-m-v1"
SPEC = ServiceSpec.of(records.deployed(ID))


def owners(thing):
    return [(it["kind"], it["uid"]) for it in thing["metadata"].get("ownerReferences", ())]


@DEPLOYMENT
async def test_one_pod_of_two_keeps_a_model_alive_and_teardown_leaves_no_object(cluster):
    plane, namespace = cluster.plane, cluster.namespace
    async with cluster.serving("deployer", service_replicas=2) as serving:
        await serving.apply(SPEC)
        ready = await serving.wait_ready(SPEC)
        deployment = cluster.services()[NAME]
        assert (deployment["spec"]["replicas"], deployment["status"]["readyReplicas"]) == (2, 1)
        short = {"type": "Available", "status": "False", "reason": "MinimumReplicasUnavailable"}
        plane.merge(namespace, f"deployments/{NAME}/status", {"status": {"conditions": [short]}})
        assert [found.alive for found in await serving.services()] == [True]

    service, budget = (
        plane.items(namespace, it)[NAME] for it in ("services", "poddisruptionbudgets")
    )
    assert ready.endpoint == f"http://{service['spec']['clusterIP']}:8080"
    assert owners(service) == owners(budget) == [("Deployment", deployment["metadata"]["uid"])]
    (pod,) = cluster.pods().values()
    (spread,) = pod["spec"]["topologySpreadConstraints"]
    selectors = service["spec"]["selector"], budget["spec"]["selector"]["matchLabels"]
    for selector in (*selectors, spread["labelSelector"]["matchLabels"]):
        assert selector.items() <= pod["metadata"]["labels"].items()
    async with cluster.serving("deleter") as serving:
        await serving.delete(SPEC.id)
    assert cluster.objects() == set()


@DEPLOYMENT
async def test_a_lost_service_is_made_again_and_a_strangers_is_left_alone(cluster):
    plane, namespace = cluster.plane, cluster.namespace
    async with cluster.serving("deployer") as serving, cluster.serving("deleter") as deleting:
        await serving.apply(SPEC)
        await serving.wait_ready(SPEC)
        plane.call("DELETE", namespace, f"services/{NAME}")
        assert [found.alive for found in await serving.services()] == [False]
        await serving.apply(SPEC)
        await serving.wait_ready(SPEC)

        plane.call("DELETE", namespace, f"services/{NAME}")
        metadata, spec = {"name": NAME, "namespace": namespace}, {"ports": [{"port": 1}]}
        plane.apply({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})
        with pytest.raises(BlockedError, match=f"Service {NAME} .* belongs to someone else"):
            await serving.apply(SPEC)
        await deleting.delete(SPEC.id)
    assert cluster.objects() == {("services", NAME)}


@DEPLOYMENT
async def test_an_evicted_pod_holds_up_no_sleep(cluster):
    async with cluster.serving("deployer", stuck_seconds=30) as serving:
        await serving.apply(SPEC)
        await serving.wait_ready(SPEC)
        cluster.standin.collects_pods = False  # as a ReplicaSet leaves it
        cluster.standin.set_pod(NAME, {"phase": "Failed", "reason": "Evicted"})
        await serving.sleep(SPEC.id)
    assert (cluster.services()[NAME]["spec"]["replicas"], len(cluster.pods())) == (0, 1)


def test_the_predictors_pod_meets_the_restricted_pod_standard(plane):
    plane.make_namespace("strict", **{"pod-security.kubernetes.io/warn": "restricted"})
    settings = Settings(serving="deployment", kube_namespace="strict", gpus_per_replica=0)
    applied = plane.apply(render(replace(SPEC, adapter_rank=16), settings, "i1"))
    assert len(applied["spec"]["template"]["spec"]["containers"]) == 2


@BOTH
async def test_new_and_earlier_services_belong_to_the_release(cluster):
    owner = cluster.plane.items(cluster.namespace, "configmaps")[OWNER]["metadata"]["uid"]
    new, late = (ServiceSpec.of(records.deployed(each)) for each in ("new_v1", "late_v1"))
    async with cluster.serving("deployer") as before:
        await before.apply(SPEC)
        await before.wait_ready(SPEC)
    async with cluster.serving("deployer", models_owner=OWNER) as serving:
        await serving.apply(new)
        assert owners(cluster.services()["new-v1"]) == [("ConfigMap", owner)]
        await serving.services()  # which `doctor` also asks of other installations
        assert owners(cluster.services()[NAME]) == []
    await cluster.start("deployer", models_owner=OWNER)
    await eventually(lambda: owners(cluster.services()[NAME]))
    async with cluster.serving("deployer", models_owner=OWNER) as serving:
        earlier = cluster.services()[NAME]
        assert (owners(earlier), earlier["metadata"]["generation"]) == ([("ConfigMap", owner)], 1)

        cluster.plane.call("DELETE", cluster.namespace, f"configmaps/{OWNER}")
        with pytest.raises(BlockedError, match=f"ConfigMap {OWNER} .* is missing"):
            await serving.apply(late)


@BOTH
async def test_a_change_of_back_end_leaks_nothing_and_serves_nothing_twice(
    cluster, backend, tmp_path
):
    (other,) = STANDINS.keys() - {backend}
    async with cluster.serving("deployer") as before:
        await before.apply(SPEC)
        ready = await before.wait_ready(SPEC)
    uid = cluster.services()[NAME]["metadata"]["uid"]
    async with (
        running(STANDINS[other](cluster.plane, cluster.namespace, tmp_path)) as standin,
        cluster.serving("deployer", serving=other) as deploying,
        cluster.serving("deleter", serving=other) as deleting,
    ):
        assert [(found.id, found.alive) for found in await deleting.services()] == [(SPEC.id, True)]
        await deploying.sleep(SPEC.id)
        assert cluster.pods() == {}
        await deploying.apply(SPEC)
        assert await deploying.wait_ready(SPEC) == ready
        assert cluster.services()[NAME]["metadata"]["uid"] == uid
        assert cluster.plane.items(cluster.namespace, standin.plural) == {}

        await deleting.delete(SPEC.id)
        assert cluster.objects() == set()
        await deploying.apply(SPEC)
        assert (await deploying.wait_ready(SPEC)).service == ready.service
        assert ((standin.plural, NAME) in cluster.objects(), cluster.services()) == (True, {})


@DEPLOYMENT
async def test_inferenceservices_must_be_seen_only_in_a_cluster_that_has_kserve(
    cluster, monkeypatch
):
    async def missing():
        findings = await check_rights(["delete"], cluster.settings("deleter"))
        return [found.check for found in findings if found.result != "ok"]

    async with (
        cluster.without_right("deleter", "list", "inferenceservices"),
        cluster.serving("deleter") as serving,
    ):
        assert await missing() == ["right: list inferenceservices"]
        with pytest.raises(BlockedError, match="right to list inferenceservices"):
            await serving.delete(SPEC.id)
        unknown = replace(api.SERVICES, version="v9")
        monkeypatch.setattr(api, "SERVICES", unknown)
        monkeypatch.setattr(InferenceService, "resource", unknown)
        assert (await missing(), await serving.services()) == ([], [])


async def test_roles_that_were_written_for_kserve_alone_go_on_working(cluster):
    async with (
        cluster.without_right("deployer", "list", "deployments"),
        cluster.without_right("deleter", "list", "deployments"),
        cluster.serving("deployer") as deploying,
        cluster.serving("deleter") as deleting,
    ):
        findings = await check_rights(["delete"], cluster.settings("deleter"))
        assert {found.result for found in findings} == {"ok"}
        await deploying.apply(SPEC)
        await deploying.wait_ready(SPEC)
        await deleting.delete(SPEC.id)
    assert cluster.objects() == set()


@DEPLOYMENT
async def test_a_pod_that_may_not_be_made_is_named_on_the_record_until_it_may(cluster):
    def refusing(status):
        refusal = {"type": "ReplicaFailure", "status": status, "message": "exceeded quota"}
        change = {"status": {"conditions": [refusal]}}
        cluster.plane.merge(cluster.namespace, f"deployments/{NAME}/status", change)

    cluster.standin.starts_pods = False
    await cluster.start("deployer")
    await cluster.quantized(ID)
    await eventually(cluster.pods)
    refusing("True")
    run = (await cluster.yard.until(ID, lambda it: it.run_of("deploy").code)).run_of("deploy")
    assert (run.state, run.code, "exceeded quota" in run.note) == ("running", "pod_refused", True)
    cluster.standin.starts_pods = True
    run = (await cluster.yard.until(ID, lambda record: record.endpoint)).run_of("deploy")
    assert (run.code, run.note, run.attempts) == (None, None, 1)
