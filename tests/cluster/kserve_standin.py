"""Stands in for KServe's controller, which cannot run here.

It writes conditions and `modelStatus` as KServe 0.20 does in Standard mode.
"""

from datetime import UTC, datetime
from urllib.parse import urlsplit

from modelyard.system.processes import free_port
from tests.cluster.standin import Standin

FINALIZER = "inferenceservice.finalizers"
_NOT_OF_THE_POD = ("minReplicas", "maxReplicas", "deploymentStrategy")


class KServeStandin(Standin):
    plural, label = "inferenceservices", "serving.kserve.io/inferenceservice"
    engine, downloader = "kserve-container", "storage-initializer"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.removes_finalizers = True
        self._ports = {}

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

    def _converge(self, service, pods):
        metadata, predictor = service["metadata"], service["spec"]["predictor"]
        name, finalizers = metadata["name"], metadata.get("finalizers", [])
        revision = metadata.get("annotations", {}).get("modelyard/revision")
        pod = f"{name}-predictor-{metadata['uid'][:5]}-{revision or 0}"
        if "deletionTimestamp" in metadata:
            if self.removes_finalizers and FINALIZER in finalizers:
                self._finalizers(name, [each for each in finalizers if each != FINALIZER])
        elif FINALIZER not in finalizers:
            self._finalizers(name, [*finalizers, FINALIZER])
        elif _is_stopped(service) and self.stops:
            if "'Stopped'" not in str(service.get("status")):
                self.set_status(name, ready=False, reason="Stopped")
            return []
        elif pod not in pods:
            self.set_status(name, ready=False, reason="MinimumReplicasUnavailable")
            labels = metadata.get("labels", {}) | {self.label: name}
            marks = {"labels": labels, "annotations": metadata.get("annotations", {})}
            spec = {key: value for key, value in predictor.items() if key not in _NOT_OF_THE_POD}
            theirs = [{"name": self.downloader, "image": "kserve/initializer"}]
            self._make_pod(pod, marks, {"initContainers": theirs} | spec)
        elif self.starts_pods and pod not in self._ready:
            self._start(name, metadata["uid"], pod, predictor)
        return [pod]

    def _finalizers(self, name, finalizers):
        patch = {"metadata": {"finalizers": finalizers}}
        self._plane.merge(self._namespace, f"inferenceservices/{name}", patch)

    def _start(self, name, uid, pod, predictor):
        url = None
        if self.s3 is not None:
            port = self._ports.setdefault(uid, free_port())  # as a Service's name outlasts its pods
            url = f"http://127.0.0.1:{port}"
            if not self._answers(pod, predictor, "127.0.0.1", port):
                return
        self._ready.add(pod)
        self.set_container(name, {"running": {}}, ready=True)
        self.set_status(name, ready=True, url=url, reason="NewReplicaSetAvailable")

    def _fill(self, spec, folder):
        """As KServe's downloader: with the ServiceAccount's keys, and the URI as a raw prefix."""
        folder.mkdir()
        if any(each["name"] == self.downloader for each in spec.get("initContainers", ())):
            return
        variables = {each["name"]: each["value"] for each in spec["containers"][0]["env"]}
        account = f"serviceaccounts/{spec['serviceAccountName']}"
        (named,) = self._plane.call("GET", self._namespace, account)["secrets"]
        client = self.s3.connect("s3", self._secret(named["name"]))
        url = urlsplit(variables["STORAGE_URI"])
        prefix = url.path.lstrip("/")
        for entry in client.list_objects_v2(Bucket=url.netloc, Prefix=prefix)["Contents"]:
            client.download_file(
                url.netloc, entry["Key"], folder / entry["Key"].removeprefix(prefix)
            )


def _is_stopped(service):
    return service["metadata"].get("annotations", {}).get("serving.kserve.io/stop") == "true"
