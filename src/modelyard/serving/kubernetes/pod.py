"""The pod of a model under both back ends: a downloader, an engine, and an adapter loader."""

import math
from importlib.metadata import version
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from modelyard.errors import PermanentError
from modelyard.serving import ServiceSpec
from modelyard.serving.engines import (
    ANY_NAME_VARIABLE,
    OFFLINE,
    VLLM_FLAGS,
    model_arguments,
    predictor_adapter_flags,
    vllm_adapter_flags,
    vllm_adapter_variables,
    vllm_tower_flags,
)
from modelyard.serving.kubernetes.sizing import PodSize, pod_size
from modelyard.settings import PREFIX, Settings
from modelyard.state.artifacts import digest_of

Object = dict[str, Any]

DOWNLOADER, ENGINE, LOADER = "downloader", "engine", "adapter-loader"
KSERVE_ENGINE = "kserve-container"
IN_KSERVE = {DOWNLOADER: "storage-initializer", ENGINE: KSERVE_ENGINE}
"""The names that KServe knows them by. An override may use either."""
PORT = 8080

_PORT_BEHIND_LOADER = 8079
_MODEL_PATH, _ADAPTERS_PATH, _CACHE_PATH = "/mnt/models", "/mnt/adapters", "/mnt/cache"
_PROBE_SECONDS = 5
_PREDICTOR_RUNTIME_BYTES = 768 * 2**20  # Python and torch, which --memory-bytes does not count
_TOLD = ("serving", "s3_bucket", "s3_prefix", "s3_endpoint", "s3_region", "repair_seconds")
_RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "runAsNonRoot": True,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
# Both engines drop their requests at SIGTERM. So that waits until the nodes have stopped sending
# to the pod, and then until its port has no established connection (state 01).
_DRAIN = f"""\
import glob, time
time.sleep(3)
while any(
    row[1].endswith(":{PORT:04X}") and row[3] == "01"
    for table in glob.glob("/proc/net/tcp*") for row in map(str.split, open(table))
):
    time.sleep(0.2)
"""
_DRAINING = {"preStop": {"exec": {"command": ["python3", "-c", _DRAIN]}}}


