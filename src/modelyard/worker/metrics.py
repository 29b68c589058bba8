"""Every Prometheus metric of a service."""

from prometheus_client import Counter, Gauge, Histogram

READY = Gauge("modelyard_ready", "1 while /readyz answers 200.", ["service_name"])
EVENTS = Counter(
    "modelyard_events",
    "Deliveries of events, by how they ended: done, again (later) or error.",
    ["subject", "outcome"],
)
BACKLOG = Gauge(
    "modelyard_backlog", "Events that no replica has finished with, by consumer.", ["consumer"]
)
JOBS = Gauge("modelyard_jobs", "Stages that this replica is working on.", ["stage"])
STAGE_SECONDS = Histogram(
    "modelyard_stage_seconds",
    "Attempts at a stage, by how they ended: done, failed, retrying, waiting or blocked.",
    ["stage", "outcome"],
    buckets=(0.1, 1, 5, 15, 30, 60, 120, 300, 600, 1200, 3600, 7200),
)
SETBACKS = Counter(
    "modelyard_setbacks", "Attempts that did not finish their stage, by cause.", ["stage", "code"]
)
CHORE_FAILING = Gauge("modelyard_chore_failing", "1 if the chore's last round failed.", ["chore"])
CHECK_FAILING = Gauge("modelyard_check_failing", "1 while a start-up check fails.", ["check"])
SLOTS = Gauge("modelyard_slots", "Slots for inference services: cap, held, waiting.", ["state"])
SERVICES = Gauge("modelyard_services", "Inference services: awake, asleep.", ["state"])
DEVICE_SECONDS = Counter(
    "modelyard_device_seconds", "What this replica has charged, by developer.", ["developer"]
)
SUBMISSION_DEVICE_SECONDS = Gauge(
    "modelyard_submission_device_seconds",
    "The whole cost so far of each submission that holds a device now.",
    ["submission_id"],
)
ORPHANS = Counter("modelyard_orphans_removed", "What the sweep has removed.", ["kind"])

_REPLY_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 180, 600)
MODEL_REQUESTS = Counter(
    "modelyard_model_requests",
    "What the gateway asked of each model, by how it ended: ok, refused, failed or abandoned.",
    ["model", "outcome"],
)
MODEL_SECONDS = Histogram(
    "modelyard_model_request_seconds",
    "The time to a whole reply, with any wait for the model to wake.",
    ["model"],
    buckets=_REPLY_SECONDS,
)
MODEL_FIRST_TOKEN_SECONDS = Histogram(
    "modelyard_model_first_token_seconds",
    "The time to the first token of a reply that the model streamed.",
    ["model"],
    buckets=_REPLY_SECONDS,
)
MODEL_TOKENS = Counter(
    "modelyard_model_tokens", "Tokens, by kind: prompt or completion.", ["model", "kind"]
)
