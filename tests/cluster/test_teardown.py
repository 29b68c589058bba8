"""Teardown and drift on a real API server and S3 server, with only the chart's rights."""

import asyncio

import pytest
from structlog.testing import capture_logs

from modelyard.doctor.leftovers import find_leftovers
from modelyard.schemas.events import StageRetry
from modelyard.serving import ServiceSpec
from modelyard.serving.kubernetes import api
from modelyard.serving.kubernetes.template import render
from modelyard.state.adoptions import Adoptions
from tests import records
from tests.cluster.cluster import BOTH
from tests.cluster.kserve_standin import FINALIZER
from tests.waiting import eventually

ID, NAME = "org-m_v1", "org-m-v1"
OTHER_INSTALLATION = "i0123456789ab"


def spec_of(submission_id):
    return ServiceSpec.of(records.deployed(submission_id))


async def the_one_alert(cluster):
    """The reason of the only `teardown.blocked`, once the deleter has tried three times more."""
    yard = cluster.yard
    await eventually(lambda: yard.events("teardown.blocked"))
    for _ in range(3):
        spent = (await yard.state.records.get(ID)).run_of("teardown").seconds
        record = await yard.until(ID, lambda r, spent=spent: r.run_of("teardown").seconds != spent)
    assert (record.status, record.stage) == ("deployed", "teardown")
    (alert,) = await yard.events("teardown.blocked")
    return alert["reason"]


@pytest.fixture
async def live(cluster):
    await cluster.start("deployer", evaluations=("profile",))
    await cluster.deployed(ID)
    return cluster


@pytest.mark.parametrize(
    ("backend", "verb", "resource"),
    [
        ("kserve", "list", "inferenceservices.serving.kserve.io"),
        ("kserve", "delete", "inferenceservices.serving.kserve.io"),
        ("deployment", "delete", "deployments.apps"),
    ],
)
async def test_a_403_alerts_once_keeps_the_status_true_and_ends_once_granted(live, verb, resource):
    async with live.without_right("deleter", verb, resource.partition(".")[0]):
        await live.start("deleter")
        await live.tear_down(ID)
        assert f"{verb} {resource} in the namespace {live.namespace}" in await the_one_alert(live)
        assert list(live.services()) == [NAME]
    await live.until_torn_down(ID)
    assert len(await live.yard.events("teardown.blocked")) == 1


async def test_a_401_reloads_the_credentials_at_once(live):
    file = live.kubeconfig("deleter", token="expired")
    async with live.serving("manager", kubeconfig=file) as serving:
        with pytest.raises(api.BlockedError, match="refuses the credentials"):
            await serving.services()
        live.kubeconfig("deleter")
        listings = await asyncio.gather(*(serving.services() for _ in range(5)))
        assert [len(found) for found in listings] == [1] * 5


async def test_a_teardown_that_meets_a_401_ends_once_the_token_is_renewed(live):
    await live.yard.start("deleter", kubeconfig=live.kubeconfig("deleter", token="expired"))
    await live.tear_down(ID)
    assert "refuses the credentials" in await the_one_alert(live)
    live.kubeconfig("deleter")
    await live.until_torn_down(ID)


async def test_a_stuck_finalizer_is_reported_and_never_stripped(live):
    live.standin.removes_finalizers = False
    await live.start("deleter", stuck_seconds=0.01)
    await live.tear_down(ID)
    assert f"held by the finalizer {FINALIZER}" in await the_one_alert(live)
    assert live.services()[NAME]["metadata"]["finalizers"] == [FINALIZER]
    live.standin.removes_finalizers = True
    await live.yard.until(ID, lambda record: record.status == "torndown")
    assert live.services() == {}


@BOTH
async def test_a_pod_that_outlives_its_service_holds_the_teardown_up(live):
    live.standin.collects_pods = False
    live.plane.call("DELETE", live.namespace, f"{live.standin.plural}/{NAME}")
    await eventually(lambda: not live.services())
    await live.start("deleter", stuck_seconds=0.01)
    await live.tear_down(ID)
    assert f"The pod {live.standin.pod_of(NAME)}" in await the_one_alert(live)
    live.standin.collects_pods = True
    await live.until_torn_down(ID)


