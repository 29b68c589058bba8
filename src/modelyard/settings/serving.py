"""Settings of where models are served and stored, and of how drift is repaired."""

from typing import Annotated, Literal

from pydantic import ByteSize, NonNegativeFloat, PositiveFloat, PositiveInt

from modelyard.settings.sections import OnCluster, Section


class ServingSettings(Section):
    serving: Literal["process", "deployment", "kserve"] = "process"
    """What runs inference services. The two that use pods switch to the defaults for a cluster."""
    engine: Literal["auto", "predictor", "vllm"] = "auto"
    """What serves a model. `auto` is vLLM where it has a GPU. KServe's pods always run vLLM."""
    serving_device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where it runs, except on KServe. `auto` is a GPU if there is one, and then never the CPU."""
    serving_memory: ByteSize | None = None
    """The most that `process` services hold on each device, such as `20GB`. Unset, what is free."""
    max_context: PositiveInt = 8192
    """The bound on a service's context, in tokens. A submission that asks for more gets that."""
    share_services: bool = True
    """Whether submissions of the same weights share an inference service, and their profile."""
    sleep_after_seconds: PositiveFloat | None = None
    """Put a service to sleep when it has been idle so long. Unset, one sleeps only to make room."""
    wake_timeout_seconds: Annotated[PositiveFloat, OnCluster(600.0)] = 180.0
    """How long a request is held for a sleeping model."""
    max_services: PositiveInt | None = None
    """The most inference services awake at once, with profiling replicas. Unset, no cap."""
    profiler_slots: PositiveInt = 1
    """How many of those are kept for profiling replicas, while `evaluations` has `profile`."""
    repair_seconds: Annotated[PositiveFloat, OnCluster(30.0)] = 2.0
    """How often the manager looks for lost services and unpublished events."""
    sweep_seconds: Annotated[PositiveFloat, OnCluster(300.0)] = 60.0
    """How often the deleter looks for orphans."""
    orphan_grace_seconds: Annotated[NonNegativeFloat, OnCluster(600.0)] = 60.0
    """How long something that no record knows of is left before it is removed."""
    teardown_grace_seconds: Annotated[NonNegativeFloat, OnCluster(86_400.0)] = 604_800.0
    """How long a failed or inactive submission keeps its artifact."""
