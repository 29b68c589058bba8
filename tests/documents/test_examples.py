import csv
import io
import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelyard.documents import examples
from modelyard.documents.examples import read_examples
from modelyard.errors import PermanentError
from modelyard.schemas.comparison import ComparisonRequest

ASKED, REPLY = 'Where is the café, "Zoë"?', "Down the road;\nturn left."


def said(role, content, **more):
    return {"role": role, "content": content, **more}


USER, ASSISTANT, SYSTEM = said("user", ASKED), said("assistant", REPLY), said("system", "Be brief.")
PAIR = [USER, ASSISTANT]
PLAIN = {"prompt": ASKED, "completion": REPLY}
SHAREGPT = [{"from": "human", "value": ASKED}, {"from": "gpt", "value": REPLY}]
TOOL = {"name": "find", "parameters": {"type": "object"}}
CALL = {"name": "find", "arguments": {"what": "café"}}


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(*rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(data, name="data.jsonl"):
        (file := tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_examples(file)

    return read


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"messages": [SYSTEM, *PAIR]}, [SYSTEM, *PAIR]),
        ({"Messages": [{"Role": " User", "Content": ASKED}]}, [USER]),
        ({"messages": [said("user", [{"type": "text", "text": ASKED}]), ASSISTANT]}, PAIR),
        ({"messages": [*PAIR, USER]}, [*PAIR, USER]),
        ({"messages": [USER], "completion": REPLY}, PAIR),
        ({"messages": [USER, said("assistant", " ")]}, [USER]),
        ({"messages": json.dumps(PAIR)}, PAIR),
        (PAIR, PAIR),
        ({"conversations": SHAREGPT, "system": "Be brief."}, [SYSTEM, *PAIR]),
        ({"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1]}, PAIR),
        ({"conversations": [ASKED, REPLY]}, PAIR),
        ({"conversations": [[ASKED, REPLY], [ASKED, REPLY]]}, PAIR * 2),
        ({"instruction": ASKED, "input": "", "output": REPLY}, PAIR),
        (
            {"instruction": "Add.", "input": "2, 2", "output": 4},
            [said("user", "Add.\n\n2, 2"), said("assistant", "4")],
        ),
        (
            {
                "instruction": ASKED,
                "output": REPLY,
                "system": "Be brief.",
                "history": [[ASKED, REPLY]],
            },
            [SYSTEM, *PAIR, *PAIR],
        ),
        ({"input": ASKED, "output": REPLY}, PAIR),
        (PLAIN, PAIR),
        ({"prompt": [SYSTEM, USER], "completion": [ASSISTANT]}, [SYSTEM, *PAIR]),
        ({"prompt": ASKED, "response": REPLY}, PAIR),
        ({"question": ASKED, "answer": 0}, [USER, said("assistant", "0")]),
        ({"chat_history": PAIR, "question": ASKED}, [*PAIR, USER]),
        ({"prompt": ASKED, "chosen": REPLY}, PAIR),
        ({"prompt": ASKED, "chosen": PAIR}, PAIR),
        ({"chosen": PAIR}, PAIR),
        ({"prompt": ASKED}, [USER]),
        ({"text": ASKED}, [USER]),
        (ASKED, [USER]),
    ],
)
def test_every_format_is_read_into_messages_with_nothing_left_over(read, row, messages):
    found, notes = read(lines(row, row))
    assert [(it.line, it.messages) for it in found] == [(1, messages), (2, messages)]
    assert notes == []


@pytest.mark.parametrize(
    ("name", "data", "starts"),
    [
        (
            "a.jsonl",
            f"\n{lines(PLAIN)}\n{lines(PLAIN)}".replace("\n", "\r\n").encode("utf-8-sig"),
            [2, 4],
        ),
        ("a.txt", lines(PLAIN, PLAIN).encode("utf-16"), [1, 2]),
        ("a.json", json.dumps([PLAIN, PLAIN], indent=1), [2, 6]),
        ("a.json", json.dumps({"about": "a: [b]", "data": [PLAIN, PLAIN]}, indent=1), [4, 8]),
        ("a.json", json.dumps({"conversations": [{"conversations": SHAREGPT}]}), [1]),
        ("a.CSV", table(["Prompt ", "Completion"], PLAIN.values(), [], PLAIN.values()), [2, 5]),
        ("a.csv", table(PLAIN, PLAIN.values(), delimiter=";") * 2, [2, 5]),
        ("a.tsv", table(PLAIN, PLAIN.values(), delimiter="\t"), [2]),
        ("a.txt", table(PLAIN, PLAIN.values(), delimiter="\t").encode("utf-16"), [2]),
        ("a.csv", table(["messages"], [json.dumps(PAIR)], [repr(PAIR)]), [2, 3]),
        ("a.csv", table(PLAIN, [json.dumps([USER]), json.dumps([ASSISTANT])]), [2]),
    ],
    ids=lambda value: value if value in ("a.json", "a.csv") else "",
)
def test_rows_keep_their_lines_however_the_file_was_saved(read, name, data, starts):
    found, notes = read(data, name)
    assert [(it.line, it.messages) for it in found] == [(line, PAIR) for line in starts]
    assert notes == []


