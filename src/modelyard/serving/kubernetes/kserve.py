"""`serving = "kserve"`: a service is an InferenceService."""

from modelyard.errors import BlockedError, ModelyardError
from modelyard.serving import Delay
from modelyard.serving.kubernetes import status
from modelyard.serving.kubernetes.api import SERVICES, Kubernetes, Object
from modelyard.serving.kubernetes.template import render_inference_service
from modelyard.serving.kubernetes.workload import Workload
from modelyard.stores import Access

_WATCHING = ("list inferenceservices", "watch inferenceservices", "list pods")
RIGHTS: dict[Access, tuple[str, ...]] = {
    "read": ("list inferenceservices",),
    "write": (*_WATCHING, "create inferenceservices", "patch inferenceservices", "get pods/log"),
    "delete": (*_WATCHING, "delete inferenceservices", "watch pods"),
}


def _stopping(value: str | None) -> Object:
    return {"metadata": {"annotations": {status.STOP: value}}}


class InferenceService(Workload):
    resource = SERVICES
    rights = RIGHTS
    pod_label = "serving.kserve.io/inferenceservice"
    stop, resume = _stopping("true"), _stopping(None)
    stop_cure = "Check its pods' nodes, and that KServe's controller runs and is 0.16 or later."
    render = staticmethod(render_inference_service)

    @classmethod
    async def may_be_left(cls, api: Kubernetes) -> bool:
        try:
            await api.require_crd()
        except BlockedError as error:
            if error.code == "no_kserve":
                return False
            raise
        return True

    @property
    def is_stopped(self) -> bool:
        return status.is_stopped(self.thing)

    @property
    def says_ready(self) -> bool:
        return status.says_ready(self.thing)

    @property
    def is_alive(self) -> bool:
        return status.is_alive(self.thing)

    @property
    def endpoint(self) -> str | None:
        return status.endpoint(self.thing)

    @property
    def failure(self) -> ModelyardError | None:
        return status.invalid_spec(self.thing)

    def delay(self, pods: list[Object]) -> Delay | None:
        return status.delay(self.thing, pods)
