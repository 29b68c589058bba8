"""What a remake that fails means for its submission."""

import pytest

from modelyard.schemas import events
from modelyard.schemas.lifecycle import Refusal, advance
from modelyard.schemas.stages import ArtifactNeeded
from tests.records import ENDPOINT, after, deployed, failure

DAMAGED = events.ModelDamaged(generation=1, reason="A file is short.")
NEEDED = ArtifactNeeded(generation=1)


@pytest.mark.parametrize(
    "start",
    [events.ServiceLost(generation=1, endpoint=ENDPOINT), events.ServiceWanted(generation=1)],
)
def test_a_running_model_outlasts_a_failed_remake_until_it_must_load_its_weights(start):
    record = after(deployed(), DAMAGED, failure("remake"))
    assert (record.is_serving, record.is_settled, record.error.stage) == (True, True, "remake")
    record = after(record, start, DAMAGED)
    assert record.error is None
    assert after(record, failure("remake")).status == "failed"


def test_a_request_that_needs_a_damaged_file_fails_the_model_only_after_a_failed_remake():
    assert isinstance(advance(after(deployed(), DAMAGED), NEEDED), Refusal)
    record = after(deployed(), DAMAGED, failure("remake"), NEEDED)
    assert (record.status, record.stage, record.error.code) == ("failed", "release", "bad")
    assert isinstance(advance(record, NEEDED), Refusal)
