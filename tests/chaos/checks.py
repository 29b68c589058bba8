"""What can be judged at once, from an answer or from a record's revisions."""

from tests.chaos.stack import MAX_ATTEMPTS
from tests.chaos.verdict import LATER_FIELD, LATER_STAGE, Rule
from tests.records import REACHED_FROM

TYPO = "temprature"
_PERMANENT = "unsafe_pickle"
_LOST = ("upload_gone", "upload_incomplete")
_LOSS_SLACK = 0.03


def of_revision(revisions, asked, records, weights):
    """Each rule, with what the latest revision has against it."""
    after, before = revisions[-1], revisions[-2] if revisions[1:] else None
    record, name = after.record, after.record.submission_id
    yield Rule.TWICE_IS_ONCE, illegal_change(before and before.record, record)
    if before is None:
        twins = [r.submission_id for r in records if r.model_name == record.model_name]
        yield Rule.TWICE_IS_ONCE, [f"{record.model_name} was admitted twice"] * (len(twins) > 1)
    if asked is None:
        yield Rule.NOTHING_DROPPED, [f"{name} was admitted without its field {TYPO}"]
        return
    yield Rule.NOTHING_DROPPED, dropped(record, asked.fields, asked.folder not in weights.bases)
    yield Rule.ERRORS, misjudged_errors(record, is_sound=asked.folder != weights.pickled)
    if record.submission.upload_id and record.generation == 1:
        is_lost = record.error and record.error.code in _LOST
        yield Rule.NOTHING_LOST, [f"the upload of {name} is lost"] if is_lost else []
    if before and (later_parts(before.stored) or before.record.run_of(LATER_STAGE)):
        yield Rule.OLD_AND_NEW, forgotten(before, after)


def illegal_change(before, after):
    name = after.submission_id
    if before is None:
        return [f"{name} began as {after.status}"] * (after.status != "pending")
    redeployed = after.status == "pending" != before.status
    legal = after.status == before.status or before.status in REACHED_FROM[after.status]
    if legal and after.generation == before.generation + redeployed:
        return []
    return [f"{name} went from {_state(before)} to {_state(after)}"]


def dropped(record, fields, is_lora):
    name = record.submission_id
    for field, value in fields["generation_params"].items():
        if getattr(record.generation_params, field) != value:
            yield f"{name} asked for a {field} of {value}, and has another"
    if fields.get("alone") and record.service and record.service.shared_with:
        yield f"{name} asked to be alone, and shares its service"
    if is_lora and record.artifact and not (record.adapter and record.adapter.why):
        yield f"{name} does not say what became of its adapter"
    if "profile" not in fields.get("evaluations", ["profile"]) and record.run_of("profile"):
        yield f"{name} asked for no profile, and got one"


def misjudged_errors(record, *, is_sound):
    """A fault passes, so a sound model fails only when its attempts are spent, or under load."""
    for run in record.stages:
        about = f"{run.name} of {record.submission_id}"
        if run.code == "internal_error":
            yield f"{about} met an error of no kind: {run.note}"
        elif run.code == _PERMANENT and run.is_open:
            yield f"{about} is tried again after a permanent error"
        elif run.state == "failed" and is_sound and run.attempts < MAX_ATTEMPTS:
            is_gone = run.code in _LOST and record.generation > 1  # it went with the teardown
            is_foreseen = run.code == "disk_full"  # a model that cannot fit is refused at once
            if not (is_gone or is_foreseen or run.name in ("check", "profile", "score")):
                yield f"{about} failed for good on a passing fault: {run.code}: {run.note}"


def later_parts(stored):
    parts = {"": stored, "ledger.": stored["ledger"], "submission.": stored["submission"]}
    return {at + key for at, part in parts.items() for key in part if key.startswith(LATER_FIELD)}


def forgotten(before, after):
    name = after.record.submission_id
    if lost := later_parts(before.stored) - later_parts(after.stored):
        yield f"{name} has lost a later release's fields: {sorted(lost)}"
    was, run = (each.record.run_of(LATER_STAGE) for each in (before, after))
    is_redeployed = after.record.generation > before.record.generation
    if was and not is_redeployed and (run is None or run.state not in ("queued", "cancelled")):
        yield f"{name} has had a later release's stage meddled with: {run}"


def wrong_weights(weights, folder, name, answer):
    text = answer["choices"][0]["text"]
    if (text, answer["model"]) == (weights.answers[folder], name):
        return []
    whose = next((each for each, its in weights.answers.items() if its == text), "no model")
    return [f"{name} of {folder} was answered as {answer['model']} by {whose}"]


def control_ids(weights, plain, with_markup):
    first, second = ([t for t in ids if t in weights.control_ids] for ids in (plain, with_markup))
    return [f"a message's text became control ids: {second} for {first}"] * (first != second)


def rows_left_out(comparison, ids):
    name = comparison.comparison_id
    if sorted(row.submission_id for row in comparison.rows) != sorted(ids):
        yield f"{name} has other candidates than {ids}"
    for row in comparison.rows:
        if comparison.status == "done" and row.loss is None and row.error is None:
            yield f"{name} says nothing of {row.submission_id}"


def unequal_losses(losses):
    """`losses` has what each submission was given, by its weights and the data."""
    for (folder, topic), given in losses.items():
        if max(given.values()) - min(given.values()) > _LOSS_SLACK:
            yield f"{folder} has several losses on {topic}: {given}"


def _state(record):
    return f"{record.status} in generation {record.generation}"
