"""The Kubernetes API in one namespace: credentials, requests, and what its errors mean."""

import asyncio
import contextlib
import json
import os
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import aiohttp
import yaml
from kubernetes.aio.client import ApiClient, Configuration
from kubernetes.aio.config import ConfigException, load_kube_config
from kubernetes.aio.config.incluster_config import InClusterConfigLoader

from modelyard.errors import BlockedError, ModelyardError, PermanentError, TemporaryError
from modelyard.settings import Settings
from modelyard.system.tasks import uninterrupted
from modelyard.system.threads import off_loop

Object = dict[str, Any]

_REQUEST_SECONDS = 20
_METHODS = {"create": "POST", "patch": "PATCH", "delete": "DELETE"}
_PAUSE_AFTER_BROKEN_WATCH = 0.5


@dataclass(frozen=True)
class Resource:
    group: str
    version: str
    plural: str
    kind: str = "object"

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}" if self.group else self.plural


SERVICES = Resource("serving.kserve.io", "v1beta1", "inferenceservices", "InferenceService")
DEPLOYMENTS = Resource("apps", "v1", "deployments", "Deployment")
CLUSTER_IPS = Resource("", "v1", "services", "Service")
BUDGETS = Resource("policy", "v1", "poddisruptionbudgets", "PodDisruptionBudget")
CONFIG_MAPS = Resource("", "v1", "configmaps", "ConfigMap")
PODS = Resource("", "v1", "pods", "pod")
POD_LOGS = Resource("", "v1", "pods/log")
_REVIEWS = Resource("authorization.k8s.io", "v1", "selfsubjectaccessreviews")


@dataclass(frozen=True)
class Listing:
    resource: Resource
    selector: dict[str, str]
    version: str
    items: list[Object]


class ChangedError(TemporaryError):
    """The object is no longer as it was seen."""


