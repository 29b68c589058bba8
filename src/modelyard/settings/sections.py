"""What every section of the settings shares: defaults that differ on a cluster."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict


@dataclass(frozen=True)
class OnCluster:
    """Marks a field whose default is `default` where models are served in pods."""

    default: Any


class Section(BaseModel):
    """Related settings. A field's docstring is its line in the manual."""

    model_config = ConfigDict(use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True)
