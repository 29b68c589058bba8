import pytest

from modelyard import Submission
from modelyard.schemas.sweep import Sweep, name_outside_its_sweep, swept


def members(values, **fields):
    return Sweep(Submission(**{"model_repo": "org/model"} | fields), swept(values)).members()


def test_values_multiply_and_each_name_tells_its_own():
    made = members({"temperature": [0.7, 1.0], "min_p": [0, 0.05]}, generation_params={"top_k": 5})
    assert {m.model_name: m.model_dump()["generation_params"] for m in made} == {
        f"model [temperature={t}, min_p={p}]": {"top_k": 5, "temperature": t, "min_p": p}
        for t in (0.7, 1.0)
        for p in (0, 0.05)
    }
    assert len({member.sweep_id for member in made}) == 1
    assert members({"top_k": [1]})[0].sweep_id != members({"top_k": [1]})[0].sweep_id


def test_a_given_id_and_name_are_stems():
    made = members({"scheme": ["fp8", "w4a16"]}, submission_id="try", model_name="Mine")
    assert [(m.submission_id, m.sweep_id, m.model_name, m.scheme) for m in made] == [
        ("try-1", "sweep-try", "Mine [scheme=fp8]", "fp8"),
        ("try-2", "sweep-try", "Mine [scheme=w4a16]", "w4a16"),
    ]
    assert name_outside_its_sweep(made[0]) == "Mine"
    assert name_outside_its_sweep(members({"top_k": [1]})[0]) is None


def test_a_key_may_stand_alone_dotted_or_nested():
    ways = {"top_k": [1]}, {"generation_params.top_k": [1]}, {"generation_params": {"top_k": [1]}}
    assert [swept(each) for each in ways] == [{"generation_params.top_k": [1]}] * 3


@pytest.mark.parametrize("name", [None, "n" * 200])
def test_long_values_and_long_names_still_give_different_names(name):
    templates = [f"{'x' * 300}{number}{{message}}" for number in range(8)]
    made = members({"bot_template": templates, "top_k": range(8)}, model_name=name)
    assert len({member.model_name for member in made}) == 64
    assert made[-1].formatter.bot_template == templates[-1]


@pytest.mark.parametrize(
    ("values", "fields", "cause"),
    [
        ({"top_k": range(13), "best_of": range(1, 6)}, {}, "65 submissions, and the limit is 64"),
        ({"top_k": range(10**12)}, {}, "limit is 64"),
        ({"top_p": [0.5, 3], "scheme": ["int3"]}, {}, "top_p should be less .* scheme"),
        ({"temperature": [1, "1.0"]}, {}, "temperature has the value 1.0 twice"),
        ({"temprature": [1]}, {}, "Did you mean temperature?"),
        ({"temperature": 0.7}, {}, "should have a list"),
        ({"temperature": []}, {}, "should have a list"),
        ({}, {}, "It has no keys"),
        (["temperature"], {}, "should be a table"),
        ({"model_repo": ["a/b"]}, {}, "model_repo cannot be swept"),
        ({"top_k": [1], "generation_params.top_k": [2]}, {}, "top_k is swept twice"),
        ({"top_k": [1]}, {"generation_params": {"top_k": 2}}, "both swept and set"),
        ({"revision": ["a"]}, {"model_repo": "/models/mine"}, "has no revisions"),
        ({"top_k": [1]}, {"submission_id": "x" * 60}, "submission_id is too long"),
        ({"top_k": [1]}, {"sweep_id": "sweep-mine"}, "set by the sweep"),
    ],
)
def test_a_mistake_is_named(values, fields, cause):
    with pytest.raises(ValueError, match=cause):
        members(values, **fields)