class Kubernetes:
    """Connects on first use, and again with fresh credentials whenever they are refused."""

    def __init__(self, settings: Settings) -> None:
        self.namespace = settings.kube_namespace
        self._settings = settings
        self._client: ApiClient | None = None
        self._borrowers: list[ApiClient] = []
        self._connecting = asyncio.Lock()

    async def aclose(self) -> None:
        if self._client is not None:
            await self._client.close()

    async def find(self, resource: Resource, **selector: str) -> Listing:
        """A list even for one name: an empty list proves absence, and a 404 would not."""
        async with self._request("list", resource, self._path(resource), selector) as response:
            found = await response.json()
        return Listing(resource, selector, found["metadata"]["resourceVersion"], found["items"])

    async def until_changed(self, seen: Listing, seconds: int) -> None:
        """Watch until the listing is out of date, or may be, but for no longer than `seconds`.

        The caller lists again in any case, so a 410 or a broken connection loses nothing.
        """
        query = {"watch": "true", "resourceVersion": seen.version, "timeoutSeconds": str(seconds)}
        path = self._path(seen.resource)
        with contextlib.suppress(TemporaryError, ValueError):
            async with self._request("watch", seen.resource, path, seen.selector | query) as events:
                if json.loads(await events.content.readline())["type"] != "ERROR":
                    return
        await asyncio.sleep(_PAUSE_AFTER_BROKEN_WATCH)

    async def apply(
        self, resource: Resource, manifest: Object, *, manager: str, force: bool
    ) -> Object:
        query = {"fieldManager": manager, "force": str(force).lower(), "fieldValidation": "Strict"}
        path = self._path(resource, manifest["metadata"]["name"])

        async def send() -> Object:
            async with self._request("patch", resource, path, query, manifest) as response:
                applied: Object = await response.json()
                return applied

        return await uninterrupted(send())

    async def patch(self, resource: Resource, seen: Object, change: Object) -> None:
        """Merge a change into the object, unless that has changed since it was seen."""
        metadata = seen["metadata"]
        marks = change.get("metadata", {}) | {"resourceVersion": metadata["resourceVersion"]}
        path = self._path(resource, metadata["name"])

        async def send() -> None:
            with contextlib.suppress(ChangedError):
                async with self._request("patch", resource, path, {}, change | {"metadata": marks}):
                    pass

        await uninterrupted(send())

    async def delete(self, resource: Resource, seen: Object) -> None:
        """Delete this very object, and no other that has taken its name."""
        metadata = seen["metadata"]
        options = {"preconditions": {"uid": metadata["uid"]}, "propagationPolicy": "Background"}
        path = self._path(resource, metadata["name"])
        with contextlib.suppress(ChangedError):
            async with self._request("delete", resource, path, {}, options):
                pass

    async def log(self, pod: str, container: str, *, previous: bool) -> str:
        query = {"container": container, "previous": str(previous).lower(), "tailLines": "400"}
        async with self._request("get", POD_LOGS, self._path(PODS, pod, "log"), query) as response:
            return await response.text(errors="replace")

    async def require(self, verb: str, resource: Resource, name: str = "") -> None:
        """Raise the error that using this right would, if it is missing."""
        plural, _, part = resource.plural.partition("/")
        what = {"verb": verb, "group": resource.group, "resource": plural, "subresource": part}
        review = {
            "spec": {"resourceAttributes": what | {"namespace": self.namespace, "name": name}}
        }
        path = f"/apis/{_REVIEWS.group}/{_REVIEWS.version}/{_REVIEWS.plural}"
        async with self._request("create", _REVIEWS, path, {}, review) as response:
            if not (await response.json())["status"]["allowed"]:
                raise self._forbidden(verb, resource)

    async def require_crd(self) -> None:
        path = f"/apis/{SERVICES.group}/{SERVICES.version}"  # which anyone signed in may read
        async with self._request("get", SERVICES, path, {}) as response:
            if all(
                kind["name"] != SERVICES.plural for kind in (await response.json())["resources"]
            ):
                raise _no_crd()

    def _path(self, resource: Resource, *more: str) -> str:
        root = f"/apis/{resource.group}" if resource.group else "/api"
        parts = (root, resource.version, "namespaces", self.namespace, resource.plural, *more)
        return "/".join(parts)

    @contextlib.asynccontextmanager
    async def _request(
        self, verb: str, resource: Resource, path: str, query: dict[str, str], body: Any = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async with contextlib.AsyncExitStack() as held:
            client = await held.enter_async_context(self._borrowed())
            try:
                response = await _send(client, verb, path, query, body)
                if response.status == 401:
                    response.release()
                    client = await held.enter_async_context(self._borrowed(refused=client))
                    response = await _send(client, verb, path, query, body)
                async with response:
                    if not response.ok:
                        raise self._refusal(verb, resource, response.status, await response.text())
                    yield response
            except (aiohttp.ClientError, OSError) as error:
                raise TemporaryError(
                    "cluster_unreachable",
                    f"The Kubernetes API at {client.configuration.host} does not answer "
                    f"({str(error) or type(error).__name__}). Check the cluster and the network.",
                ) from error

    @contextlib.asynccontextmanager
    async def _borrowed(self, refused: ApiClient | None = None) -> AsyncIterator[ApiClient]:
        """The current client. One that has been replaced is closed by its last borrower."""
        async with self._connecting:
            if self._client is None or self._client is refused:
                self._client = await _connect(self._settings)
            client = self._client
        self._borrowers.append(client)
        try:
            yield client
        finally:
            self._borrowers.remove(client)
            if client is not self._client and client not in self._borrowers:
                await client.close()

    def _forbidden(self, verb: str, resource: Resource) -> BlockedError:
        return BlockedError(
            "cluster_forbidden",
            f"The right to {verb} {resource} in the namespace {self.namespace} is missing. "
            "Grant it to the service's account in a Role, and the work goes on by itself.",
        )

    def _refusal(self, verb: str, resource: Resource, status: int, text: str) -> ModelyardError:
        said = _message(text)
        if status == 401:
            return BlockedError(
                "cluster_unauthorized",
                "The Kubernetes API refuses the credentials, even freshly read. Renew the "
                "kubeconfig, or restart the pod if its ServiceAccount was made anew.",
            )
        if status == 403 and (denied := re.search(r"cannot (\w+) resource", said)):
            return self._forbidden(denied[1], resource)
        if status == 403 and re.search(r"is forbidden:? ?(RBAC: .*)?$", said):
            return self._forbidden("create", resource)  # an apply that creates needs both rights
        if status == 403 or "failed calling webhook" in said:
            return BlockedError(
                "cluster_refused", f"The cluster will not {verb} {resource}: {said}"
            )
        gone = verb == "delete" or resource == POD_LOGS or said.startswith(f'{resource} "')
        if status == 409 or (status == 404 and gone):
            return ChangedError("cluster_conflict", f"Another writer came first: {said}")
        if status == 404 and said.startswith("namespaces "):
            message = (
                f"The namespace {self.namespace} is missing. Create it, or set kube_namespace."
            )
            return BlockedError("no_namespace", message)
        if status == 404 and resource.group == SERVICES.group:
            return _no_crd()
        if verb == "patch" and (status in (400, 422) or "typed patch object" in said):
            return PermanentError(
                "bad_manifest",
                f"The cluster refuses the {resource.kind}: {said} The operator can see it with "
                "`modelyard manifest`, and should check the overrides in the settings.",
            )
        return TemporaryError("cluster_failed", f"The Kubernetes API answered {status}: {said}")


async def _send(
    client: ApiClient, verb: str, path: str, query: dict[str, str], body: Any
) -> aiohttp.ClientResponse:
    kind = "application/json"
    if verb == "patch":  # only an apply names its manager
        kind = (
            f"application/{'apply-patch+yaml' if 'fieldManager' in query else 'merge-patch+json'}"
        )
    request = await client.param_serialize(
        _METHODS.get(verb, "GET"),
        path,
        query_params=list(query.items()),
        header_params={"Accept": "application/json, */*", "Content-Type": kind},
        body=body,
        auth_settings=["BearerToken"],
    )
    seconds = _REQUEST_SECONDS + int(query.get("timeoutSeconds", 0))
    answer = await client.call_api(*request, _request_timeout=seconds)
    response: aiohttp.ClientResponse = answer.response
    return response


async def _connect(settings: Settings) -> ApiClient:
    configuration = Configuration()
    configuration.connection_pool_maxsize = 0  # no limit, as each watch holds a connection
    folder = settings.kube_account_folder
    try:
        if settings.kubeconfig is None and "KUBERNETES_SERVICE_HOST" in os.environ:
            loader = InClusterConfigLoader(str(folder / "token"), str(folder / "ca.crt"))
            await off_loop(lambda: loader.load_and_set(configuration))
        else:
            file = settings.kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
            await load_kube_config(str(file), None, configuration, persist_config=False)
        return await off_loop(lambda: ApiClient(configuration))
    except (ConfigException, OSError, yaml.YAMLError, TypeError, ValueError) as error:
        # A YAML error quotes the line that it is about, which may hold a token.
        telling = isinstance(error, ConfigException | OSError)
        reason = str(error).rstrip(".") if telling else "the kubeconfig is empty or malformed"
        raise BlockedError(
            "cluster_no_credentials",
            f"The credentials for Kubernetes cannot be read ({reason}). Set kubeconfig, or in a "
            f"pod mount the ServiceAccount's token in {folder}.",
        ) from error


def _message(text: str) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        text = json.loads(text)["message"]
    return " ".join(text.split())[:1000]


def _no_crd() -> BlockedError:
    return BlockedError(
        "no_kserve",
        f"The cluster does not know {SERVICES}. Install KServe, with its CRDs, or do without it "
        'by setting serving = "deployment".',
    )