def pod_spec(
    spec: ServiceSpec, settings: Settings, installation: str, *, downloads: bool = True
) -> Object:
    """Before `predictor_overrides`. Unless it `downloads`, another must fill /mnt/models."""
    size = pod_size(spec, settings)
    engine = (_vllm if size.engine == "vllm" else _predictor)(spec, size, settings)
    mounts = engine["volumeMounts"]
    pod = {
        "serviceAccountName": settings.service_account,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,  # a Service named vllm would set VLLM_PORT
        "terminationGracePeriodSeconds": math.ceil(settings.request_timeout_seconds) + 15,
        "nodeSelector": settings.node_selector or None,
        "tolerations": list(settings.tolerations) or None,
    }
    volumes: list[Object] = [{"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "2Gi"}}]
    sidecars, downloaders = [], []
    if size.engine == "predictor":
        mounts.append({"name": "tmp", "mountPath": "/tmp"})
        volumes.append({"name": "tmp", "emptyDir": {}})
    if spec.adapter_rank:
        sidecars.append(_loader(spec, settings, installation))
        mounts.append({"name": "adapters", "mountPath": _ADAPTERS_PATH, "readOnly": True})
        volumes.append({"name": "adapters", "emptyDir": {}})
    if downloads:
        downloaders.append(_downloader(spec, size, settings, installation))
        mounts.append({"name": "model", "mountPath": _MODEL_PATH, "readOnly": True})
        volumes.append({"name": "model", "emptyDir": {}})
    if downloads and settings.node_cache:
        on_the_node = {"path": settings.node_cache, "type": "DirectoryOrCreate"}
        volumes.append({"name": "node-cache", "hostPath": on_the_node})
    containers = [merged(engine, settings.container_overrides), *sidecars]
    return pod | {
        "initContainers": downloaders or None,
        "containers": containers,
        "volumes": volumes,
    }


def overridden(pod: Object, spec: ServiceSpec, settings: Settings) -> Object:
    """With `predictor_overrides`. What they say of the loader is left out of a pod without one."""
    overrides = renamed(settings.predictor_overrides, {v: k for k, v in IN_KSERVE.items()})
    both: Object = merged(pod, overrides)
    if spec.adapter_rank:
        _require_names_checked(both)
    elif "containers" in both:
        both["containers"] = [each for each in both["containers"] if each.get("name") != LOADER]
    return both


def renamed(pod: Object, names: dict[str, str]) -> Object:
    """With other names for its containers."""
    return pod | {
        field: [each | {"name": names.get(each["name"], each["name"])} for each in pod[field]]
        for field in ("initContainers", "containers")
        if _is_named(pod.get(field))
    }


def merged(ours: Any, theirs: Any) -> Any:
    """Maps merge, as do lists of named things. Null removes a field, and all else replaces it."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        both = ours | {key: merged(ours.get(key), value) for key, value in theirs.items()}
        return {key: value for key, value in both.items() if value is not None}
    if _is_named(ours) and _is_named(theirs):
        by_name: dict[str, Any] = {}
        for each in (*ours, *theirs):  # the chart and the operator may both name the loader
            by_name[each["name"]] = merged(by_name.get(each["name"]), each)
        return list(by_name.values())
    return theirs


def _vllm(spec: ServiceSpec, size: PodSize, settings: Settings) -> Object:
    variables = OFFLINE | (vllm_adapter_variables(_ADAPTERS_PATH) if spec.adapter_rank else {})
    flags = [
        *VLLM_FLAGS,
        *("--tensor-parallel-size", str(max(size.gpus, 1))),
        *vllm_tower_flags(spec),
        *vllm_adapter_flags(spec, size.adapter_slots),
        *settings.vllm_arguments,
    ]
    return _engine(spec, size, settings, flags, variables) | {
        "image": settings.vllm_image,
        "command": ["vllm", "serve"],
        "securityContext": {"allowPrivilegeEscalation": False},
    }


def _predictor(spec: ServiceSpec, size: PodSize, settings: Settings) -> Object:
    flags = [] if spec.adapter_rank else ["--host", "0.0.0.0"]
    flags += predictor_adapter_flags(spec, _ADAPTERS_PATH)
    flags += ["--device", "cuda"] if size.gpus else ["--device", "cpu", *_budget(size, settings)]
    image = settings.torch_image or f"modelyard:{version('modelyard')}-torch"
    engine = _engine(spec, size, settings, flags, {"HOME": "/tmp"})
    return engine | _running("services.predictor", image, settings)


def _budget(size: PodSize, settings: Settings) -> list[str]:
    """In a container the predictor sees the node's free memory, and would plan to use that."""
    resources = merged({"resources": size.resources}, settings.container_overrides)
    limit = resources.get("resources", {}).get("limits", {}).get("memory")
    try:
        usable = TypeAdapter(ByteSize).validate_python(f"{limit}B") - _PREDICTOR_RUNTIME_BYTES
    except ValidationError:  # no limit, or one that the API server is left to judge
        return []
    return ["--memory-bytes", str(max(usable, 1))]


def _engine(
    spec: ServiceSpec,
    size: PodSize,
    settings: Settings,
    flags: list[str],
    variables: dict[str, str],
) -> Object:
    listening = ["--port", str(PORT)]
    if spec.adapter_rank:  # the port below, and so the probes and the Service, lead to the loader
        listening = ["--host", "127.0.0.1", "--port", str(_PORT_BEHIND_LOADER)]
    return {
        "name": ENGINE,
        "args": [_MODEL_PATH, *model_arguments(spec, size.context), *listening, *flags],
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "ports": [{"name": "http", "containerPort": PORT, "protocol": "TCP"}],
        "resources": size.resources,
        # Longer than the deployer waits, so that a slow load is reported and not restarted.
        "startupProbe": _probe(1, failures=math.ceil(settings.deploy_timeout_seconds) + 60),
        "readinessProbe": _probe(_PROBE_SECONDS, failures=6),
        "livenessProbe": _probe(_PROBE_SECONDS, failures=24),
        "lifecycle": _DRAINING,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
    }


def _downloader(spec: ServiceSpec, size: PodSize, settings: Settings, installation: str) -> Object:
    # What it writes counts against its limit until it is on the disk. It runs before the engine,
    # so having the engine's limits costs the pod nothing.
    limits = {name: size.resources["limits"][name] for name in ("cpu", "memory")}
    container = _with_store(DOWNLOADER, "downloader", limits, settings, installation)
    container["args"] += ["--key", spec.artifact.key, "--folder", _MODEL_PATH]
    container["volumeMounts"] = [{"name": "model", "mountPath": _MODEL_PATH}]
    if settings.node_cache:
        container["args"] += ["--cache", _CACHE_PATH]
        container["args"] += ["--cache-bytes", str(int(settings.node_cache_bytes))]
        container["volumeMounts"].append({"name": "node-cache", "mountPath": _CACHE_PATH})
        # The kubelet makes the folder as root. Without capabilities, root cannot enter /data.
        container["securityContext"] = _RESTRICTED | {"runAsNonRoot": False, "runAsUser": 0}
        container["workingDir"] = "/"
        container["env"] += [{"name": name, "value": "/tmp"} for name in ("HOME", f"{PREFIX}HOME")]
    return container


def _loader(spec: ServiceSpec, settings: Settings, installation: str) -> Object:
    container = _with_store(LOADER, "adapter_loader", {"memory": "1Gi"}, settings, installation)
    container["args"] += [
        *("--base-digest", digest_of(spec.artifact.key)),
        *("--base-path", _MODEL_PATH),
        *("--served-model-name", spec.served_name),
        *("--folder", _ADAPTERS_PATH),
        *("--port", str(PORT)),
        *("--engine-port", str(_PORT_BEHIND_LOADER)),
    ]
    mounts = [{"name": "adapters", "mountPath": _ADAPTERS_PATH}]
    return container | {"lifecycle": _DRAINING, "volumeMounts": mounts}


def _with_store(
    name: str, module: str, limits: dict[str, str], settings: Settings, installation: str
) -> Object:
    """A container of the slim image. Only these get the S3 keys."""
    told = ((PREFIX + setting.upper(), getattr(settings, setting)) for setting in _TOLD)
    variables: list[Object] = [{"name": key, "value": str(value)} for key, value in told if value]
    if secret := settings.pod_s3_secret:
        variables += [
            {"name": key, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
            for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
        ]
    image = settings.slim_image or f"modelyard:{version('modelyard')}"
    return _running(f"serving.kubernetes.{module}", image, settings) | {
        "name": name,
        "args": ["--installation", installation],
        "env": variables,
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": limits},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def _running(module: str, image: str, settings: Settings) -> Object:
    policy = {"imagePullPolicy": settings.image_pull_policy} if settings.image_pull_policy else {}
    command = ["python", "-m", f"modelyard.{module}"]
    return {"image": image, **policy, "command": command, "securityContext": _RESTRICTED}


def _probe(seconds: int, *, failures: int) -> Object:
    return {
        "httpGet": {"path": "/health", "port": PORT},
        "periodSeconds": seconds,
        "timeoutSeconds": _PROBE_SECONDS,
        "failureThreshold": failures,
    }


def _require_names_checked(pod: Object) -> None:
    variables = (each for container in pod["containers"] for each in container.get("env", ()))
    if any(each["name"] == ANY_NAME_VARIABLE for each in variables):
        raise PermanentError(
            "bad_settings",
            f"With {ANY_NAME_VARIABLE}, the base would answer in an adapter's name. Have the "
            'operator take it out of the overrides, or resubmit with adapter = "merge".',
        )


def _is_named(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(e, dict) and "name" in e for e in value)
