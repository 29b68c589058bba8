import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.schemas.ids import id_stem, is_submission_id, service_name

IDS = st.from_regex(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", fullmatch=True)


@pytest.mark.parametrize(
    ("repo", "stem"),
    [
        ("ChaiML/Virgo-Edit-v1-1e5", "chaiml-virgo-edit-v1-1e5"),
        ("zonemercy/Virgo-Edit-v1-1e5", "zonemercy-virgo-edit-v1-1e5"),
        ("ChaixMK1/trainer_bajem_2025-03-06-checkpoint-10", "chaixmk1-trainer-bajem-2_3089"),
    ],
)
def test_stems_are_chaiverses(repo, stem):
    assert id_stem(repo) == stem
    assert service_name(f"{stem}_v3") == f"{stem}_v3".replace("_", "-")


def test_a_folder_counts_by_its_own_name():
    assert id_stem("/home/me/runs/Checkpoint 500") == "checkpoint-500"


@given(st.text(min_size=1))
def test_any_name_gives_a_valid_id(name):
    assert is_submission_id(f"{id_stem(name)}_v12345")


@given(IDS, st.integers(30, 63), st.sampled_from(["", "-profiler"]))
def test_a_service_name_is_a_dns_label_that_fits(submission_id, length, suffix):
    name = service_name(submission_id, suffix=suffix, max_length=length)
    assert re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name)
    assert len(name) <= length


def test_ids_that_differ_only_in_case_or_separators_get_different_services():
    ids = ["a-b_v1", "a_b_v1", "a-b-v1", "A-b_v1", "x" * 24 + "_3089_v1", "x" * 24 + "-3089_v1"]
    assert len({service_name(each) for each in ids}) == len(ids)
