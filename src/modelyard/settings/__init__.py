"""Settings, from arguments, then `MODELYARD_*` variables, then a TOML file."""

import difflib
import functools
import json
import logging
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, SecretStr, ValidationError, field_validator, model_validator
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from modelyard.documents import read_document
from modelyard.errors import PermanentError
from modelyard.schemas.mistakes import did_you_mean, explain
from modelyard.settings.arena import ArenaSettings
from modelyard.settings.bus import BusSettings
from modelyard.settings.cluster import ClusterSettings
from modelyard.settings.evaluation import EvaluationSettings
from modelyard.settings.gateway import GatewaySettings
from modelyard.settings.pipeline import PipelineSettings
from modelyard.settings.remote import RemoteSettings, overruled
from modelyard.settings.sections import OnCluster
from modelyard.settings.serving import ServingSettings
from modelyard.system.gpus import find_gpus, has_gpu

PREFIX = "MODELYARD_"
_DEFAULT_HOME = "~/.modelyard"
# Kubernetes gives a pod these for each Service of its namespace, such as modelyard-gateway.
_SERVICE_LINK = re.compile(
    r"\w+_(SERVICE_(HOST|PORT\w*)=|PORT=(tcp|udp|sctp)://|PORT_\d+_(TCP|UDP|SCTP)\w*=)",
    re.IGNORECASE,
)


class Settings(
    BusSettings,
    PipelineSettings,
    ServingSettings,
    ClusterSettings,
    EvaluationSettings,
    GatewaySettings,
    RemoteSettings,
    ArenaSettings,
    BaseSettings,
):
    """Every setting. `Settings(lease_seconds=5)` wins over `MODELYARD_LEASE_SECONDS`."""

    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, extra="forbid")

    home: Path = Path(_DEFAULT_HOME)
    """The local stack's data: records, artifacts and logs."""
    config: Path | None = None
    """The TOML file of settings. Unset, it is `config.toml` in the home folder, if there."""
    cache: Path = Field(
        default_factory=lambda: Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "modelyard")
    )
    """Where fetched programs are kept. Unset, it is `~/.cache/modelyard`."""
    own_service: str | None = None
    """The one service whose rights `doctor` asks for. The chart sets it in each pod."""

    @classmethod
    def load(cls, **given: Any) -> Self:
        """Read the settings, and report every mistake in them as one error."""
        try:
            return cls(**given)
        except ValidationError as error:
            raise PermanentError("bad_settings", f"Bad settings: {explain(error, cls)}") from error
        except SettingsError as error:
            raise PermanentError("bad_settings", f"Bad settings: {error}. Give JSON.") from error

    @classmethod
    def check_names(cls, names: Iterable[str]) -> None:
        for name in names:
            if name not in cls.model_fields:
                hint = did_you_mean(name, cls.model_fields)
                raise PermanentError("bad_settings", f"There is no setting {name}.{hint}")

    @property
    def on_cluster(self) -> bool:
        return self.serving != "process"

    @property
    def light(self) -> bool:
        return not has_gpu() if self.light_defaults is None else self.light_defaults

    @property
    def serving_capability(self) -> float | None:
        """The serving GPUs' compute capability, as set or else as far as it can be told. Blocks.

        Of unlike GPUs the newest counts: fp8 runs on the older ones too, and w8a8 not on Blackwell.
        """
        if self.compute_capability is not None:
            return self.compute_capability
        if self.on_cluster:
            return self.selected_capability
        gpus = [] if self.serving_device == "cpu" else find_gpus()
        return max((gpu.compute_capability for gpu in gpus), default=None)

    def as_environment(self) -> dict[str, str]:
        """Variables that give a child process these very settings, but no `url` or `key`."""
        plain = self.model_dump(mode="json", exclude_none=True)
        plain |= {name: v.get_secret_value() for name, v in self if isinstance(v, SecretStr)}
        return {
            f"{PREFIX}{name.upper()}": value if isinstance(value, str) else json.dumps(value)
            for name, value in plain.items()
            if name not in RemoteSettings.model_fields
        }

    @field_validator("home", "config", "cache", "nats_server")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().absolute()

    @model_validator(mode="before")
    @classmethod
    def _cluster_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("serving", "process") == "process":
            return given
        return {
            name: mark.default
            for name, field in cls.model_fields.items()
            for mark in field.metadata
            if isinstance(mark, OnCluster)
        } | given

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        assert isinstance(env_settings, EnvSettingsSource)
        env_settings.env_vars = _own_variables(env_settings.env_vars)
        given = env_settings() | init_settings()
        usual = Path(given.get("home") or _DEFAULT_HOME, "config.toml").expanduser()
        file = given.get("config") or (usual if usual.exists() else None)
        from_file = read_document(Path(file).expanduser(), syntax="toml") if file else {}
        merged = overruled(init_settings(), env_settings())
        merged = overruled(merged, from_file)
        way = {name: merged[name] for name in RemoteSettings.model_fields if name in merged}
        sources = init_settings, env_settings, InitSettingsSource(settings_cls, from_file)
        return InitSettingsSource(settings_cls, way), *sources


def _own_variables(variables: Mapping[str, str | None]) -> dict[str, str | None]:
    own = {
        name: value
        for name, value in variables.items()
        if name.upper().startswith(PREFIX) and not _SERVICE_LINK.match(f"{name}={value}")
    }
    for name in own:
        _warn_if_stray(name.upper())
    return own


@functools.cache
def _warn_if_stray(variable: str) -> None:
    """Not an error: a later release's process may have passed it on."""
    name = variable.removeprefix(PREFIX).lower()
    if name in Settings.model_fields or name.startswith("test_"):
        return
    close = difflib.get_close_matches(name, Settings.model_fields, n=1)
    hint = f"Did you mean {PREFIX}{close[0].upper()}?" if close else "Unset it."
    logging.getLogger(__name__).warning("%s is no setting, and has no effect. %s", variable, hint)
