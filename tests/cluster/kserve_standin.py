"""Stands in for KServe's controller, the garbage collector and a kubelet, which cannot run here.

It writes conditions and `modelStatus` as KServe 0.20 does in Standard mode.
"""

import asyncio
import base64
import contextlib
import sys
from datetime import UTC, datetime
from urllib.parse import urlsplit

import requests

from modelyard.system.processes import free_port
from tests.cluster.programs import server

FINALIZER = "inferenceservice.finalizers"
OWNER = "serving.kserve.io/inferenceservice"
CONTAINER = "kserve-container"
_NOT_OF_THE_POD = ("minReplicas", "maxReplicas", "deploymentStrategy")
_NOT_OF_THE_PREDICTOR = ("--port", "--generation-config", "--tensor-parallel-size")


class KServeStandin:
    """With `s3`, a pod downloads its model and runs the predictor. Without, it only claims to."""

    def __init__(self, plane, namespace, folder, s3=None):
        self.starts_pods = True
        self.removes_finalizers = True
        self.collects_pods = True
        self.node = None
        self._plane, self._namespace, self._folder, self._s3 = plane, namespace, folder, s3
        self._ready = set()
        self._running = {}

    async def run(self):
        try:
            while True:
                self._reconcile()
                await asyncio.sleep(0.1)
        finally:
            for resources, _ in self._running.values():
                resources.close()

    def set_status(self, name, *, ready, transition="InProgress", failure=None, url=None, **why):
        time = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        conditions = [
            {"type": kind, "status": str(ready), "lastTransitionTime": time, **why}
            for kind in ("PredictorReady", "Ready")
        ]
        model = {"transitionStatus": "UpToDate" if ready else transition}
        model |= (
            {"lastFailureInfo": {"reason": "ModelLoadFailed", "message": failure}}
            if failure
            else {}
        )
        status = {"conditions": conditions, "modelStatus": model, "deploymentMode": "Standard"}
        if ready:
            inside = url or f"http://{name}-predictor.{self._namespace}.svc.cluster.local"
            status |= {
                "url": f"http://{name}-{self._namespace}.example.com",
                "address": {"url": inside},
            }
        self._plane.merge(self._namespace, f"inferenceservices/{name}/status", {"status": status})

    def set_container(self, name, state, container=CONTAINER, **fields):
        """Give the pod of the service `name` this container status."""
        usual = {"name": container, "image": "the/image", "imageID": "", "ready": False}
        field = "containerStatuses" if container == CONTAINER else "initContainerStatuses"
        self.set_pod(name, {field: [usual | {"state": state, "restartCount": 0} | fields]})

    def set_pod(self, name, status):
        self._plane.merge(self._namespace, f"pods/{self.pod_of(name)}/status", {"status": status})

    def pod_of(self, name):
        pods = self._plane.items(self._namespace, "pods")
        return next(
            (n for n, pod in pods.items() if pod["metadata"]["labels"][OWNER] == name), None
        )

    def _reconcile(self):
        services = self._plane.items(self._namespace, "inferenceservices")
        pods = self._plane.items(self._namespace, "pods")
        for name, service in services.items():
            finalizers = service["metadata"].get("finalizers", [])
            if "deletionTimestamp" in service["metadata"]:
                if self.removes_finalizers and FINALIZER in finalizers:
                    self._finalizers(name, [each for each in finalizers if each != FINALIZER])
            elif FINALIZER not in finalizers:
                self._finalizers(name, [*finalizers, FINALIZER])
            elif _pod_name(service) not in pods:
                self.set_status(name, ready=False, reason="MinimumReplicasUnavailable")
                self._plane.apply(self._pod(service))
            elif self.starts_pods and _pod_name(service) not in self._ready:
                self._start(service)
        for pod in pods.keys() - map(_pod_name, services.values()) if self.collects_pods else ():
            if pod in self._running:
                self._running.pop(pod)[0].close()
            self._plane.call("DELETE", self._namespace, f"pods/{pod}", gracePeriodSeconds=0)

    def _finalizers(self, name, finalizers):
        patch = {"metadata": {"finalizers": finalizers}}
        self._plane.merge(self._namespace, f"inferenceservices/{name}", patch)

    def _pod(self, service):
        metadata, predictor = service["metadata"], service["spec"]["predictor"]
        spec = {key: value for key, value in predictor.items() if key not in _NOT_OF_THE_POD}
        spec["initContainers"] = [{"name": "storage-initializer", "image": "kserve/initializer"}]
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": _pod_name(service),
                "namespace": self._namespace,
                "labels": metadata.get("labels", {}) | {OWNER: metadata["name"]},
                "annotations": metadata.get("annotations", {}),
            },
            "spec": spec | ({"nodeName": self.node} if self.node else {}),
        }

    def _start(self, service):
        name, pod, url = service["metadata"]["name"], _pod_name(service), None
        if self._s3 is not None:
            if pod not in self._running:
                self._running[pod] = self._run_predictor(service)
            url = self._running[pod][1]
            if not _is_healthy(url, service["spec"]["predictor"]["containers"][0]):
                return
        self._ready.add(pod)
        self.set_container(name, {"running": {}}, ready=True)
        self.set_status(name, ready=True, url=url, reason="NewReplicaSetAvailable")

    def _run_predictor(self, service):
        predictor = service["spec"]["predictor"]
        (container,) = predictor["containers"]
        assert (container["name"], container["command"]) == (CONTAINER, ["vllm", "serve"])
        folder = self._folder / _pod_name(service)
        variables = {variable["name"]: variable["value"] for variable in container["env"]}
        self._download(variables["STORAGE_URI"], predictor["serviceAccountName"], folder)
        model, *flags = container["args"]
        assert model == "/mnt/models"
        pairs = zip(flags[::2], flags[1::2], strict=True)
        kept = [word for pair in pairs if pair[0] not in _NOT_OF_THE_PREDICTOR for word in pair]
        port, resources = free_port(), contextlib.ExitStack()
        command = [sys.executable, "-m", "modelyard.services.predictor", folder, *kept]
        resources.enter_context(server([*command, "--port", port], folder.with_suffix(".log")))
        return resources, f"http://127.0.0.1:{port}"

    def _download(self, uri, account, folder):
        """With the keys of the pod's ServiceAccount, and taking the URI as a raw prefix."""
        (named,) = self._plane.call("GET", self._namespace, f"serviceaccounts/{account}")["secrets"]
        secret = self._plane.call("GET", self._namespace, f"secrets/{named['name']}")
        keys = {name: base64.b64decode(value).decode() for name, value in secret["data"].items()}
        client, url = self._s3.connect("s3", keys), urlsplit(uri)
        prefix = url.path.lstrip("/")
        folder.mkdir(parents=True)
        for entry in client.list_objects_v2(Bucket=url.netloc, Prefix=prefix)["Contents"]:
            client.download_file(
                url.netloc, entry["Key"], folder / entry["Key"].removeprefix(prefix)
            )


def _pod_name(service):
    return f"{service['metadata']['name']}-predictor-{service['metadata']['uid'][:5]}"


def _is_healthy(url, container):
    with contextlib.suppress(requests.RequestException):
        return requests.get(url + container["readinessProbe"]["httpGet"]["path"], timeout=0.1).ok
    return False
