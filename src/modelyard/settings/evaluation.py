"""Settings of the profile, the family-friendly score and best-of rewards."""

from modelyard.schemas.stages import Evaluation
from modelyard.settings.sections import Section


class EvaluationSettings(Section):
    evaluations: tuple[Evaluation, ...] = ()
    """What is measured after a model is deployed."""
