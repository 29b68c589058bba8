"""Settings of S3 and of models' pods."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from modelyard.settings.sections import Section

_MIB = 2**20
_COMPUTE_LABEL = "nvidia.com/gpu.compute"
_CAPABILITY_OF_PRODUCT = {
    r"blackwell|g?b[123]00|rtx.?(pro|50[5-9]0)": 10.0,
    r"hopper|g?h[128]00|h20": 9.0,
    r"ada|l4|l20|l40s?|rtx.?40[5-9]0": 8.9,
}


class ClusterSettings(Section):
    s3_bucket: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]$")] | None = None
    """The bucket's bare name. Unset, artifacts are in the home folder. Keys come as for `aws`."""
    s3_prefix: str = "modelyard"
    """The folder in the bucket, under which each installation has one of its own."""
    s3_endpoint: str | None = None
    """The URL of an S3-compatible server. Unset, it is AWS."""
    s3_region: str | None = None
    """The bucket's region."""
    s3_part_bytes: Annotated[ByteSize, Field(ge=5 * _MIB, le=1024 * _MIB)] = ByteSize(16 * _MIB)
    """The size of one part of an upload."""
    s3_transfers: PositiveInt = 8
    """How many parts one process moves, and so holds in memory, at once."""

    kube_namespace: Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$")] = "modelyard"
    """The namespace of the models' pods."""
    kubeconfig: Path | None = None
    """Unset, it is the pod's ServiceAccount, and outside a pod what `kubectl` would use."""
    kube_account_folder: Path = Path("/var/run/secrets/kubernetes.io/serviceaccount")
    """Where a pod finds its `token` and `ca.crt`."""
    stuck_seconds: PositiveFloat = 180.0
    """How long a deleted service or its pod may linger before the operator is alerted."""

    vllm_image: str = "vllm/vllm-openai:v0.33.0"
    """The image of a pod that runs vLLM."""
    torch_image: str | None = None
    """modelyard's torch image, for a pod that runs the predictor. The chart sets it."""
    slim_image: str | None = None
    """modelyard's slim image, for a pod's downloader and adapter loader. The chart sets it."""
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None
    """The pull policy of those two images."""
    vllm_arguments: tuple[str, ...] = ()
    """More arguments for `vllm serve`, in a pod or on one machine. They come last, so they win."""
    gpu_resource: str = "nvidia.com/gpu"
    """The name under which the cluster offers GPUs."""
    gpu_name: str | None = None
    """What `gpu_counts` calls them. Unset, it is the selected `gpu.product` or `gpu_resource`."""
    gpu_memory: Annotated[ByteSize, Field(ge=4096 * _MIB)] = ByteSize(24_000_000_000)
    """The memory of one serving GPU, such as `80GB`. It decides how many a model gets."""
    max_gpus_per_replica: PositiveInt = 8
    """A model that needs more fails."""
    gpus_per_replica: NonNegativeInt | None = None
    """A fixed number of GPUs for every model. Unset, it follows from the model's size."""
    service_replicas: PositiveInt = 1
    """How many pods a live service has. A profiling replica has one."""
    service_account: str | None = None
    """The ServiceAccount of those pods."""
    pod_s3_secret: str | None = None
    """The Secret with their `AWS_ACCESS_KEY_ID` and `AWS_SECRET_ACCESS_KEY`. Unset, a role."""
    models_owner: str | None = None
    """A ConfigMap beside the pods. When it is deleted, as by `helm uninstall`, so are they."""
    node_cache: Annotated[str, Field(pattern=r"^/")] | None = None
    """A folder on each node, in which pods keep the weights that they download. Unset, none."""
    node_cache_bytes: Annotated[ByteSize, Field(gt=0)] = ByteSize(100_000_000_000)
    """The most that this folder holds."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """The labels of the nodes that may serve models."""
    tolerations: tuple[dict[str, Any], ...] = ()
    """The tolerations of the serving pods."""
    predictor_overrides: dict[str, Any] = Field(default_factory=dict)
    """Merged into a pod's `spec`, or KServe's `spec.predictor`, such as `runtimeClassName`."""
    container_overrides: dict[str, Any] = Field(default_factory=dict)
    """Merged into its engine's container, for instance `resources` or `env`."""

    @property
    def selected_capability(self) -> float | None:
        """The least compute capability that `node_selector` or `gpu_name` implies."""
        major, minor = (self.node_selector.get(f"{_COMPUTE_LABEL}.{p}") for p in ("major", "minor"))
        if major and major.isdecimal():
            return float(f"{major}.{minor if minor and minor.isdecimal() else 0}")
        of_gpus = (v for k, v in self.node_selector.items() if re.search("gpu|accelerator", k))
        names = " ".join([self.gpu_name or "", *of_gpus])
        for products, capability in _CAPABILITY_OF_PRODUCT.items():
            if re.search(rf"\b({products})\b", names, re.IGNORECASE):
                return capability
        return None

    @field_validator("s3_prefix")
    @classmethod
    def _without_outer_slashes(cls, prefix: str) -> str:
        return prefix.strip().strip("/") or "/"  # an empty variable would mean the default

    @field_validator("s3_endpoint")
    @classmethod
    def _is_a_url(cls, endpoint: str | None) -> str | None:
        if endpoint is None:
            return None
        url = urlsplit(endpoint.strip())
        if url.scheme not in ("http", "https") or not url.hostname or url.username:
            raise ValueError("must be a URL such as https://s3.example.com, with no keys in it")
        return url.geturl().rstrip("/")
