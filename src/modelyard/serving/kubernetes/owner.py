"""Ties models' pods to the ConfigMap `models_owner`, so that they are collected when it goes."""

from modelyard.errors import BlockedError
from modelyard.serving.kubernetes.api import CONFIG_MAPS, Kubernetes, Object
from modelyard.serving.kubernetes.diagnosis import is_terminating
from modelyard.serving.kubernetes.workload import Workload, reference_to


async def owned(api: Kubernetes, owner: str | None, manifest: Object) -> Object:
    if owner is None:
        return manifest
    references = {"ownerReferences": [await _reference(api, owner)]}
    return manifest | {"metadata": manifest["metadata"] | references}


async def adopt(api: Kubernetes, owner: str, workloads: list[Workload]) -> None:
    """Those that were started before there was an owner."""
    for each in workloads:
        if not each.thing["metadata"].get("ownerReferences"):
            change = {"metadata": {"ownerReferences": [await _reference(api, owner)]}}
            await api.patch(each.resource, each.thing, change)


async def _reference(api: Kubernetes, owner: str) -> Object:
    for found in (await api.find(CONFIG_MAPS, fieldSelector=f"metadata.name={owner}")).items:
        if not is_terminating(found):
            return reference_to(CONFIG_MAPS, found)
    raise BlockedError(  # during an uninstall, a service that started now would be left behind
        "no_owner",
        f"The ConfigMap {owner} in the namespace {api.namespace}, which is to own the models' "
        "pods, is missing. Upgrade the release to make it again, or unset models_owner.",
    )
