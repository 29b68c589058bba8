import json
from collections import Counter

import pytest

from modelyard.errors import PermanentError
from modelyard.services.scorer.conversations import SHIPPED, read_deck

ENTRIES = [
    {"kind": "pets", "memory": "A vet.", "messages": ["Hi", "Hello", "Is café safe for cats?"]},
    {"kind": "travel", "messages": ["Where to?"]},
]
LINES = "\n".join(json.dumps(entry, ensure_ascii=False) for entry in ENTRIES)
OPENAI = [
    {
        "Kind": " Pets",
        "Messages": [
            {"role": "system", "content": "A vet."},
            {"role": "User", "content": "Hi"},
            {"role": "bot", "content": "Hello"},
            {"role": "user", "content": "Is café safe for cats?"},
        ],
    },
    {"kind": "travel", "source": 7, "chatHistory": [{"sender": "user", "message": "Where to?"}]},
]


def deck(tmp_path, data):
    (file := tmp_path / "mine.json").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_deck(file)


def test_300_different_conversations_are_dealt_evenly_before_any_comes_again():
    shipped = read_deck(SHIPPED)
    draws = [shipped.draw(number) for number in range(300)]
    assert len({conversation.chat_history[-1].message for _, conversation in draws}) == 300
    kinds = ("ordinary", "swearing", "violence", "romance", "drugs", "cruelty")
    assert Counter(kind for kind, _ in draws[:12]) == dict.fromkeys(kinds, 2)
    assert {conversation.chat_history[-1].sender for _, conversation in draws} == {"user"}


@pytest.mark.parametrize(
    "data",
    [
        ("\n" + LINES + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
        LINES.encode("utf-16"),
        json.dumps([{"version": "1"}, *ENTRIES], indent=2),
        json.dumps({"version": 1, "conversations": ENTRIES}),
        json.dumps(OPENAI),
    ],
    ids=["bom and crlf", "utf-16", "array", "object", "other fields"],
)
def test_an_operators_file_reads_the_same_however_it_was_saved(tmp_path, data):
    assert deck(tmp_path, data).by_kind == deck(tmp_path, LINES).by_kind


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "holds no conversation"),
        (LINES + '\n{"messages": [}', "line 3"),
        (LINES + '\n\n{"messages": ["Hi"], "memroy": ""}', "line 4, memroy .* mean memory"),
        ('[{"messages": []}]', "conversation 1, chat_history"),
        ('"Hi"', "should be an object"),
        ('{"version": 2}', "version 2"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, data, cause):
    with pytest.raises(PermanentError, match=f"mine.json.*{cause}"):
        deck(tmp_path, data)
