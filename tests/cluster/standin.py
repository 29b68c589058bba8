"""Stands in for a kubelet and the garbage collector. A subclass stands in for a controller."""

import asyncio
import base64
import contextlib
import tempfile
import time
from pathlib import Path

import requests

from tests.cluster.model_pod import ModelPod


class Standin:
    """With `s3`, a pod downloads its model and runs the predictor. Without, it only claims to."""

    plural: str
    label: str
    """Has the name of a pod's service."""
    engine: str
    downloader: str

    def __init__(self, plane, namespace, folder, s3=None):
        self.starts_pods = True
        self.collects_pods = True
        self.stops = True
        self.node = None
        self._plane, self._namespace, self._folder, self.s3 = plane, namespace, folder, s3
        self._ready, self._made = set(), set()
        self.running = {}

    async def run(self):
        try:
            while True:
                began = time.monotonic()
                self._reconcile()  # which blocks, so on a loaded machine it must leave time over
                await asyncio.sleep(max(0.05, 4 * (time.monotonic() - began)))
        finally:
            for pod in self.running.values():
                pod.close()

    def set_container(self, name, state, container=None, **fields):
        """Give the pod of the service `name` this container status."""
        container = container or self.engine
        usual = {"name": container, "image": "the/image", "imageID": "", "ready": False}
        field = "containerStatuses" if container == self.engine else "initContainerStatuses"
        self.set_pod(name, {field: [usual | {"state": state, "restartCount": 0} | fields]})

    def set_pod(self, name, status):
        self._plane.merge(self._namespace, f"pods/{self.pod_of(name)}/status", {"status": status})

    def pod_of(self, name):
        pods = self._items("pods").items()
        return next((n for n, it in pods if it["metadata"]["labels"].get(self.label) == name), None)

    def _reconcile(self):
        services, pods = (self._items(plural) for plural in (self.plural, "pods"))
        wanted = {pod for it in services.values() for pod in self._converge(it, pods)}
        self._collect((pods.keys() & self._made) - wanted)

    def _converge(self, service, pods):
        """Returns the names of the pods that it is to have."""
        raise NotImplementedError

    def _items(self, plural):
        return self._plane.items(self._namespace, plural)

    def _make_pod(self, name, marks, spec):
        metadata = marks | {"name": name, "namespace": self._namespace}
        spec = spec | ({"nodeName": self.node} if self.node else {})
        self._plane.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        self._made.add(name)

    def _collect(self, pods):
        for pod in pods if self.collects_pods else ():
            self._ready.discard(pod)
            if pod in self.running:
                self.running.pop(pod).close()
            self._plane.call("DELETE", self._namespace, f"pods/{pod}", gracePeriodSeconds=0)

    def _answers(self, pod, spec, host, port):
        """Runs the pod, unless it runs."""
        if pod not in self.running:
            self._folder.mkdir(exist_ok=True)
            folder = Path(tempfile.mkdtemp(dir=self._folder, prefix="pod-"))
            self._fill(spec, folder / "model")
            self.running[pod] = ModelPod(
                spec,
                folder / "model",
                folder,
                port,
                lambda at: self._secret(at["name"])[at["key"]],
                host=host,
            )
        self.running[pod].advance()
        path = spec["containers"][0]["readinessProbe"]["httpGet"]["path"]
        with contextlib.suppress(requests.RequestException):
            return requests.get(f"http://{host}:{port}{path}", timeout=0.1).ok
        return False

    def _fill(self, spec, folder):
        folder.mkdir()

    def _secret(self, name):
        data = self._plane.call("GET", self._namespace, f"secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}
