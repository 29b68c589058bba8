"""Settings of the bus and the worker loop."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr

from modelyard.settings.sections import OnCluster, Section


class BusSettings(Section):
    nats_url: SecretStr | None = None
    """The NATS server, or several with commas between. Unset, it is the local stack's."""
    nats_server: Path | None = None
    """The nats-server program for the local stack. Unset, it is found on PATH or fetched."""
    lease_seconds: Annotated[float, Field(ge=1), OnCluster(30.0)] = 10.0
    """How long a silent worker keeps its job before another takes it over."""
    max_attempts: PositiveInt = 5
    """How often a stage may meet a temporary error, or lose its worker, before it fails."""
    max_backoff_seconds: Annotated[PositiveFloat, OnCluster(60.0)] = 5.0
    """The longest pause before a stage is tried again."""
    stop_grace_seconds: Annotated[float, Field(ge=0), OnCluster(20.0)] = 1.0
    """How long a stopping service lets its jobs go on before it hands them back."""
    log_format: Annotated[Literal["text", "json"], OnCluster("json")] = "text"
    """The form of the services' own logs."""
