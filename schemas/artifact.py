"""An artifact's manifest, and what the quantizer learns about the model in it."""

from operator import not_
from typing import Literal

from pydantic import BaseModel, Field

from modelyard.schemas.calibration import Calibrated

Scheme = Literal["w8a8", "fp8", "w4a16", "none"]

MANIFEST_NAME = "modelyard-manifest.json"
ARTIFACT_FORMAT_VERSION = 1


class ModelFacts(BaseModel, frozen=True):
    """What later stages need to know about a model without opening its weights."""

    architecture: str
    num_parameters: int
    context_length: int | None
    kv_bytes_per_token: int | None
    has_chat_template: bool
    tensor_parallel_sizes: tuple[int, ...] | None = None
    """The ascending numbers of GPUs over which vLLM can split the artifact. None if unknown."""
    has_tower: bool = Field(default=False, exclude_if=not_)
    """Whether the artifact also holds a part that sees or hears, which no server is to load."""


class Fidelity(BaseModel, frozen=True):
    """How far the quantized model is from the original."""

    mean_relative_error: float | None = None
    worst_relative_error: float | None = None
    worst_tensor: str | None = None
    kl: float | None = None
    top1_agreement: float | None = None


class StoredFile(BaseModel, frozen=True):
    bytes: int
    hash: str
    """As `algorithm:hex`."""


class Manifest(BaseModel, frozen=True):
    """Written last, so an artifact is finished exactly when it has one."""

    format_version: int = ARTIFACT_FORMAT_VERSION
    digest: str
    scheme: str
    model: ModelFacts
    files: dict[str, StoredFile]
    fidelity: Fidelity
    relative_errors: dict[str, float] = {}
    """Of each quantized tensor, on a sample of its rows."""
    notes: list[str] = []
    """What the submitter might not expect, such as layers that were left unquantized."""
    devices: dict[str, str] = {}
    """`cpu` or `cuda`, for each of `merge`, `round` and `verify` that was done."""
    base_model: str | None = Field(default=None, exclude_if=not_)
    """A LoRA's base, as `id@commit`. Only an attached adapter's manifest may name a folder."""
    calibration: Calibrated | None = Field(default=None, exclude_if=not_)

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in self.files.values())
