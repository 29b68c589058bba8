"""What `modelyard export` has written."""

from pathlib import Path

from pydantic import BaseModel


class Exported(BaseModel, frozen=True):
    submission_id: str
    path: Path
    scheme: str
    calibrated: bool = False
    files: dict[str, int]
    """The size of each, by name."""
    comparison_id: str | None
    """The comparison whose figures are on the model card."""
    notes: list[str]
    """Where the folder differs from what was served."""
