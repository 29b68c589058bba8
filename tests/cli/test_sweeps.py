import asyncio
import json

import pytest

from modelyard.cli import following
from modelyard.cli.overrides import overrides
from modelyard.errors import PermanentError
from tests import records
from tests.gateway.harness import Site
from tests.stack_process import Home

TWO_BY_TWO = ("--sweep", "temperature=0.7,1.0", "--sweep", "min_p=0,0.05")


async def test_two_sweeps_multiply_and_json_is_the_list_of_records(command):
    made = json.loads((await command("submit", "org/m", *TWO_BY_TWO, "--json")).stdout)
    assert [(r["model_name"], r["submission"]["generation_params"]) for r in made] == [
        (f"m [temperature={t}, min_p={p}]", {"temperature": t, "min_p": p})
        for t in (0.7, 1.0)
        for p in (0, 0.05)
    ]
    flags = ("--sweep", "min_p=0.1,0.2", "--adapter", "Merge", "--alone", "--json")
    again = json.loads((await command("resubmit", "org-m_v1", *flags)).stdout)
    asked = again[1]["submission"]
    assert asked["generation_params"] == {"temperature": 0.7, "min_p": 0.2}
    assert (asked["adapter"], asked["alone"]) == ("merge", True)
    back = json.loads((await command("resubmit", "org-m_v6", "--no-alone", "--json")).stdout)
    assert (back["submission"]["adapter"], back["submission"].get("alone")) == ("merge", None)
    listed = (await command("list", "--sweep", asked["sweep_id"])).stdout.splitlines()[1:]
    assert [line.split()[0] for line in listed] == ["org-m_v6", "org-m_v5"]


async def test_waiting_ends_with_a_row_for_each_and_fails_if_one_has(command, yard):
    words = ("submit", "org/m", "--sweep", "top_k=1,2", "--wait")
    waiting = asyncio.create_task(command(*words, status=1))
    await yard.until("org-m_v2", lambda record: True)
    await yard.state.records.commit("org-m_v2", records.failure("quantize"))
    for change in (records.quantized(), records.ready(), records.checked()):
        await yard.state.records.commit("org-m_v1", change)
    assert [" ".join(line.split()) for line in (await waiting).stdout.splitlines()[1:]] == [
        "org-m_v1 m [top_k=1] deployed -",
        "org-m_v2 m [top_k=2] failed release quantize failed: It broke.",
    ]


async def test_a_file_and_a_flag_multiply_and_a_bad_value_starts_nothing(command, yard, tmp_path):
    file = tmp_path / "sweep.toml"
    file.write_bytes(b'\xef\xbb\xbfmodel_repo = "org/m"\r\n[Sweep]\r\nTopK = [1, 2]\r\n')
    with pytest.raises(PermanentError, match="top_p should be less"):
        await command("submit", str(file), "--sweep", "top_p=0.5,3")
    assert await yard.subjects() == []
    made = await command("submit", str(file), "--sweep", "scheme=fp8, none", "--json")
    assert json.loads(made.stdout)[-1]["model_name"] == "m [top_k=2, scheme=none]"


def test_commas_part_values_unless_they_are_escaped_or_within_json():
    sweeps = [r"bot_template={message}\n,Well\, {message}", 'stopping_words=["a,b"],[]']
    assert overrides(None, None, sweeps)["sweep"] == {
        "formatter.bot_template": ["{message}\n", "Well, {message}"],
        "generation_params.stopping_words": [["a,b"], []],
    }


def test_the_live_table_has_a_row_for_each_and_shows_names_as_text(capsys):
    waiting = [records.pending(name, model_name=f"[bold]{name}") for name in "ab"]
    table = following._LiveTable(waiting, lambda record: record.status != "pending")
    table.update(records.deployed("b", model_name="[bold]b"))
    table.shown().console.print(table._render())
    count, first, second = capsys.readouterr().err.splitlines()
    assert (count, second.split()) == ("1 of 2 done", ["✓", "b", "[bold]b", "deployed"])
    assert "a [bold]a quantize" in first


async def test_run_takes_a_sweep_to_the_end_of_every_member(yard, nats_server, tmp_path):
    await Site(yard).start_intake()
    await yard.start("deleter")
    words = ("run", "org/m", "--sweep", "top_k=1,2", "--json")
    running = asyncio.create_task(Home(tmp_path, nats_url=nats_server.url).run(*words, status=1))
    for name in ("org-m_v1", "org-m_v2"):
        await yard.until(name, lambda record: True)
        await yard.state.records.commit(name, records.failure("quantize"))
    ended = (await running).json
    assert [(record["status"], record["stage"]) for record in ended] == [("failed", None)] * 2


async def test_calibration_is_swept_on_one_file_and_turned_off_in_a_resubmission(command, tmp_path):
    (tmp_path / "a.txt").write_text("Some prose.")
    flags = ("--calibration-data", str(tmp_path / "a.txt"), "--sweep", "calibrate=false,true")
    made = json.loads((await command("submit", "org/m", *flags, "--json")).stdout)
    assert [r["model_name"] for r in made] == ["m [calibrate=false]", "m [calibrate=true]"]
    assert [r["submission"]["calibrate"] for r in made] == [False, True]
    assert made[1]["submission"]["calibration_data"].startswith("sha256:")
    flags = ("--no-calibrate", "--scheme", "fp8", "--json")
    again = json.loads((await command("resubmit", "org-m_v2", *flags)).stdout)
    assert again["submission"]["calibrate"] is False
