import json

import pytest

from modelyard.arena.battle_files import read_battles
from modelyard.documents import read_document
from modelyard.documents.calibration_data import read_calibration_data
from modelyard.documents.examples import read_examples
from modelyard.errors import PermanentError
from modelyard.services.scorer.conversations import read_deck

ROW = json.dumps({"messages": [{"role": "user", "content": "# Hi // there"}]})


@pytest.mark.parametrize("comment", ["# Held out, {for} now", "  // two\n//", f"#{ROW}"])
@pytest.mark.parametrize("name", ["rows.jsonl", "rows.txt"])
def test_a_comment_line_is_left_out_and_that_is_said(tmp_path, name, comment):
    (file := tmp_path / name).write_text(f"{comment}\n{ROW}\n{comment}\n\n{ROW}\n{comment}")
    examples, notes = read_examples(file)
    assert [each.messages[0]["content"] for each in examples] == ["# Hi // there"] * 2
    assert examples[0].line == comment.count("\n") + 2
    assert notes == ["Comments were left out, the first in line 1."]
    assert notes[0] in read_calibration_data(file)[1]
    assert len(read_deck(file).by_kind["other"]) == 2


def test_a_comment_line_among_battles_is_no_battle(tmp_path):
    battle = json.dumps({"model_a": "a", "model_b": "b", "winner": "tie"})
    (file := tmp_path / "battles.jsonl").write_text(f"# Exported\n{battle}\n// {battle}\n")
    assert read_battles(file) == {("a", "b", "tie"): 1}


@pytest.mark.parametrize(("name", "text"), [("a.jsonl", ROW), ("a.csv", "prompt\n# Hi // there")])
def test_a_markdown_fence_around_the_file_is_no_row(tmp_path, name, text):
    (file := tmp_path / name).write_text(f"\n```data\n{text}\n```\n")
    [example], _ = read_examples(file)
    assert (example.messages, example.line) == (json.loads(ROW)["messages"], 3 + text.count("\n"))


def test_a_comment_in_a_fenced_submission_is_named(tmp_path):
    (file := tmp_path / "a.json").write_text('```json\n{\n  // mine\n  "a": 1}\n```')
    with pytest.raises(PermanentError, match="JSON allows no comment, as in line 3"):
        read_document(file)
