"""Stands in for KServe's controller, the garbage collector and a kubelet, which cannot run here.

It writes conditions and `modelStatus` as KServe 0.20 does in Standard mode.
"""

import asyncio
import base64
import contextlib
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

import requests

from modelyard.system.processes import free_port
from tests.cluster.model_pod import CONTAINER, ModelPod

FINALIZER = "inferenceservice.finalizers"
OWNER = "serving.kserve.io/inferenceservice"
_NOT_OF_THE_POD = ("minReplicas", "maxReplicas", "deploymentStrategy")


class KServeStandin:
    """With `s3`, a pod downloads its model and runs the predictor. Without, it only claims to."""

    def __init__(self, plane, namespace, folder, s3=None):
        self.starts_pods = True
        self.removes_finalizers = True
        self.collects_pods = True
        self.stops = True
        self.node = None
        self._plane, self._namespace, self._folder, self.s3 = plane, namespace, folder, s3
        self._ready = set()
        self.running = {}
        self._ports = {}

    async def run(self):
        try:
            while True:
                self._reconcile()
                await asyncio.sleep(0.1)
        finally:
            for pod in self.running.values():
                pod.close()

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
        stopped = set()
        for name, service in services.items():
            finalizers = service["metadata"].get("finalizers", [])
            if "deletionTimestamp" in service["metadata"]:
                if self.removes_finalizers and FINALIZER in finalizers:
                    self._finalizers(name, [each for each in finalizers if each != FINALIZER])
            elif FINALIZER not in finalizers:
                self._finalizers(name, [*finalizers, FINALIZER])
            elif _is_stopped(service) and self.stops:
                stopped.add(_pod_name(service))
                if "'Stopped'" not in str(service.get("status")):
                    self.set_status(name, ready=False, reason="Stopped")
            elif _pod_name(service) not in pods:
                self.set_status(name, ready=False, reason="MinimumReplicasUnavailable")
                self._plane.apply(self._pod(service))
            elif self.starts_pods and _pod_name(service) not in self._ready:
                self._start(service)
        self._collect(pods.keys() - (set(map(_pod_name, services.values())) - stopped))

    def _collect(self, pods):
        for pod in pods if self.collects_pods else ():
            self._ready.discard(pod)
            if pod in self.running:
                self.running.pop(pod).close()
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
        if self.s3 is not None:
            port = self._ports.setdefault(pod, free_port())  # as a Service's name outlasts its pods
            if pod not in self.running:
                self.running[pod] = self._run(service["spec"]["predictor"], port)
            url = f"http://127.0.0.1:{port}"
            if not _is_healthy(url, service["spec"]["predictor"]["containers"][0]):
                return
        self._ready.add(pod)
        self.set_container(name, {"running": {}}, ready=True)
        self.set_status(name, ready=True, url=url, reason="NewReplicaSetAvailable")

    def _run(self, predictor, port):
        self._folder.mkdir(exist_ok=True)
        folder = Path(tempfile.mkdtemp(dir=self._folder, prefix="pod-"))
        variables = {each["name"]: each["value"] for each in predictor["containers"][0]["env"]}
        self._download(variables["STORAGE_URI"], predictor["serviceAccountName"], folder / "model")
        return ModelPod(
            predictor,
            folder / "model",
            folder,
            port,
            lambda at: self._secret(at["name"])[at["key"]],
        )

    def _secret(self, name):
        data = self._plane.call("GET", self._namespace, f"secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _download(self, uri, account, folder):
        """With the keys of the pod's ServiceAccount, and taking the URI as a raw prefix."""
        (named,) = self._plane.call("GET", self._namespace, f"serviceaccounts/{account}")["secrets"]
        client, url = self.s3.connect("s3", self._secret(named["name"])), urlsplit(uri)
        prefix = url.path.lstrip("/")
        folder.mkdir(parents=True)
        for entry in client.list_objects_v2(Bucket=url.netloc, Prefix=prefix)["Contents"]:
            client.download_file(
                url.netloc, entry["Key"], folder / entry["Key"].removeprefix(prefix)
            )


def _is_stopped(service):
    return service["metadata"].get("annotations", {}).get("serving.kserve.io/stop") == "true"


def _pod_name(service):
    return f"{service['metadata']['name']}-predictor-{service['metadata']['uid'][:5]}"


def _is_healthy(url, container):
    with contextlib.suppress(requests.RequestException):
        return requests.get(url + container["readinessProbe"]["httpGet"]["path"], timeout=0.1).ok
    return False
