"""Reads from a model's pods why they do not serve."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from modelyard.errors import ModelyardError, PermanentError, TemporaryError
from modelyard.schemas.stages import now
from modelyard.serving import Delay
from modelyard.serving.engines import load_failure, root_cause
from modelyard.serving.kubernetes.pod import (
    DOWNLOADER,
    ENGINE,
    IN_KSERVE,
    KSERVE_ENGINE,
    LOADER,
    Object,
)
from modelyard.stores.integrity import DamagedArtifactError

DOWNLOAD_FAILED, DOWNLOAD_DAMAGED, STORE_AWAY = os.EX_UNAVAILABLE, os.EX_DATAERR, os.EX_TEMPFAIL
"""The downloader's exit statuses. With these, its last line has the cause and the cure."""

_SHORTAGE = re.compile(r"\bInsufficient \S")
_PULL_TROUBLE = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_UNDER_WAY = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff")
_LATELY_SECONDS = 60


@dataclass(frozen=True)
class Crash:
    """The latest end of a container that should have gone on running."""

    pod: str
    container: str
    count: int
    restarted: bool
    ending: Object

    def error(self, log: str) -> ModelyardError:
        said, status = self.ending.get("message", ""), self.ending.get("exitCode")
        if self.ending.get("reason") == "OOMKilled" or "OOM-killed" in said:  # the latter by runc
            return PermanentError(
                "out_of_memory",
                f"The container {self.container} was killed for passing its memory limit. Use a "
                "smaller model, or have the operator raise the limit.",
            )
        words = root_cause(log) or root_cause(said) or f"It ended with status {status}."
        failed = f"The pod's {self.container} failed: {words}"
        if self.container in (ENGINE, KSERVE_ENGINE):
            return load_failure(words)
        if self.container not in (DOWNLOADER, IN_KSERVE[DOWNLOADER]):
            cure = "The operator should check its image, and its entry in predictor_overrides."
            return PermanentError("load_failed", f"{failed} {cure}")
        if status == DOWNLOAD_DAMAGED:
            return DamagedArtifactError(words)
        if status == STORE_AWAY:  # or a wake during a short outage would fail a live model
            return TemporaryError("download_failed", failed)
        if status != DOWNLOAD_FAILED:
            failed += " The operator should check its image and the pods' S3 keys."
        return PermanentError("download_failed", failed)


def crashes(pods: list[Object]) -> Iterator[Crash]:
    for pod, container in _containers(pods):
        state = container.get("state", {})
        ended = state.get("terminated")
        ending = ended or container.get("lastState", {}).get("terminated")
        serves = container["name"] in (ENGINE, KSERVE_ENGINE, LOADER)
        finished = ended and not ended.get("exitCode") and not serves
        if ending and not finished and not container.get("ready"):
            count = container.get("restartCount", 0) + ("running" not in state)
            yield Crash(pod["metadata"]["name"], container["name"], count, not ended, ending)


def delay_of_pods(pods: list[Object]) -> Delay | None:
    """What keeps them from being ready, crashes aside. None while they simply load."""
    for _, container in _containers(pods):
        waiting = container.get("state", {}).get("waiting", {})
        reason = waiting.get("reason")
        said = waiting.get("message") or reason
        if reason in _PULL_TROUBLE:
            cure = "The operator should check its name and the pull secrets."
            message = f"The image {container.get('image')} cannot be pulled ({said}). {cure}"
            return Delay("image_pull_failed", message)
        if reason and reason not in _UNDER_WAY:
            return Delay("pod_refused", f"The container cannot be started ({said}).")
    for pod in pods:
        scheduled = condition(pod, "PodScheduled")
        if scheduled.get("status") == "False":
            cure = "The operator can add nodes, lower max_services or check node_selector."
            message = f"No node can take its pod ({scheduled.get('message')}). {cure}"
            return Delay("unschedulable", message, bool(_SHORTAGE.search(message)))
    for pod in filter(has_ended, pods):  # such a pod stays long after another has taken its place
        ended = condition(pod, "Ready").get("lastTransitionTime")
        if (
            len(pods) == 1
            or seconds_since(ended or pod["metadata"].get("creationTimestamp")) < _LATELY_SECONDS
        ):
            said = pod["status"].get("message")
            return Delay("pod_evicted", f"Its node gave up its pod ({said}).")
    return None


def has_ended(pod: Object) -> bool:
    """For good, as after an eviction. It holds nothing on its node."""
    return pod.get("status", {}).get("phase") in ("Failed", "Succeeded")


def is_terminating(thing: Object) -> bool:
    return "deletionTimestamp" in thing["metadata"]


def condition(thing: Object, kind: str) -> Object:
    conditions = thing.get("status", {}).get("conditions", ())
    return next((each for each in conditions if each["type"] == kind), {})


def seconds_since(timestamp: str | None) -> float:
    return (now() - datetime.fromisoformat(timestamp)).total_seconds() if timestamp else 0.0


def _containers(pods: list[Object]) -> Iterator[tuple[Object, Object]]:
    for pod in pods:
        for field in () if has_ended(pod) else ("initContainerStatuses", "containerStatuses"):
            for container in pod.get("status", {}).get(field, ()):
                yield pod, container