def test_a_text_file_has_a_prompt_on_each_line(read):
    found, _ = read('Question, then answer\n\n[sighs] "Why?"\r\n{name} is mine\n', "a.txt")
    assert [(it.line, it.messages[0]["content"], it.reference) for it in found] == [
        (1, "Question, then answer", None),
        (3, '[sighs] "Why?"', None),
        (4, "{name} is mine", None),
    ]


def test_a_cell_may_be_longer_than_the_csv_module_allows(read):
    [example], _ = read(table(PLAIN, ["x" * 200_000, REPLY]), "a.csv")
    assert len(example.messages[0]["content"]) == 200_000


def test_calls_and_tools_of_openai_and_sharegpt_get_one_shape(read):
    call = {"type": "function", "function": CALL | {"arguments": json.dumps(CALL["arguments"])}}
    openai = [USER, said("assistant", None, tool_calls=[call]), said("tool", {"m": 9}), ASSISTANT]
    between = [
        {"from": "function_call", "value": json.dumps(CALL)},
        {"from": "observation", "value": '{"m": 9}'},
    ]
    tools = [{"type": "function", "function": TOOL}]
    found, _ = read(
        lines(
            {"messages": openai, "tools": tools},
            {"conversations": [SHAREGPT[0], *between, SHAREGPT[1]], "tools": json.dumps([TOOL])},
        )
    )
    calling = said("assistant", "", tool_calls=[{"type": "function", "function": CALL}])
    wanted = [USER, calling, said("tool", '{"m": 9}'), ASSISTANT]
    assert [(it.messages, it.tools, it.scored_turns) for it in found] == [
        (wanted, tools, [1, 3])
    ] * 2


def test_reasoning_is_kept_and_a_turn_of_weight_0_is_not_scored(read):
    messages = [USER, ASSISTANT | {"weight": 0}, USER, ASSISTANT | {"reasoning_content": "Hm."}]
    [example], _ = read(lines({"messages": messages}))
    assert (example.messages, example.scored_turns) == (messages, [3])


def test_a_chaiverse_conversation_keeps_its_memory_prompt_and_names(read):
    history = [{"sender": "Bo", "message": ASKED}, {"sender": "Ann", "message": REPLY}]
    names = {"bot_name": "Ann", "user_name": "Bo"}
    (whole, bare), _ = read(
        lines(
            {"memory": "A guide.", "prompt": "In Rome.", "chat_history": history, **names},
            {"chat_history": [{"sender": "user", "message": ASKED}], "response": REPLY},
        )
    )
    assert whole.messages == [said("system", "A guide."), said("system", "In Rome."), *PAIR]
    assert bare.messages == [said("system", ""), said("system", ""), *PAIR]
    assert (whole.speakers, bare.speakers) == (("Ann", "Bo"), ("Bot", "You"))


def test_what_is_not_used_is_noted(read):
    _, notes = read(
        lines(
            PLAIN | {"id": 1, "examples": [{"a": 1}]},
            {"id": 2, "prompt": ASKED, "compeltion": REPLY},
            {"id": 3, "messages": [USER | {"mood": "calm"}, ASSISTANT]},
        )
    )
    assert notes == [
        "There is no reference reply, and so no loss, for line 2.",
        "Not used (line 1): `examples`.",
        "Not used: `id`.",
        "Not used (line 2): `compeltion`.",
        "Not used (line 3): a message's `mood`.",
    ]
    _, notes = read("My data\n" + table(["", *PLAIN], [0, *PLAIN.values()]), "a.csv")
    assert notes == [
        "What stands above the header, in line 2, was left out.",
        "Not used: `column_1`.",
    ]


