"""Settings of the stages that take a model from checkpoint to checked endpoint."""

from typing import Annotated, Literal

from pydantic import ByteSize, Field, PositiveFloat, PositiveInt

from modelyard.settings.sections import OnCluster, Section


class PipelineSettings(Section):
    light_defaults: Annotated[bool | None, OnCluster(False)] = None
    """Default to 256 tokens in, 32 out and best of 2. Unset, it is on where there is no GPU."""
    allow_folders: Annotated[bool, OnCluster(False)] = True
    """Whether a submission on the bus may name a folder of the quantizer's machine."""
    offline_repos: tuple[str, ...] = ()
    """Under `HF_HUB_OFFLINE`, the repos in the Hugging Face cache that developers may use."""
    max_model_bytes: ByteSize | None = None
    """The largest checkpoint to accept, such as `60GB`."""
    compute_capability: PositiveFloat | None = None
    """That of the serving GPUs, if it is not detected. From 8.9 the default scheme is `fp8`."""
    quantize_device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where the quantizer computes. `auto` takes a GPU to merge a LoRA, calibrate and verify."""
    calibrate: bool = False
    """Calibrate `w4a16` and `w8a8` unless a submission says not to. Other schemes stay plain."""
    quantize_jobs: PositiveInt = 1
    """How many models one quantizer works on at once."""
    verify: bool | None = None
    """Measure KL and top-1 agreement against the original. Unset, it is on for `w4a16`."""
    max_kl: PositiveFloat | None = None
    """Fail a verified model whose KL from the original is above this."""
    min_top1_agreement: Annotated[float, Field(ge=0, le=1)] | None = None
    """Fail a verified model whose top-1 agreement with the original is below this."""
    deploy_jobs: Annotated[PositiveInt, OnCluster(32)] = 2
    """How many inference services one deployer starts at once."""
    deploy_timeout_seconds: Annotated[PositiveFloat, OnCluster(1200.0)] = 600.0
    """How long an inference service may take to become ready."""
    check_jobs: Annotated[PositiveInt, OnCluster(16)] = 1
    """How many stress checks one checker runs at once."""
    stress_gate_seconds: Annotated[PositiveFloat, OnCluster(4.0)] = 60.0
    """The stress check passes with no failures and a 70th percentile of at most this."""
    stress_rounds: PositiveInt = 3
    """How many rounds a slow model gets."""
    stress_burst: Annotated[PositiveInt, OnCluster(8)] = 3
    """How many requests the stress check sends at once, after those in turn."""
    request_timeout_seconds: Annotated[PositiveFloat, OnCluster(60.0)] = 300.0
    """How long one completion may take."""