async def test_a_bug_in_the_deleter_alerts_and_is_never_taken_for_success(live, monkeypatch):
    with monkeypatch.context() as patch, capture_logs():  # a rich traceback takes seconds
        patch.setattr(api.Kubernetes, "delete", lambda self: None)
        await live.start("deleter")
        await live.tear_down(ID)
        assert "TypeError" in await the_one_alert(live)
        assert list(live.services()) == [NAME]
    await live.until_torn_down(ID)


@BOTH
async def test_a_teardown_during_a_deploy_leaves_nothing(cluster):
    cluster.standin.starts_pods = False
    await cluster.start("deployer", "deleter")
    await cluster.quantized(ID)
    await eventually(cluster.pods)
    await cluster.tear_down(ID)
    await cluster.until_torn_down(ID)
    assert await cluster.yard.events("service.ready") == []


async def test_a_teardown_waits_for_an_apply_that_is_still_on_its_way(cluster, monkeypatch):
    on_its_way, arrive, order = asyncio.Event(), asyncio.Event(), []
    send = api._send

    async def slowly(client, verb, *arguments):
        if verb == "patch":
            on_its_way.set()
            await arrive.wait()
        if verb in ("patch", "delete"):
            order.append(verb)
        return await send(client, verb, *arguments)

    monkeypatch.setattr(api, "_send", slowly)
    await cluster.start("deployer", "deleter")
    await cluster.quantized(ID)
    await on_its_way.wait()
    await cluster.tear_down(ID)
    await cluster.yard.until(ID, lambda record: record.is_being_torn_down)
    lease = f"stage.{ID}.deploy"
    renewals = cluster.yard.state.leases._table.entries(lease, follow=True)
    for _ in range(3):  # long after the deployer has seen the teardown, it still holds on
        await anext(renewals)
    await renewals.aclose()
    assert (await cluster.yard.state.records.get(ID)).status == "pending"
    arrive.set()
    await cluster.until_torn_down(ID)
    assert order[:2] == ["patch", "delete"]


@BOTH
async def test_a_hand_deleted_service_is_restored(live):
    await live.start("manager", "deleter")
    uid = live.services()[NAME]["metadata"]["uid"]
    live.plane.call("DELETE", live.namespace, f"{live.standin.plural}/{NAME}")
    record = await live.yard.until(ID, lambda r: r.run_of("restore") and r.is_settled)
    assert (record.status, record.is_serving) == ("deployed", True)
    assert live.services()[NAME]["metadata"]["uid"] != uid


@BOTH
async def test_a_service_that_died_is_out_of_use_until_its_pod_is_back(live):
    await live.start("manager")
    ending = {"terminated": {"exitCode": 1, "reason": "Error", "message": "RuntimeError: Xid 79"}}
    live.standin.set_container(NAME, ending, restartCount=7)
    live.standin.set_status(NAME, ready=False, transition="BlockedByFailedLoad", failure="Xid 79")
    await eventually(lambda: logged(live, "Xid 79"))
    assert not (await live.yard.state.records.get(ID)).is_serving
    live.standin.set_status(NAME, ready=True)
    await live.yard.until(ID, lambda record: record.is_serving)


async def logged(cluster, words):
    return any(words in line for line in await cluster.yard.log(ID))


async def test_a_stale_profiling_replica_is_cleared_before_the_new_one_counts(live):
    name = f"{NAME}-profiler"
    stale = ServiceSpec.of(await live.yard.state.records.get(ID), profiler=True)
    await live.start("manager", evaluations=("profile",))
    async with live.serving("deployer") as serving:
        await serving.apply(stale)
        await serving.wait_ready(stale)
    uid = live.services()[name]["metadata"]["uid"]
    await live.yard.publish(StageRetry.subject, {"submission_id": ID, "stage": "profile"})
    await eventually(lambda: logged(live, "has to be gone first"))
    assert len(await live.yard.events("submission.audit")) == 1
    await live.start("deleter")
    await live.yard.until(ID, lambda record: record.profiler_endpoint)
    fresh = live.services()[name]["metadata"]
    assert (fresh["uid"] != uid, fresh["labels"]["modelyard/profiler-run"]) == (True, "1")
    await live.tear_down(ID)
    await live.until_torn_down(ID)


