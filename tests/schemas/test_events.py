import json

import pytest

from modelyard.schemas import events
from modelyard.schemas.arena import Rating
from modelyard.schemas.events import parse_event
from modelyard.schemas.record import Record
from tests.records import deployed, pending

CHAIVERSE_FIELDS = """submission_id developer_uid best_of celo_rating display_name
    family_friendly_score formatter generation_params gpu_counts is_internal_developer
    language_model latencies max_input_tokens max_output_tokens model_architecture model_group
    model_name model_num_parameters model_repo model_size num_battles num_wins ranking_group status
    submission_type throughput_3p7s timestamp us_pacific_date win_ratio"""


def created(**fields):
    return parse_event(events.SubmissionCreated, json.dumps(fields).encode())


def test_a_repo_alone_is_a_whole_submission_even_after_a_byte_order_mark():
    event = parse_event(events.SubmissionCreated, b'\xef\xbb\xbf{"model_repo": "org/name@v2"}')
    assert event.submission.source == ("org/name", "v2")


def test_all_mistakes_are_reported_together_with_suggestions():
    with pytest.raises(ValueError, match="model_repo is missing") as raised:
        created(
            model_rep="org/name",
            temperature=0.5,
            formatter={"bot_template": "{bot}: {message}"},
            generation_params={"top_p": 3, "best_off": 2},
        )
    for part in (
        "model_rep is not a known key. Did you mean model_repo?",
        "Did you mean generation_params.temperature?",
        "formatter.bot_template has the unknown placeholder {bot}",
        "generation_params.top_p should be less than or equal to 1, not 3.",
        "Did you mean best_of?",
    ):
        assert part in str(raised.value)


def test_the_value_of_an_unknown_key_is_never_repeated():
    with pytest.raises(ValueError, match="my_token") as raised:
        created(model_repo="org/name", my_token="hf_secret")
    assert "hf_secret" not in str(raised.value)


def test_a_url_with_a_token_in_it_is_refused_without_repeating_it():
    with pytest.raises(ValueError, match="holds a user or a token") as raised:
        created(model_repo="https://me:hf_secret@huggingface.co/org/name")
    assert "hf_secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b"\xff\xfe\xfd", "not valid JSON"),
        (b"[" * 60_000, "not valid JSON"),
        (b'{"submission_id": "\\ud800"}', "not valid JSON"),
        (b"[]", "should be an object"),
        (b"{}", "submission_id is missing"),
        (b'{"submission_id": "a.>"}', "submission_id must be"),
        (b" " * 70_000, "the limit is 65,536"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_a_malformed_event_is_explained(body, cause):
    with pytest.raises(ValueError, match=cause):
        parse_event(events.SubmissionTeardown, body)


def test_a_services_event_may_carry_fields_from_a_later_version():
    body = {"submission_id": "a_v1", "generation": 1, "endpoint": "http://x", "novelty": 1}
    assert parse_event(events.ServiceReady, json.dumps(body).encode()).endpoint == "http://x"


def test_a_stored_submission_still_tells_defaults_from_choices():
    stored = pending(generation_params={"max_input_tokens": 1024}).model_dump_json()
    params = Record.model_validate_json(stored).submission.generation_params.resolved(light=True)
    assert (params.max_input_tokens, params.max_output_tokens) == (1024, 32)


def test_the_record_has_every_chaiverse_field_and_null_for_the_unmeasured():
    record = pending().as_json()
    assert set(CHAIVERSE_FIELDS.split()) <= set(record)
    for field in ("celo_rating", "family_friendly_score", "throughput_3p7s", "win_ratio", "stress"):
        assert record[field] is None


def test_derived_fields_follow_chaiverse():
    record = deployed(model_repo="ChaixMK1/trainer_bajem_2025-03-06-checkpoint-10")
    fields = record.model_dump() | {"timestamp": "2024-09-20T02:16:30+00:00"}
    fields["rating"] = Rating.model_construct(
        celo_rating=1248.1, celo_interval=(1242, 1254), num_battles=14711, num_wins=7355
    )
    fields["model"]["num_parameters"] = 12_772_070_400
    shown = Record(**fields).as_json()
    assert shown["model_group"] == "ChaixMK1/trainer_bajem_2"
    assert shown["model_size"] == "13B"
    assert shown["win_ratio"] == 0.4999660118278839
    assert shown["us_pacific_date"] == "2024-09-19"
