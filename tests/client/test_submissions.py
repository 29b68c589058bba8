import json
from pathlib import Path

import pytest

from modelyard import GenerationParams, ModelyardError
from modelyard.client.submissions import make_resubmission, make_submission

FIELDS = {
    "model_repo": "org/name",
    "revision": "1e50",
    "formatter": {"bot_template": "Zoë: {message}\n"},
    "generation_params": {"temperature": 0.7, "stopping_words": ["No", "\n"]},
}
TEXTS = {
    "a.json": json.dumps(FIELDS, indent=2, ensure_ascii=False),
    "a.YML": """Model-Repo: org/name
revision: 1e50
formatter:
  bot_template: |
    Zoë: {message}
generationParams: {Temperature: 0.7, stopping_words: [No, "\\n"]}
""",
    "a.toml": '''model_repo = "org/name"
revision = "1e50"
formatter.bot_template = """
Zoë: {message}
"""
[generation_params]
temperature = 0.7
stopping_words = ["No", "\\n"]
''',
}
ALIASES = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{b}: &{b} [{', '.join([f'*{a}'] * 9)}]\n"
    for a, b in zip("abcdefghi", "bcdefghij", strict=True)
)


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(TEXTS[name], encoding=encoding, newline=newline)
    assert make_submission(tmp_path / name, {}) == make_submission(FIELDS, {})


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", '{"model_repo": "a/b",\n}', "line 2"),
        ("a.json", '{"model_repo": "a/b", "model_repo": "a/c"}', "model_repo is given twice"),
        ("a.yaml", "model_repo: a/b\nmodel_repo: a/c\n", "model_repo is given twice"),
        ("a.yaml", "model_repo: a/b\n\tscheme: fp8\n", "line 2"),
        ("a.yaml", "", "should hold keys and values"),
        ("a.yaml", "a: !!python/name:os.system", "could not determine a constructor"),
        ("a.yaml", ALIASES, "more than 10,000 values"),
        ("a.yaml", "a: &a [*a]", "nested too deeply"),
        ("a.yaml", "a: " + "[" * 900, "nested too deeply"),
        ("a.toml", "model_repo = a/b", "line 1"),
        ("a.toml", "#" * 300_000, "larger than 256 KiB"),
        ("model.safetensors", "", "Give the folder"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(ModelyardError, match=cause):
        make_submission(str(tmp_path / name), {})


def test_the_example_file_is_a_valid_submission():
    example = Path(__file__).parents[2] / "examples" / "submission.yaml"
    assert make_submission(example, {}).formatter.truncate_by_message is True


def test_a_missing_file_is_not_taken_for_a_repo():
    with pytest.raises(ModelyardError, match="No such file"):
        make_submission("mine/absent.yaml", {})


def test_a_relative_folder_is_taken_from_where_it_was_written(tmp_path, monkeypatch):
    (tmp_path / "runs" / "last").mkdir(parents=True)
    (tmp_path / "runs" / "a.yaml").write_text("model_repo: last")
    monkeypatch.chdir(tmp_path)
    for model in ("runs/last", "./runs/last/", "runs/a.yaml"):
        assert make_submission(model, {}).model_repo == str(tmp_path / "runs" / "last")


def test_a_resubmission_changes_only_what_is_named():
    earlier = make_submission(FIELDS, {"submission_id": "mine"})
    again = make_resubmission(earlier, {"generation_params": GenerationParams(top_k=5)})
    assert again.submission_id is None
    assert (again.formatter, again.revision) == (earlier.formatter, "1e50")
    assert again.generation_params.model_dump(exclude_unset=True) == {
        **FIELDS["generation_params"],
        "top_k": 5,
    }
