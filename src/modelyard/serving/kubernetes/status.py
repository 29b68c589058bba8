"""Reads from an InferenceService whether it serves, and if not, why not."""

from modelyard.errors import PermanentError
from modelyard.serving import Delay
from modelyard.serving.engines import load_failure, root_cause
from modelyard.serving.kubernetes.diagnosis import (
    condition,
    delay_of_pods,
    is_terminating,
    seconds_since,
)
from modelyard.serving.kubernetes.pod import Object

STOP = "serving.kserve.io/stop"
"""With this annotation KServe removes the Deployment, and keeps the InferenceService."""

_FAILED = ("BlockedByFailedLoad", "InvalidSpec")
_UNREADY_SECONDS = 60


def endpoint(service: Object) -> str | None:
    """The address inside the cluster of a service that is ready. `status.url` is the outside's."""
    if not says_ready(service) or is_terminating(service) or is_stopped(service):
        return None
    url: str | None = service["status"].get("address", {}).get("url")
    return url and url.rstrip("/")


def says_ready(service: Object) -> bool:
    return condition(service, "Ready").get("status") == "True"


def is_stopped(service: Object) -> bool:
    return str(service["metadata"].get("annotations", {}).get(STOP)).lower() == "true"


def is_alive(service: Object) -> bool:
    """A service that is unready for a moment, with no failure behind that, has not died."""
    ready = condition(service, "Ready")
    if is_terminating(service) or is_stopped(service):
        return False
    if says_ready(service):
        return True
    lately = seconds_since(ready.get("lastTransitionTime")) < _UNREADY_SECONDS
    return lately and _model_status(service).get("transitionStatus") not in _FAILED


def invalid_spec(service: Object) -> PermanentError | None:
    if _model_status(service).get("transitionStatus") != "InvalidSpec":
        return None
    message = f"KServe refuses the InferenceService: {_last_failure(service)}"
    return PermanentError("bad_manifest", message)


def delay(service: Object, pods: list[Object]) -> Delay | None:
    """What keeps the service from being ready. None while it simply loads."""
    return delay_of_pods(pods) if pods else _without_pods(service)


def _without_pods(service: Object) -> Delay | None:
    predictor = condition(service, "PredictorReady")
    if _model_status(service).get("transitionStatus") == "BlockedByFailedLoad":
        error = load_failure(root_cause(_last_failure(service)) or "KServe gives no reason.")
        return Delay(error.code, error.message)
    if predictor.get("reason") in ("FailedCreate", "ReconcileFailed"):
        return Delay("pod_refused", f"Its pod cannot be made ({predictor.get('message')}).")
    age = seconds_since(service["metadata"].get("creationTimestamp"))
    if not service.get("status") and age > _UNREADY_SECONDS:
        cure = "The operator should check that it runs."
        return Delay("no_controller", f"KServe's controller has not taken it up. {cure}")
    return None


def _model_status(service: Object) -> Object:
    status: Object = service.get("status", {}).get("modelStatus", {})
    return status


def _last_failure(service: Object) -> str:
    """Stale unless `transitionStatus` tells of a failure: KServe never clears it."""
    failure = _model_status(service).get("lastFailureInfo", {})
    return str(failure.get("message") or failure.get("reason") or "")