def test_the_notes_always_fit_a_request(read):
    found, notes = read(lines(*(PLAIN | {f"{n}{'x' * 2000}": 1} for n in range(40))))
    request = ComparisonRequest(submission_ids=["a"], examples=found, notes=notes)
    assert request.notes[15:] == ["There are 25 more such notes."]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"promt": ASKED}, "has `promt`. Did you mean prompt\\?$"),
        ({"prompt": "", "completion": REPLY}, "`prompt` has nothing to reply to"),
        ({"messages": [SYSTEM, ASSISTANT]}, "nothing to reply to"),
        ({"messages": [USER, said("narrator", "x")]}, "message 2 of `messages`, the role 'narr"),
        ({"messages": [{"role": "user", "contnet": "x"}]}, "`content` is missing"),
        ({"messages": [said("user", [{"type": "image_url"}])]}, "part of type image_url"),
        (
            {"messages": [USER, said("assistant", "", tool_calls=[CALL | {"arguments": "{"}])]},
            "`arguments` is a text that should hold JSON",
        ),
        ({"messages": [USER, ASSISTANT | {"weight": 0.5}]}, "weight should be 0 or 1"),
        ({"question": ASKED, "answer": ["a", "b"]}, "`answer` should be a text"),
        ({"text": "<|im_start|>user\nHi<|im_end|>"}, "through a chat template"),
        ({"chat_history": [{"sender": it, "message": "Hi"} for it in ("Al", "Bo")]}, "user_name"),
        ({"prompt": "x" * 300_000}, "limit is 256 KiB"),
        (7, "should be a text, or an object"),
    ],
)
def test_a_bad_row_is_named_by_its_line_in_json_lines_and_in_an_array(read, row, cause):
    with pytest.raises(PermanentError, match=f"data.jsonl: in line 3, .*{cause}") as refusal:
        read(lines(PLAIN) + "\n" + lines(row))
    assert refusal.value.code == "bad_file"
    with pytest.raises(PermanentError, match=f"in line 6, .*{cause}"):
        read(json.dumps([PLAIN, row], indent=1), "a.json")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jsonl", lines(PLAIN) + '{"prompt": "a"\n' + lines(PLAIN), "line 2, the JSON is broken"),
        ("a.json", '[\n"a",\n{"prompt": "a", "prompt": "b"}]', "line 3, the key prompt .* twice"),
        ("a.json", '[\n"a",\n', "line 3, the JSON is broken"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", table(PLAIN, PLAIN.values()) + "a,b,c\n", "line 4, there are 3 cells"),
        ("a.csv", table(PLAIN, PLAIN.values()) + 'a,"b\nc,d\n', "line 4, a quoted cell"),
        ("a.csv", "prompt,Prompt\na,b\n", "line 1, the key prompt is given twice"),
        ("a.csv", "Hi,Hello\n", "line 1 should be a header"),
        ("a.csv", "role,content\nuser,Hi\nassistant,Ahoy\n", "line 1 should be a header"),
        ("a.txt", "a\ncafé".encode("latin-1"), "line 2 is not UTF-8"),
        ("a.parquet", b"PAR1\xff", "only JSON Lines"),
        ("a.jsonl", "\n", "no rows"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_is_refused_with_its_cause(read, name, data, cause):
    with pytest.raises(PermanentError, match=cause):
        read(data, name)


def test_only_its_size_limits_a_file(read, monkeypatch):
    assert len(read("Hi\n" * 2500, "a.txt")[0]) == 2500
    monkeypatch.setattr(examples, "MOST_BYTES", 2048)
    with pytest.raises(PermanentError, match="larger than 2 KiB"):
        read("Hi\n" * 2500, "a.txt")


KEYS = st.sampled_from(
    [
        *("messages", "chat_history", "memory", "prompt", "input", "chosen", "history", "system"),
        *("tools", "data", "role", "content", "sender", "message", "tool_calls", "function"),
        *("name", "arguments", "text", "weight"),
    ]
)
VALUES = st.recursive(
    st.sampled_from([None, 0, True, "", "user", "assistant", "[1]", "\ud83d", USER, PAIR]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=100)
@given(row=st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_row_is_read_or_refused_by_its_line(tmp_path_factory, row):
    (file := tmp_path_factory.getbasetemp() / "any.jsonl").write_text(lines(row))
    try:
        outcome = f"line {read_examples(file)[0][0].line}"
    except PermanentError as error:
        outcome = error.message
    assert "line 1" in outcome


def test_reading_loads_neither_torch_nor_numpy():
    code = "import sys, modelyard.documents.examples; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
