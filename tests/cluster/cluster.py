"""Services in the test's process, on a namespace of their own, with the chart's rights."""

import asyncio
import contextlib
import uuid

import pytest

from modelyard.schemas.stages import ArtifactClaimed
from modelyard.serving.backends import open_serving
from modelyard.stores.opening import open_store
from modelyard.system.tasks import stop
from tests import records
from tests.artifacts import finish
from tests.cluster.deployment_standin import DeploymentStandin
from tests.cluster.kserve_standin import KServeStandin
from tests.waiting import eventually
from tests.yard import Yard

STANDINS = {"kserve": KServeStandin, "deployment": DeploymentStandin}
BOTH = pytest.mark.parametrize("backend", list(STANDINS))
DEPLOYMENT = pytest.mark.parametrize("backend", ["deployment"])
OWNER = "modelyard-models"
_ACCESS_KINDS = ("ServiceAccount", "Role", "RoleBinding")
_GROUPS = {
    "inferenceservices": "serving.kserve.io",
    "deployments": "apps",
    "poddisruptionbudgets": "policy",
}
_LEFT_BEHIND = ("inferenceservices", "deployments", "services", "poddisruptionbudgets", "pods")


class Cluster:
    def __init__(self, plane, yard, standin, folder):
        self.plane, self.yard, self.standin = plane, yard, standin
        self.namespace = yard.settings.kube_namespace
        self._folder = folder

    def token(self, service):
        return self.plane.token(self.namespace, f"modelyard-{service}")

    def kubeconfig(self, service, token=None):
        file = self._folder / f"{service}.kubeconfig"
        return self.plane.kubeconfig(file, token or self.token(service))

    def settings(self, service, **overrides):
        return self.yard.settings.model_copy(
            update={"kubeconfig": self.kubeconfig(service)} | overrides
        )

    def serving(self, service, installation=None, **overrides):
        """The back end itself, with the rights of `service`."""
        settings = self.settings(service, **overrides)
        return open_serving(settings, installation or self.yard.state.installation)

    def store(self, installation=None):
        return open_store(self.yard.settings, installation or self.yard.state.installation)

    async def start(self, *services, **overrides):
        for service in services:
            own = {"kubeconfig": self.kubeconfig(service)}
            replica = await self.yard.start(service, **own | overrides)
        return replica

    async def quantized(self, submission_id):
        """Do the quantizer's part, with an artifact of one small file."""
        bus = self.yard.state
        await bus.records.create(records.pending(submission_id))
        await bus.records.commit(submission_id, ArtifactClaimed(generation=1, digest="abc"))
        key = await bus.artifacts.join("abc", submission_id, 1)
        async with self.store() as store:
            await finish(store, key, {"config.json": b"{}"})
            artifact = records.ARTIFACT.model_copy(update={"uri": store.uri(key), "key": key})
        await bus.records.commit(submission_id, records.quantized(artifact=artifact))

    async def deployed(self, submission_id, **fields):
        """Do the checker's part too. The deployer must be running."""
        await self.quantized(submission_id)
        await self.yard.until(submission_id, lambda record: record.stage == "check")
        checked = records.checked().model_copy(update=fields)
        return await self.yard.state.records.commit(submission_id, checked)

    async def tear_down(self, submission_id):
        await self.yard.publish("submission.teardown", {"submission_id": submission_id})

    async def until_torn_down(self, submission_id):
        await self.yard.until(submission_id, lambda record: record.status == "torndown")
        async with self.store() as store:
            assert (self.objects(), await store.keys()) == (set(), set())

    def services(self):
        return self.plane.items(self.namespace, self.standin.plural)

    def objects(self):
        return {
            (kind, it) for kind in _LEFT_BEHIND for it in self.plane.items(self.namespace, kind)
        }

    def pods(self):
        return self.plane.items(self.namespace, "pods")

    def may(self, service, verb, resource, namespace=None):
        plural, _, part = resource.partition("/")
        group = _GROUPS.get(plural, "")
        attributes = {"verb": verb, "group": group, "resource": plural, "subresource": part}
        spec = {
            "user": f"system:serviceaccount:{self.namespace}:modelyard-{service}",
            "groups": ["system:serviceaccounts", "system:authenticated"],
            "resourceAttributes": attributes | {"namespace": namespace or self.namespace},
        }
        review = self.plane.call("POST", None, "subjectaccessreviews", {"spec": spec})
        return review["status"]["allowed"]

    @contextlib.asynccontextmanager
    async def without_right(self, service, verb, resource):
        path = f"roles/modelyard-{service}"
        rules = self.plane.call("GET", self.namespace, path)["rules"]
        fewer = [
            rule
            | {"verbs": [v for v in rule["verbs"] if (v, rule["resources"]) != (verb, [resource])]}
            for rule in rules
        ]
        self.plane.merge(self.namespace, path, {"rules": [rule for rule in fewer if rule["verbs"]]})
        await eventually(lambda: not self.may(service, verb, resource))
        yield
        self.plane.merge(self.namespace, path, {"rules": rules})
        await eventually(lambda: self.may(service, verb, resource))


@contextlib.asynccontextmanager
async def running(standin):
    task = asyncio.create_task(standin.run())
    try:
        yield standin
    finally:
        crashed = task.done()
        await stop([task])
        if crashed:
            task.result()


@contextlib.asynccontextmanager
async def open_cluster(plane, chart, s3, nats_url, folder, serving):
    namespace = f"n{uuid.uuid4().hex[:8]}"
    plane.make_namespace(namespace)
    for (kind, name), thing in chart.items():
        if kind in _ACCESS_KINDS or (kind, name) == ("ConfigMap", OWNER):
            moved = thing | {"metadata": thing["metadata"] | {"namespace": namespace}}
            if kind == "RoleBinding":
                moved["subjects"] = [each | {"namespace": namespace} for each in thing["subjects"]]
            plane.apply(moved)
    settings = {
        "serving": serving,
        "engine": "auto",
        "kube_namespace": namespace,
        "service_account": "modelyard-models",
        "max_backoff_seconds": 0.05,
        "repair_seconds": 0.2,
    }
    async with (
        running(STANDINS[serving](plane, namespace, folder)) as standin,
        Yard(nats_url, folder / "home", **settings, **s3.settings()) as yard,
    ):
        cluster = Cluster(plane, yard, standin, folder)
        await eventually(lambda: cluster.may("manager", "list", "inferenceservices"))
        yield cluster
