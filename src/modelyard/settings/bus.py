"""Settings of the bus and the worker loop."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import ByteSize, Field, PositiveFloat, PositiveInt, SecretStr

from modelyard.settings.sections import OnCluster, Section


class BusSettings(Section):
    nats_url: SecretStr | None = None
    """The NATS server, or several with commas between. Unset, it is the local stack's."""
    nats_token: SecretStr | None = None
    """The token for NATS, if the URL does not carry it."""
    nats_user: str | None = None
    """The user for NATS, if the URL does not carry it."""
    nats_password: SecretStr | None = None
    """That user's password."""
    nats_credentials: Path | None = None
    """A `.creds` file, with a user's JWT and seed."""
    nats_ca: Path | None = None
    """The PEM file of the authority that signed the server's certificate. It turns TLS on."""
    nats_certificate: Path | None = None
    """A client certificate in PEM, for a server that asks for one."""
    nats_key: Path | None = None
    """That certificate's key, if it is in a file of its own."""
    nats_replicas: Annotated[int, Field(ge=1, le=5)] = 1
    """How many NATS servers keep each stream and bucket. It can be raised later."""
    nats_storage_bytes: Annotated[ByteSize, Field(ge=10**7)] | None = None
    """What new streams share as their bounds. Unset, they have one only where NATS requires it."""
    nats_monitor_url: str | None = None
    """NATS's monitoring port, like `http://nats:8222`, where `doctor` sees whether it syncs."""
    nats_sync: bool = True
    """Whether the local stack's NATS syncs each write to the disk before it acknowledges it."""
    nats_server: Path | None = None
    """The nats-server program for the local stack. Unset, it is found on PATH or fetched."""
    lease_seconds: Annotated[float, Field(ge=1), OnCluster(30.0)] = 10.0
    """How long a silent worker keeps its job before another takes it over."""
    max_attempts: Annotated[PositiveInt, OnCluster(10)] = 5
    """How often a stage may meet a temporary error, or lose its worker, before it fails."""
    max_backoff_seconds: Annotated[PositiveFloat, OnCluster(60.0)] = 5.0
    """The longest pause before a stage is tried again."""
    stop_grace_seconds: Annotated[float, Field(ge=0), OnCluster(20.0)] = 1.0
    """How long a stopping service lets its jobs go on before it hands them back."""
    log_format: Annotated[Literal["text", "json"], OnCluster("json")] = "text"
    """The form of the services' own logs."""
    metrics_host: str = "127.0.0.1"
    """The address on which a service answers `/healthz`, `/readyz` and `/metrics`."""
    metrics_port: Annotated[int, Field(ge=0, le=65_535), OnCluster(9090)] = 0
    """Their port. With 0 a free one is taken, and named in the service's log."""
