import csv
import json

import pytest

from modelyard.arena.battle_files import read_battles, respelled, respellings
from modelyard.arena.export import CSV_HEADER, csv_line, json_line
from modelyard.errors import PermanentError
from tests.arena.standing import vote

ROWS = [("é", "b", "model_a"), ("é", "b", "model_a"), ("b", "c", "model_b"), ("c", "é", "tie")]
EXPECTED = {ROWS[0]: 2, ROWS[2]: 1, ROWS[3]: 1}
HEADER = "model_a,model_b,winner\n"
CSV = HEADER + "".join(",".join(row) + "\n" for row in ROWS)
OBJECTS = [dict(zip(HEADER.strip().split(","), row, strict=True)) for row in ROWS]
JSONL = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in OBJECTS)
ONE_HOT = "id,model_a,model_b,winner_model_a,winner_model_b,winner_tie\n"

SAVED = {
    "clean": CSV,
    "bom": CSV.encode("utf-8-sig"),
    "utf-16 with tabs": CSV.replace(",", "\t").encode("utf-16"),
    "utf-16 with no mark": JSONL.encode("utf-16-le"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "semicolons and spaces": "sep=;\n" + CSV.replace(",", " ; "),
    "letter case": CSV.replace("model_", "Model ")
    .replace("winner", "WINNER")
    .replace("tie", "Tie"),
    "title and blank rows": "[draft] Battles\n\n" + CSV + ",,\n\n",
    "joined files": CSV.replace("c,é", HEADER + "c,é"),
    "both bad": CSV.replace("tie", "tie (bothbad)"),
    "both_bad": JSONL.replace("tie", "both_bad"),
    "winners by name": HEADER + "é,b,é\né,b,A\nb,c,c\nc,é,draw\n",
    "long extra column": "chat," + CSV.replace("\n", '\n"' + "a,\n" * 50_000 + '",', 4),
    "other encoding elsewhere": CSV.encode().replace(b"\n", b",caf\xe9\n"),
    "one-hot": ONE_HOT + "1,é,b,1,0,0\n2,é,b,TRUE,FALSE,FALSE\n3,b,c,0.0,1.0,0.0\n4,c,é,0,0,1\n",
    "json lines": "\n" + JSONL.replace("\n", "\r\n\n"),
    "json keys": JSONL.replace('"model_a":', '"modelA":', 2),
    "half a surrogate elsewhere": JSONL.replace("}", ', "chat": "\\ud83d"}'),
    "json array": json.dumps(OBJECTS, indent=2).encode("utf-8-sig"),
    "json array on one line": json.dumps(OBJECTS),
}

MISTAKES = {
    "line 6 has the winner 'c'": CSV + "a,b,c\n",
    "line 2 has no winner": HEADER + "a,b,\n",
    "line 2 has no name in model_b": HEADER + "a, ,tie\n",
    "line 4 has 2 of the header's 3 cells": HEADER + '"a\na",b,tie\na,b\n',
    "line 2 is not valid CSV": HEADER + '"a,b,tie\na,b,tie\n',
    "line 1 has winner twice": "model_a,model_b,winner,Winner\n",
    "line 2 is not UTF-8": CSV.encode("cp1252"),
    "line 2 should have one 1": ONE_HOT + "1,a,b,1,1,0\n",
    "line 5 is not valid JSON": JSONL + '{"model_a": "a"\n',
    "line 5 should be an object with model_a": JSONL + '{"model_a": "a"}\n',
    "line 1 has no name in model_a": '{"model_a": null, "model_b": "b", "winner": "tie"}',
    "line 1 has a list or an object": '{"model_a": [], "model_b": "b", "winner": "tie"}',
    "line 17 has the winner 'nobody'": json.dumps(OBJECTS, indent=2).replace("tie", "nobody"),
    "line 21 is not valid JSON": json.dumps(OBJECTS, indent=2)[:-2],
    "line 2 is not valid JSON": json.dumps(OBJECTS) + "\n" + json.dumps(OBJECTS),
    "no header with the columns model_a, model_b and winner": "left,right,won\na,b,a\n",
    "it is empty": "",
    "a Parquet file": b"PAR1\x00",
    "its text is damaged": CSV.encode("utf-16")[:-1],
    "nested too deeply": "[" * 100_000,
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "battles"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_battles(path)

    return read


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(read, form):
    assert read(SAVED[form]) == EXPECTED


@pytest.mark.parametrize("complaint", MISTAKES)
def test_a_mistake_is_named_with_its_line(read, complaint):
    with pytest.raises(PermanentError, match=f"Cannot read .*battles: .*{complaint}"):
        read(MISTAKES[complaint])


def test_a_winner_that_is_a_models_name_is_that_model_and_not_a_side(read):
    assert read(HEADER + "B,A,A\n") == {("B", "A", "model_b"): 1}


def test_spellings_of_one_name_are_one_model_unless_they_have_met(read):
    battles = read(HEADER + "é,x,tie\n" * 2 + "E\u0301,x,tie\nx,X,tie\n")
    merged = respelled(battles, respellings(battles))
    assert merged == {("é", "x", "tie"): 3, ("x", "X", "tie"): 1}


def test_an_export_reads_back(read):
    votes = [vote(*row, voter='=1,"\r\n') for row in ROWS]
    assert read(CSV_HEADER + "".join(map(csv_line, votes))) == EXPECTED
    assert read("".join(map(json_line, votes))) == EXPECTED


@pytest.mark.parametrize("formula", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t1", "\r1"])
def test_a_formula_in_an_export_stays_text(formula):
    cast = vote("a", "b", voter=formula, ranking_group=formula)
    assert next(csv.reader([csv_line(cast)]))[-2:] == [f"'{formula}"] * 2
    assert json.loads(json_line(cast))["voter"] == formula
