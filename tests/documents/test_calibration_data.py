"""A file of conversations or text, read as calibration data."""

import json

import pytest

from modelyard.documents.calibration_data import read_calibration_data
from modelyard.errors import PermanentError
from modelyard.schemas.calibration import MOST_DATA_BYTES

PROSE = "It rained, and text ran.\n\nThen it stopped."


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.jsonl", encoding="utf-8"):
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        (tmp_path / name).write_bytes(text.encode(encoding))
        data, notes = read_calibration_data(tmp_path / name)
        return data, notes[1:]

    return read


@pytest.mark.parametrize(
    ("content", "name", "encoding"),
    [
        (PROSE, "a.txt", "utf-8"),
        (PROSE.replace("\n", "\r\n") + "\r\n", "a.MD", "utf-16"),
        ([{"Text": PROSE}, {"text": ""}, {"text": None}], "a.jsonl", "utf-8-sig"),
        (f'text\n"{PROSE}"\n', "a.csv", "utf-8"),
    ],
)
def test_prose_and_a_text_column_are_text_and_not_prompts(read, content, name, encoding):
    data, notes = read(content, name, encoding)
    assert (data.texts, data.conversations, notes) == ([PROSE], [], [])


def test_what_compare_reads_is_a_conversation_even_beside_a_text_column(read):
    alpaca = {"instruction": "Add", "input": "1 2", "output": "3", "text": "### Response: 3"}
    history = [{"sender": "user", "message": "Hi"}]
    chaiverse = {"memory": "A cat.", "prompt": "Home.", "bot_name": "Tom", "chat_history": history}
    data, notes = read([alpaca, chaiverse, {"text": "Prose.", "url": "x"}])
    said = {tuple((m["role"], m["content"]) for m in c.messages) for c in data.conversations}
    assert said == {
        (("user", "Add\n\n1 2"), ("assistant", "3")),
        (("system", "A cat.\nHome."), ("user", "Hi")),
    }
    assert data.texts == ["Prose."]
    assert notes == ["Not used (line 1): `text`.", "Not used (line 3): `url`."]


@pytest.mark.parametrize("text", [" ".join(map(str, range(5000))), "".join(map(str, range(5000)))])
def test_a_long_text_is_split_and_loses_nothing(read, text):
    data, _ = read(text, "book.txt")
    assert max(map(len, data.texts)) <= 4000
    assert "".join(sorted(data.texts, key=text.index)).replace(" ", "") == text.replace(" ", "")


def test_a_large_file_gives_one_sample_of_all_of_it_in_any_order(read):
    rows = [{"text": f"{number} " + "é" * 1000} for number in range(1000)]
    data, notes = read(rows + rows[:3])
    assert 0.99 * MOST_DATA_BYTES < len(data.model_dump_json().encode()) <= MOST_DATA_BYTES
    assert {int(text.split()[0]) // 100 for text in data.texts} == set(range(10))
    assert notes[0].startswith(f"Drew {len(data.texts)} of 1,000 rows")
    assert notes[1] == "Left out 3 of 1,003 rows, as repeats."
    assert read(rows[::-1])[0].digest == data.digest


def test_a_cut_conversation_and_templated_text_are_said(read):
    data, notes = read([{"prompt": "a" * 20_000, "completion": "b"}, {"text": "[INST] Hi"}])
    assert data.conversations[0].messages == [{"role": "user", "content": "a" * 16_000}]
    assert "first 16,000 characters of a conversation are used (line 1)" in notes[0]
    assert "chat template, and is taken as plain text all the same (line 2)" in notes[1]


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (" \n", "a.txt", "it holds no text"),
        ([{"text": "a"}, {"text": {"b": 1}}], "a.jsonl", "in line 2, `text` should be a text"),
        ([{"text": "\ud83d"}], "a.jsonl", "in line 1, its text has half of a character"),
        ([{"body": "a"}], "a.jsonl", "or `text`, and this one has `body`"),
        ("body\na\n", "a.csv", "or `text`"),
        ("PAR1", "a.parquet", "Save it as one of those"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_with_its_line(read, content, name, cause):
    with pytest.raises(PermanentError, match=f"Cannot read .*{name}: .*{cause}"):
        read(content, name)
