"""Seeded damage to each kind of input gives a result or a clear error, and never anything else.

MODELYARD_TEST_FUZZ=50 tries fifty times as many.
"""

import copy
import io
import json
import os
import random
import shutil

import pytest
import typer
import yaml

from modelyard.cli.overrides import overrides
from modelyard.client import uploading
from modelyard.client.naming import of_model, variants
from modelyard.client.questions import make_judge, make_question, read_rubric
from modelyard.documents.calibration_data import read_calibration_data
from modelyard.errors import PermanentError
from modelyard.schemas.upload import hash_piece
from modelyard.services.quantizer.plan import make_plan
from tests.client.runs import save_run, save_whole
from tests.gateway.harness import Site
from tests.quantizer.checkpoints import edit_json
from tests.tiny_models import build_adapter

TIMES = int(os.environ.get("MODELYARD_TEST_FUZZ", "1"))
VALUES = [
    *(None, True, False, 0, -1, 1.5, 2**63, 10**400, 1e308, float("nan"), float("inf")),
    *("", " ", "\0", "\ud83d", "é\n", "{", "[1]", "(", "../x", "/", "~x", "a" * 5000, "null"),
    *([], [[]], [None], ["a", "b"], [{}], {}, {"": {}}, {"type": []}, {"$ref": "#"}),
]
BYTES = [
    *(bytes([each]) for each in b"\0\xff\r\n\t\"'\\,;|#[]{}:=&*!"),
    b"\xef\xbb\xbf",
    b"9" * 5000,
]

TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"a": {"enum": ["x"], "maxLength": 3}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]
CALLS = [{"id": "1", "function": {"name": "f", "arguments": '{"a": "x"}'}}]
WITH_A_CALL = [*TURNS, {"role": "assistant", "tool_calls": CALLS}, {"role": "tool", "content": "1"}]
ROWS = [
    {"messages": WITH_A_CALL, "tools": TOOLS},
    {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
    {"instruction": "Add", "input": "1, 2", "output": 3, "history": [["Hi", "Hello"]]},
    {"memory": "A cat", "bot_name": "Tom", "chat_history": [{"sender": "user", "message": "Hi"}]},
    {"prompt": [{"type": "text", "text": "Hi"}], "chosen": TURNS, "system": "Be brief"},
    {"text": "Plain"},
]
SWEEP = {
    "model_repo": "org/model",
    "formatter": {"bot_template": "{bot_name}: {message}"},
    "sweep": {
        "top_k": [1, 2],
        "stopping_words": [["a"]],
        "formatter": {"user_template": ["{message}"]},
    },
}


def places(value):
    """Each container within it, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value) if type(value) is list else 0)
    for key in keys:
        yield value, key
        yield from places(value[key])


def with_other_values(value, chance):
    root = [json.loads(json.dumps(value))]
    for _ in range(chance.randint(1, 3)):
        found = list(places(root))
        (holder, key), (other, its_key) = chance.choice(found), chance.choice(found)
        new = copy.deepcopy(chance.choice(VALUES) if chance.random() < 0.7 else other[its_key])
        if holder is not root and chance.random() < 0.15:
            del holder[key]
        elif isinstance(holder, dict) and chance.random() < 0.2:
            holder[str(chance.choice([its_key, chance.choice(VALUES)]))] = new
        else:
            holder[key] = new
    return root[0]


def with_other_bytes(data, chance):
    for _ in range(chance.randint(1, 3)):
        at, cut = chance.randrange(len(data) + 1), chance.choice([0, 0, 1, 8, len(data)])
        data = data[:at] + chance.choice([*BYTES, b"", data[at // 2 : at]]) + data[at + cut :]
    return data


def damaged(sample, count, dump=json.dumps):
    chance = random.Random(repr(sample))
    for _ in range(count * TIMES):
        if isinstance(sample, bytes):
            yield with_other_bytes(sample, chance)
        elif chance.random() < 0.2:
            yield with_other_bytes(dump(sample).encode(), chance)
        else:
            yield dump(with_other_values(sample, chance)).encode()


class Outcomes(set):
    """`with outcomes.of(data)` notes whether it was read or refused."""

    def of(self, data):
        self.data = data
        return self

    def __enter__(self):
        pass

    def __exit__(self, kind, error, _):
        if error and not isinstance(error, PermanentError | typer.BadParameter):
            error.add_note(f"The input was {self.data[:3000]!r}")
            return False
        self.add("refused" if error else "read")
        return True


@pytest.fixture
def outcomes():
    yield (seen := Outcomes())
    assert seen == {"read", "refused"}


DATA = {
    "a.jsonl": (ROWS, lambda rows: "\n".join(map(json.dumps, rows if type(rows) is list else []))),
    "a.json": ({"version": 1, "data": ROWS}, json.dumps),
    "a.csv": (f'Prompt,Answer,messages\r\nHi,"Hel""lo",\n,,"{TURNS!r}"\n'.encode(), None),
    "a.txt": (b"prompt\tanswer\nHi\tHello\n\nHow are you?\n", None),
}


@pytest.mark.parametrize("name", DATA)
def test_a_file_of_data(tmp_path, outcomes, name):
    sample, dump = DATA[name]
    for data in damaged(sample, 100, dump):
        (file := tmp_path / name).write_bytes(data)
        with outcomes.of(data):
            make_question(file, None).model_dump_json()
        with outcomes.of(data):
            read_calibration_data(file)[0].model_dump_json()


def test_a_rubric(tmp_path, outcomes):
    for data in damaged(b"The better reply is {brief}.\r\n", 50):
        (tmp_path / "rubric").write_bytes(data)
        with outcomes.of(data):
            make_judge("http://127.0.0.1:9/v1", rubric=read_rubric(tmp_path / "rubric"))


def test_a_sweep_in_a_file_or_a_flag(tmp_path, outcomes):
    toml = (
        b'model_repo = "org/model"\n[sweep]\ntop_k = [1, 2]\nformatter.bot_template = ["{message}"]'
    )
    for name, sample, dump in (
        ("json", SWEEP, json.dumps),
        ("yaml", SWEEP, yaml.dump),
        ("toml", toml, None),
    ):
        for data in damaged(sample, 40, dump):
            (file := tmp_path / f"sweep.{name}").write_bytes(data)
            with outcomes.of(data):
                variants(file, {})
    for flag in (
        b"temperature=0.7,1",
        b'stopping_words=["a"],["b"]',
        rb"bot_template={message}\,\n",
    ):
        for data in damaged(flag, 30):
            with outcomes.of(data):
                variants("org/model", overrides(None, None, [os.fsdecode(data)]))


def each_damaged(file, count):
    """Yields while the file is damaged. Of weights, the header is."""
    whole = file.read_bytes()
    if file.suffix == ".json":
        versions = damaged(json.loads(whole), count)
    else:
        end = 8 + int.from_bytes(whole[:8], "little")
        headers = damaged(json.loads(whole[8:end]), count)
        versions = (len(it).to_bytes(8, "little") + it + whole[end:] for it in headers)
    for data in versions:
        file.write_bytes(data)
        yield data
    file.write_bytes(whole)


def test_a_training_runs_folder(tmp_path, outcomes):
    run = save_run(tmp_path / "run", 1)
    save_whole(run / "final")
    for file in sorted(run.glob("*/*")):
        for data in each_damaged(file, 10):
            with outcomes.of(data):
                of_model(run, {}, False)
            with outcomes.of(data):
                uploading._needed(file.parent, False)


async def test_an_adapter(tiny_llama, tmp_path, outcomes):
    lora = build_adapter(tmp_path / "lora", tiny_llama, targets=["q_proj"])
    config = json.loads((lora / "adapter_config.json").read_text())
    config |= {"alpha_pattern": {"0.*q_proj": 2}, "target_parameters": ["a"], "use_rslora": True}
    config |= {"revision": None, "base_model_name_or_path": "base", "use_dora": False}
    (lora / "adapter_config.json").write_text(json.dumps(config))
    shutil.copy(tiny_llama / "config.json", lora)
    edit_json(lora / "config.json", unknown=float("nan"))
    for file in sorted(lora.iterdir()):
        for data in each_damaged(file, 15):
            with outcomes.of(data):  # with the base given, no damaged name is looked up anywhere
                await make_plan(str(lora), revision=None, scheme="w8a8", base_model=str(tiny_llama))


BODIES = {
    "/uploads": {"files": {"a.bin": {"size": 1, "pieces": [hash_piece(b"x")]}}},
    "/sweeps": SWEEP,
    "/calibration-data": {"texts": ["Hi"], "conversations": [{"messages": TURNS, "tools": TOOLS}]},
    "/comparisons": {
        "submission_ids": ["m"],
        "examples": [{"line": 1, "messages": TURNS, "tools": TOOLS}],
        "judge": {"name": "me", "budget": 5},
        "notes": ["A note"],
    },
    "/tokenize": {"model": "m", "messages": WITH_A_CALL, "tools": TOOLS, "documents": [{"a": 1}]},
    "/v1/chat/completions": {
        "model": "m",
        "messages": TURNS[:1],
        "max_tokens": 2,
        "tools": TOOLS,
        "tool_choice": "none",
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    },
}


async def test_a_request_body(yard):
    async with Site(yard) as site:
        await site.start_intake()
        await site.deploy("m")
        for path, body in BODIES.items():
            assert (await site.admin.send("POST", path, body)).status == 200, path
            for data in damaged(body, 15):
                answer = await site.admin.send("POST", path, data=io.BytesIO(data))
                assert answer.status < 500, (path, data[:3000], answer.text)
