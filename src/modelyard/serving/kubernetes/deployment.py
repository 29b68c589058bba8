"""`serving = "deployment"`: a service is a Deployment, with a Service of the same name."""

import contextlib
from dataclasses import dataclass
from typing import ClassVar, Self

from yarl import URL

from modelyard.errors import ModelyardError, TemporaryError
from modelyard.serving import Delay
from modelyard.serving.kubernetes.api import (
    BUDGETS,
    CLUSTER_IPS,
    DEPLOYMENTS,
    ChangedError,
    Kubernetes,
    Object,
)
from modelyard.serving.kubernetes.diagnosis import condition, delay_of_pods, is_terminating
from modelyard.serving.kubernetes.naming import SERVICE, installation_of
from modelyard.serving.kubernetes.pod import PORT
from modelyard.serving.kubernetes.template import render_deployment
from modelyard.serving.kubernetes.workload import Workload, manager_of, name_taken, reference_to
from modelyard.stores import Access

_LISTING = ("list deployments", "list services")
_WATCHING = (*_LISTING, "watch deployments", "list pods")
_KINDS = ("deployments", "services", "poddisruptionbudgets")
RIGHTS: dict[Access, tuple[str, ...]] = {
    "read": _LISTING,
    "write": (
        *_WATCHING,
        *(f"{v} {k}" for v in ("create", "patch") for k in _KINDS),
        "get pods/log",
    ),
    "delete": (
        *_WATCHING,
        *(f"delete {k}" for k in _KINDS),
        "list poddisruptionbudgets",
        "watch pods",
    ),
}


@dataclass(frozen=True)
class Deployment(Workload):
    resource = DEPLOYMENTS
    parts = (CLUSTER_IPS, BUDGETS)
    rights = RIGHTS
    pod_label = SERVICE
    stop: ClassVar[Object] = {"spec": {"replicas": 0}}
    render = staticmethod(render_deployment)

    cluster_ip: str | None = None

    @classmethod
    async def find(cls, api: Kubernetes, **selector: str) -> list[Self]:
        seen = await api.find(DEPLOYMENTS, **selector)
        services = (await api.find(CLUSTER_IPS, **selector)).items if seen.items else []
        ips = {_whose(it): it["spec"].get("clusterIP") for it in services if not is_terminating(it)}
        return [cls(thing, seen, ips.get(_whose(thing))) for thing in seen.items]

    @classmethod
    async def may_be_left(cls, api: Kubernetes) -> bool:
        """Roles that were written for KServe alone have never let anyone make one."""
        return False

    @classmethod
    async def apply(cls, api: Kubernetes, manifest: Object, *, force: bool) -> None:
        metadata, selector = manifest["metadata"], manifest["spec"]["selector"]
        named = await api.find(CLUSTER_IPS, fieldSelector=f"metadata.name={metadata['name']}")
        for service in named.items:
            if _whose(service) != _whose(manifest):
                raise name_taken(CLUSTER_IPS, service)
        manager = manager_of(manifest)
        made = await api.apply(DEPLOYMENTS, manifest, manager=manager, force=force)
        part = {"metadata": metadata | {"ownerReferences": [reference_to(DEPLOYMENTS, made)]}}
        ports = [{"name": "http", "port": PORT, "targetPort": PORT}]
        service = {"apiVersion": "v1", "kind": "Service", **part}
        service["spec"] = {"selector": selector["matchLabels"], "ports": ports}
        await api.apply(CLUSTER_IPS, service, manager=manager, force=bool(named.items))
        if manifest["spec"]["replicas"] > 1:
            budget = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", **part}
            budget["spec"] = {
                "selector": selector,
                "maxUnavailable": 1,
                "unhealthyPodEvictionPolicy": "AlwaysAllow",
            }
            with contextlib.suppress(ChangedError):  # one that the operator has edited stands
                await api.apply(BUDGETS, budget, manager=manager, force=False)

    @property
    def is_stopped(self) -> bool:
        return not self.thing["spec"]["replicas"]

    @property
    def says_ready(self) -> bool:
        """One pod is enough. The condition Available may ask for more."""
        return bool(self.thing["status"].get("readyReplicas"))

    @property
    def is_alive(self) -> bool:
        going = self.is_stopped or self.is_terminating
        return self.says_ready and self.cluster_ip is not None and not going

    @property
    def endpoint(self) -> str | None:
        observed = self.thing["status"].get("observedGeneration", 0)
        if self.cluster_ip and self.is_alive and observed >= self.thing["metadata"]["generation"]:
            return str(URL.build(scheme="http", host=self.cluster_ip, port=PORT))
        return None

    @property
    def failure(self) -> ModelyardError | None:
        gone = TemporaryError(
            "service_ended", f"The Service {self.name} was deleted as it started."
        )
        return None if self.cluster_ip else gone

    def delay(self, pods: list[Object]) -> Delay | None:
        refusal = condition(self.thing, "ReplicaFailure")
        if refusal.get("status") == "True":
            return Delay("pod_refused", f"Its pod cannot be made ({refusal.get('message')}).")
        return delay_of_pods(pods)


def _whose(thing: Object) -> tuple[str | None, str]:
    return installation_of(thing), thing["metadata"]["name"]
