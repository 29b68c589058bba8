"""When an earlier submission's artifact can stand in for a folder that is gone."""

from modelyard.schemas.record import Record
from modelyard.schemas.submission import Submission


def why_folder_is_needed(asked: Submission, earlier: Record | None) -> str | None:
    """A message for the submitter, unless `earlier`'s artifact is what `asked` would make."""
    gone = f"{asked.model_repo} no longer exists"
    if earlier is None or earlier.submission.model_repo != asked.model_repo:
        return f"{gone}, and {asked.resubmits} is no submission of it. Give the model's folder."
    name, had = earlier.submission_id, earlier.submission
    if earlier.artifact is None:
        return f"{gone}, and {name} has no artifact to use in its place. Put the folder back."
    ways = {"auto", had.adapter, "attach" if earlier.attached else "merge"}
    same = {
        "scheme": asked.scheme in (had.scheme, earlier.weights.scheme),
        "calibrate": asked.calibrates in (had.calibrates, bool(earlier.weights.calibration)),
        "calibration_data": asked.calibration_data == had.calibration_data,
        "adapter": asked.adapter in ways,
        "base_model": asked.base_model == had.base_model,
        "revision": asked.revision == had.revision,
    }
    if field := next((field for field, is_same in same.items() if not is_same), None):
        return (
            f"{gone}, and another {field} cannot be made from the artifact of {name}. Leave "
            f"{field} as it was, or put the folder back."
        )
    return None
