"""Records at each point of their life, and the events that take them there."""

from modelyard.schemas import events
from modelyard.schemas.artifact import Fidelity, ModelFacts
from modelyard.schemas.lifecycle import admitted, advance
from modelyard.schemas.prompting import GenerationParams
from modelyard.schemas.record import Record
from modelyard.schemas.stress import StressCheck

ENDPOINT = "http://127.0.0.1:9"
REACHED_FROM = {
    "pending": {"failed", "inactive", "torndown"},
    "deployed": {"pending"},
    "failed": {"pending", "deployed"},
    "inactive": {"deployed"},
    "torndown": {"pending", "deployed", "failed", "inactive"},
}
FACTS = ModelFacts(
    architecture="LlamaForCausalLM",
    num_parameters=1000,
    context_length=2048,
    kv_bytes_per_token=512,
    has_chat_template=True,
)
ARTIFACT = events.Artifact(
    uri="file:///nowhere/abc-0",
    scheme="w8a8",
    bytes=1000,
    reused=False,
    digest="abc",
    key="abc-0",
    fidelity=Fidelity(),
)

NEMO = {
    "artifact": ARTIFACT.model_copy(update={"scheme": "fp8", "bytes": 13_600_000_000}),
    "model": FACTS.model_copy(
        update={"num_parameters": 12_250_000_000, "kv_bytes_per_token": 163_840}
    ),
}


def quantized(generation=1, **fields):
    usual = {
        "artifact": ARTIFACT,
        "model": FACTS,
        "model_revision": None,
        "formatter": None,
        "generation_params": GenerationParams(),
    }
    return events.ModelQuantized(generation=generation, **usual | fields)


def ready(generation=1, endpoint=ENDPOINT):
    return events.ServiceReady(generation=generation, endpoint=endpoint)


def checked(generation=1, endpoint=ENDPOINT):
    stress = StressCheck(passed=True, gate_seconds=4)
    return events.SubmissionDeployed(generation=generation, endpoint=endpoint, stress=stress)


def failure(stage, generation=1):
    return events.StageFailed(generation=generation, stage=stage, code="bad", message="It broke.")


def after(record, *changes):
    for change in changes:
        record = advance(record, change)
        assert isinstance(record, Record), record
    return record


def pending(submission_id="org-model_v1", **fields):
    event = events.SubmissionCreated(**{"model_repo": "org/model", "sequence": 0} | fields)
    return admitted(event, submission_id, f"key-{submission_id}", light=False)


def deployed(submission_id="org-model_v1", **fields):
    return after(pending(submission_id, **fields), quantized(), ready(), checked())
