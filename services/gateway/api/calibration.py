"""Takes a developer's calibration data, which is too large to travel in a submission."""

from pydantic import BaseModel, Field

from modelyard.errors import PermanentError
from modelyard.schemas.calibration import CalibrationData
from modelyard.schemas.submission import Submission
from modelyard.services.gateway.calls import Call
from modelyard.state.calibration_data import KeptData


class Whose(BaseModel):
    developer_uid: str | None = Field(
        None, max_length=200, description="For an admin: that of the submissions that will use it."
    )


class DataDigest(BaseModel):
    calibration_data: str = Field(description="What a submission names it by.")


async def keep(call: Call, body: CalibrationData, query: Whose) -> DataDigest:
    """Keep conversations or texts for the caller's submissions to be calibrated on."""
    if call.developer is not None and query.developer_uid not in (None, call.developer):
        message = f"This key submits as {call.developer}. Leave developer_uid out."
        raise PermanentError("forbidden", message)
    kept = await KeptData.open(call.gateway.state.link, call.developer or query.developer_uid)
    return DataDigest(calibration_data=await kept.keep(body))


async def require_data(call: Call, submission: Submission) -> None:
    if submission.calibration_data and submission.calibrates:
        kept = await KeptData.open(call.gateway.state.link, submission.developer_uid)
        await kept.use(submission.calibration_data)
