"""Stands in for KServe's controller: a Deployment and a Service for each InferenceService.

The pods are real. In vLLM's place they run the predictor, and in that of KServe's downloader a few
lines of boto3.
"""

import contextlib
import threading
from itertools import pairwise

from tests.cluster.control_plane import kserve_crd
from tests.real_cluster import node
from tests.real_cluster.images import NEW, REPOSITORY
from tests.real_cluster.installation import NAMESPACE, NO_METADATA, until

_OWNER = "serving.kserve.io/inferenceservice"
_NOT_OF_THE_POD = ("minReplicas", "maxReplicas", "deploymentStrategy")
_OF_THE_PREDICTOR = ("--served-model-name", "--max-model-len", "--port")
_MODEL = {"name": "model", "mountPath": "/mnt/models"}
_DOWNLOAD = """
import boto3, sys
bucket, prefix = sys.argv[1].removeprefix("s3://").split("/", 1)
bucket = boto3.resource("s3", endpoint_url=sys.argv[2]).Bucket(bucket)
for each in bucket.objects.filter(Prefix=prefix):
    bucket.download_file(each.key, "/mnt/models/" + each.key.removeprefix(prefix))
"""


@contextlib.contextmanager
def running_kserve():
    plane, over = node.control_plane(), threading.Event()
    crd = plane.apply(kserve_crd())
    until(lambda: plane.send("GET", NAMESPACE, "inferenceservices").ok)

    def reconcile():
        while not over.wait(0.5):
            for service in plane.items(NAMESPACE, "inferenceservices").values():
                if "deletionTimestamp" not in service["metadata"]:
                    _reconcile(plane, service)

    thread = threading.Thread(target=reconcile)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()
        plane.call("DELETE", None, f"customresourcedefinitions/{crd['metadata']['name']}")


def _reconcile(plane, service):
    name, predictor = service["metadata"]["name"], service["spec"]["predictor"]
    owner = {field: service[field] for field in ("apiVersion", "kind")}
    owner |= {"name": name, "uid": service["metadata"]["uid"], "blockOwnerDeletion": True}
    metadata = {"name": f"{name}-predictor", "namespace": NAMESPACE, "ownerReferences": [owner]}
    labels = service["metadata"]["labels"] | {_OWNER: name}
    marks = {"labels": labels, "annotations": service["metadata"]["annotations"]}
    template = {"metadata": marks, "spec": _pod(predictor)}
    spec = {"replicas": predictor["minReplicas"], "selector": {"matchLabels": {_OWNER: name}}}
    deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata}
    status = plane.apply(deployment | {"spec": spec | {"template": template}})["status"]
    spec = {"selector": {_OWNER: name}, "ports": [{"port": 80, "targetPort": 8080}]}
    plane.apply({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})

    for available in status.get("conditions", ()):
        if available["type"] == "Available":
            conditions = [
                {field: available[field] for field in ("status", "lastTransitionTime")}
                | {"type": kind}
                for kind in ("PredictorReady", "Ready")
            ]
            address = {"url": f"http://{name}-predictor.{NAMESPACE}.svc.cluster.local"}
            patch = {"status": {"conditions": conditions, "address": address}}
            path = f"inferenceservices/{name}/status"
            plane.send("PATCH", NAMESPACE, path, patch, "application/merge-patch+json")


def _pod(predictor):
    pod = {field: value for field, value in predictor.items() if field not in _NOT_OF_THE_POD}
    (vllm,) = pod["containers"]
    assert vllm["command"] == ["vllm", "serve"]
    flags = [
        word for pair in pairwise(vllm["args"]) if pair[0] in _OF_THE_PREDICTOR for word in pair
    ]
    engine = vllm | {
        "image": f"{REPOSITORY}:{NEW}-torch",
        "command": ["python", "-m", "modelyard.services.predictor"],
        "args": [vllm["args"][0], "--host", "0.0.0.0", *flags],
    }
    if "initContainers" not in pod:
        uri = next(each["value"] for each in vllm["env"] if each["name"] == "STORAGE_URI")
        downloader = {
            "name": "storage-initializer",
            "image": f"{REPOSITORY}:{NEW}",
            "command": ["python", "-c", _DOWNLOAD, uri, node.S3],
            "env": [],
            "envFrom": [{"secretRef": {"name": "modelyard-s3"}}],
            "volumeMounts": [_MODEL],
        }
        engine["volumeMounts"] = [*vllm["volumeMounts"], _MODEL]
        pod["initContainers"] = [downloader]
        pod["volumes"] = [*pod["volumes"], {"name": _MODEL["name"], "emptyDir": {}}]
    for container in pod["initContainers"]:
        container["env"].append(NO_METADATA)
    return pod | {"containers": [engine]}
