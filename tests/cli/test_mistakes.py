"""What a wrong call is told, before anything starts."""

import subprocess
import sys

import pytest

from modelyard.cli.output import printable
from modelyard.cli.overrides import overrides
from tests.stack_process import Home


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["run", "a/b", "--set", "bot_template={bot}: {message}"], 2, "unknown placeholder {bot}"),
        (["submit", "a/b", "--set", "top_p=3"], 2, "top_p should be less than or equal to 1"),
        (["run", "a/b", "--set", "temprature=1"], 2, "temperature?"),
        (["run", "not a model"], 2, "neither a Hub model nor a folder"),
        (["run", "./checkpiont-500"], 2, "There is no folder /"),
        (["submit", "./checkpiont-500"], 2, "There is no folder /"),
        (["-s", "lease_second=3", "list"], 2, "Did you mean lease_seconds?"),
        (["service", "baker"], 2, "baker is not a service"),
        (["status", "a_v1"], 1, "Start one with `modelyard up`"),
    ],
)
async def test_a_mistake_is_a_sentence_that_names_its_cause(tmp_path, arguments, status, cause):
    result = await Home(tmp_path / "home").run(*arguments, status=status)
    assert cause in " ".join(result.stderr.replace("│", " ").split())
    assert not (tmp_path / "home").exists()


async def test_with_json_an_error_is_json_too(tmp_path):
    assert (await Home(tmp_path).run("list", "--json", status=1)).json["error"][
        "code"
    ] == "no_stack"


def test_set_finds_where_a_key_belongs():
    sets = ["Top-K=5", r"bot_template={message}\n", r"stopping_words=\n", "reward_repo=null"]
    assert overrides(None, sets, scheme="fp8", revision=None) == {
        "generation_params": {"top_k": "5", "stopping_words": ["\n"]},
        "formatter": {"bot_template": "{message}\n"},
        "reward_repo": None,
        "scheme": "fp8",
    }


def test_a_models_words_cannot_steer_the_terminal():
    assert printable("a\x1b[2J\tb\n") == "a\N{REPLACEMENT CHARACTER}[2J\tb\n"


def test_commands_that_only_talk_to_the_bus_import_nothing_heavy():
    code = "import sys, modelyard.client, modelyard.cli.record_view; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    heavy = {"torch", "transformers", "numpy", "tokenizers", "kubernetes", "botocore", "jinja2"}
    assert not heavy & set(loaded)
