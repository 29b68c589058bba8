"""What a fine-tuner asks for."""

from operator import not_
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from modelyard.schemas.artifact import Scheme
from modelyard.schemas.calibration import wants_calibration, why_not_calibrated
from modelyard.schemas.ids import SubmissionId, id_stem
from modelyard.schemas.prompting import Formatter, GenerationParams, Preset
from modelyard.schemas.source import is_folder, parse_model
from modelyard.schemas.stages import Evaluation
from modelyard.schemas.upload import is_upload, parse_upload

MODEL_FIELDS = ("model_repo", "reward_repo", "base_model")
"""Each names a repo or a folder."""
LAST_STEP = 10**12

_Label = Annotated[
    str,
    StringConstraints(strip_whitespace=True, min_length=1, max_length=200),
]
_Model = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1024)]
_AnyCase = BeforeValidator(lambda text: text.strip().lower() if isinstance(text, str) else text)


class Training(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """Where in a training run a checkpoint was saved."""

    run: _Label
    step: int | None = Field(default=None, ge=0, le=LAST_STEP)
    eval_loss: float | None = None


class Submission(BaseModel):
    """A model and how to chat with it. Only `model_repo` is required."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model_repo: _Model = Field(description="A Hub id or URL, `id@revision`, or a folder's path.")
    revision: _Label | None = None
    """A branch, tag or commit. It is pinned to a commit, which a redeploy keeps."""
    submission_id: SubmissionId | None = None
    """Up to 64 letters, digits, `-` and `_`, used once. Left out, made from the model's name."""
    model_name: _Label | None = None
    """What the leaderboard shows."""
    developer_uid: _Label | None = None
    scheme: Annotated[Scheme, _AnyCase] | None = None
    """Left out, `fp8` where the serving GPU has it, and else `w8a8`."""
    formatter: Formatter | None = None
    """Left out, the model's own chat template, or with none the Pygmalion format."""
    generation_params: GenerationParams = GenerationParams()
    reward_repo: _Model | None = None
    """The reward model that picks the best sample. Left out, the installation's."""
    reward_formatter: Formatter | None = None
    ranking_group: _Label = "single"
    """Models battle only within a group."""
    # 0.1.0 refuses a field that it does not know, so these are written only where they are used.
    adapter: Annotated[Literal["auto", "merge", "attach"], _AnyCase] = Field(
        default="auto",
        exclude_if=lambda way: way == "auto",
        description="Whether a LoRA is merged, or served on its shared base.",
    )
    base_model: _Model | None = Field(
        default=None,
        exclude_if=not_,
        description="For a LoRA: the base to use in place of the one that it names.",
    )
    preset: Annotated[Preset, _AnyCase] = Field(
        default="chaiverse",
        exclude_if=lambda preset: preset == "chaiverse",
        description="Which defaults fill the generation parameters that are left out.",
    )
    calibrate: bool | None = Field(
        default=None,
        exclude_if=lambda asked: asked is None,
        description="Round w4a16 or w8a8 by what the model computes. Left out, the operator's way.",
    )
    calibration_data: _Model | None = Field(
        default=None,
        exclude_if=not_,
        description="The digest of your own text to calibrate on. A client takes a file for it.",
    )
    alone: bool = Field(default=False, exclude_if=not_, description="Share no inference service.")
    sweep_id: SubmissionId | None = Field(
        default=None, exclude_if=not_, description="Set by the sweep it is of."
    )
    training: Training | None = Field(
        default=None, exclude_if=not_, description="Set for a checkpoint of a run's folder."
    )
    stamp: _Label | None = Field(
        default=None,
        exclude_if=not_,
        description="Set for a candidate's folder. It changes when the files do.",
    )
    resubmits: SubmissionId | None = Field(
        default=None,
        exclude_if=not_,
        description="The submission whose artifact is used if the folder is gone.",
    )
    evaluations: tuple[Evaluation, ...] | None = Field(
        default=None,
        exclude_if=lambda names: names is None,
        description="Which of the installation's evaluations to run. Left out, all of them.",
    )

    @property
    def source(self) -> tuple[str, str | None]:
        """The repo or folder, and the revision, wherever that was given. Or an upload and id."""
        if is_upload(self.model_repo):
            return parse_upload(self.model_repo)
        repo, revision = parse_model(self.model_repo)
        return repo, self.revision or revision

    @property
    def upload_id(self) -> str | None:
        return self.source[1] if is_upload(self.model_repo) else None

    @property
    def calibrates(self) -> bool | None:
        return wants_calibration(self.calibrate, self.calibration_data)

    @property
    def id_stem(self) -> str:
        """What comes before the version, in an id that is not chosen."""
        run, step = (self.training.run, self.training.step) if self.training else (None, None)
        return id_stem(self.source[0], run, step)

    @field_validator(*MODEL_FIELDS)
    @classmethod
    def _names_a_model(cls, text: str | None, info: ValidationInfo) -> str | None:
        if text is not None:
            uploaded = info.field_name == "model_repo" and is_upload(text)
            (parse_upload if uploaded else parse_model)(text)
        return text

    @field_validator("revision")
    @classmethod
    def _is_of_a_repo(cls, revision: str | None, info: ValidationInfo) -> str | None:
        if revision and is_upload(info.data.get("model_repo", "")):
            raise ValueError("is for a repo on the Hub, and an upload has none. Leave it out")
        return revision

    @field_validator("resubmits")
    @classmethod
    def _is_of_a_folder(cls, earlier: str | None, info: ValidationInfo) -> str | None:
        if earlier and not is_folder(info.data.get("model_repo", "/")):
            raise ValueError("is for a folder that is gone, and the model is none. Leave it out")
        return earlier

    @model_validator(mode="after")
    def _can_be_calibrated(self) -> Self:
        if self.calibrates and self.scheme and (refusal := why_not_calibrated(self.scheme)):
            raise ValueError(refusal)
        return self

    @field_validator("generation_params", mode="before")
    @classmethod
    def _null_is_default(cls, params: Any) -> Any:
        return {} if params is None else params

    @field_serializer("generation_params")
    def _only_what_was_set(self, params: GenerationParams) -> dict[str, Any]:
        # Defaults may shrink to fit machine and model; a submitter's own values may not.
        return params.model_dump(exclude_unset=True)