@BOTH
async def test_the_sweep_removes_our_orphans_after_their_grace_and_nothing_foreign(live):
    settings, ours = live.yard.settings, live.yard.state.installation
    plain, copy = (render(spec_of("orphan_v1"), settings, ours) for _ in range(2))
    plain["metadata"] = {"name": "handmade", "namespace": live.namespace}
    copy["metadata"]["name"] = "copy-of-ours"
    theirs = render(spec_of("theirs_v1"), settings, OTHER_INSTALLATION)
    for service in (plain, copy, theirs, render(spec_of("orphan_v1"), settings, ours)):
        live.plane.apply(service)
    async with live.store() as store, live.store(OTHER_INSTALLATION) as their_store:
        await store.write("orphan-0", "weights", b"x")
        await their_store.write("orphan-0", "weights", b"x")

        patient = await live.start("deleter", orphan_grace_seconds=3600)
        await live.yard.publish("submission.audit", {"submission_id": ID})
        await live.yard.drained()
        assert ("orphan-v1" in live.services(), await store.exists("orphan-0")) == (True, True)
        await patient.stop()

        await live.start("deleter", orphan_grace_seconds=0.1, sweep_seconds=0.1)

        async def swept():
            return "orphan-v1" not in live.services() and await store.keys() == {"abc-0"}

        await eventually(swept)
        assert await their_store.keys() == {"orphan-0"}
    left = live.services()
    assert left.keys() == {NAME, "handmade", "copy-of-ours", "theirs-v1"}
    assert not any("deletionTimestamp" in service["metadata"] for service in left.values())


async def test_an_orphaned_service_goes_even_while_the_store_refuses(cluster, monkeypatch):
    settings = cluster.yard.settings
    cluster.plane.apply(render(spec_of("orphan_v1"), settings, cluster.yard.state.installation))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "no-longer-the-password")
    await cluster.start("deleter", orphan_grace_seconds=0)
    await eventually(lambda: not cluster.services())


@BOTH
async def test_a_foreign_service_with_our_name_is_neither_overwritten_nor_deleted(cluster):
    theirs = cluster.plane.apply(render(spec_of(ID), cluster.yard.settings, OTHER_INSTALLATION))
    await cluster.start("deployer", "deleter")
    await cluster.quantized(ID)
    await eventually(lambda: logged(cluster, f"modelyard adopt {OTHER_INSTALLATION}"))
    await cluster.tear_down(ID)
    await cluster.yard.until(ID, lambda record: record.status == "torndown")
    now = cluster.services()[NAME]
    assert (now["spec"], now["metadata"]["labels"]) == (
        theirs["spec"],
        theirs["metadata"]["labels"],
    )
    assert "deletionTimestamp" not in now["metadata"]


async def test_what_a_lost_bus_left_is_listed_and_removed_once_adopted(cluster):
    bus, settings = cluster.yard.state, cluster.settings("deleter")
    cluster.plane.apply(render(spec_of(ID), settings, OTHER_INSTALLATION))
    async with cluster.store(OTHER_INSTALLATION) as store:
        await store.write("old-0", "weights", b"x")
    await cluster.start("deployer", "deleter")
    await cluster.quantized(ID)
    (left,) = await find_leftovers(settings, bus.installation)
    assert (left.installation, left.services, left.artifacts) == (
        OTHER_INSTALLATION,
        [ID],
        ["old-0"],
    )

    adoptions = await Adoptions.open(bus.link)
    await adoptions.add(OTHER_INSTALLATION)
    await cluster.yard.until(ID, lambda record: record.stage == "check")

    async def cleared():
        return not await adoptions.pending()

    await eventually(cleared)
    assert await find_leftovers(settings, bus.installation) == []
    assert list(cluster.services()) == [NAME]
