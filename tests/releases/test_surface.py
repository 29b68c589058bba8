"""All that a release offered still works. surfaces/ has what each one offered."""

import pickle
import re
import shutil
from dataclasses import replace

import pytest

import modelyard
from modelyard import Client, Record, Settings, moved
from modelyard.cli import app
from modelyard.schemas import ids
from modelyard.services.gateway import routes
from modelyard.worker import metrics
from tests import records
from tests.cluster.chart import CHART
from tests.releases import promises
from tests.releases.history import PINNED, unpack

FIRST = PINNED["0.1.0"]
each_release = pytest.mark.parametrize("release", PINNED)

EXCEPTIONS = {
    "0.1.0": {
        "names": {
            r"modelyard\.serving\.engines:(first_gpu|gpu_bytes) ": (
                "Internal. A service may be placed on any GPU, and is sized by the room there."
            ),
            r"modelyard\.services\.predictor\.models\.pretrained:load_pretrained ": (
                "Internal. It held all weights in float32, which the class Pretrained avoids."
            ),
        },
        "settings": {
            r".* the setting judge_categories (violence|cruelty) was ": (
                "A wrong result: those sentences flagged harmless rough talk."
            ),
        },
        "chart": {
            r"With no values, Deployment/modelyard-quantizer\.spec\."
            r"(strategy|template\.spec\.tolerations|.*\.limits\.nvidia\.com/gpu)": (
                "The quantizer asks for no GPU unless `gpus` is named: rounding gains nothing."
            ),
            r"With .*, ConfigMap/modelyard-nats\.data\.nats\.conf was ": (
                "The trial NATS syncs each write before it acknowledges it."
            ),
        },
    },
}
"""The deliberate breaks, as patterns with their reasons."""


def unexcused(release, kind, breaks):
    breaks, patterns = list(breaks), EXCEPTIONS.get(release, {}).get(kind, ())
    unused = [each for each in patterns if not any(re.match(each, line) for line in breaks)]
    left = [line for line in breaks if not any(re.match(each, line) for each in patterns)]
    return left + [f"The exception {each} is not needed" for each in unused]


def chart_of(pinned, folder):
    return unpack(pinned["commit"], folder) / "deploy/helm/modelyard"


@each_release
@pytest.mark.parametrize(
    "kind", ["names", "definitions", "commands", "settings", "routes", "subjects", "metrics"]
)
def test_what_a_release_offered_still_works(release, kind):
    breaks = unexcused(release, kind, getattr(promises, kind)(PINNED[release]))
    assert not breaks, "\n".join(breaks)


@each_release
def test_every_chart_value_has_the_effect_that_it_had(release, tmp_path):
    pinned = PINNED[release]
    breaks = unexcused(release, "chart", promises.chart(pinned, chart_of(pinned, tmp_path)))
    assert not breaks, "\n".join(breaks)


def test_the_public_models_survive_pickling():
    record = records.after(records.pending("a"), records.quantized(), records.ready())
    said = modelyard.Message(sender="user", message="Hello")
    chat = modelyard.Conversation(chat_history=[said])
    for model in (record, record.submission, records.quantized(), chat, Settings()):
        assert pickle.loads(pickle.dumps(model)) == model
    error = pickle.loads(pickle.dumps(modelyard.ModelyardError("code", "Why.")))
    assert (error.code, error.message) == ("code", "Why.")


async def _renamed(self, name):
    pass


async def _with_another_default(self, submission_id, pinned=False):
    pass


async def _with_one_more(self, submission_id, why):
    pass


def _without_wait(model: str):
    pass


def _command(name):
    return next(each for each in app.registered_commands if each.name == name)


def _without_field(model, name):
    """From a copy of the fields, since one that is deleted and put back would come last."""
    others = {key: field for key, field in model.model_fields.items() if key != name}
    return lambda patch: patch.setattr(model, "__pydantic_fields__", others)


def _routes(edit):
    return lambda patch: patch.setattr(
        routes, "ROUTES", tuple(filter(None, map(edit, routes.ROUTES)))
    )


REMOVALS = {
    "a name": ("names", lambda p: p.delattr(ids, "service_name"), "ids:service_name is gone"),
    "an old name": ("names", lambda p: p.delitem(moved.NAMES, "bus.Bus"), "bus:Bus is gone"),
    "a property": ("definitions", lambda p: p.delattr(Record, "is_serving"), ".is_serving is gone"),
    "a field": ("definitions", _without_field(Record, "stress"), "stress is gone"),
    "an argument": ("definitions", lambda p: p.setattr(Client, "status", _renamed), ".status"),
    "a default": (
        "definitions",
        lambda p: p.setattr(Client, "pin", _with_another_default),
        ".pin no longer gets pinned=True",
    ),
    "a short call": ("definitions", lambda p: p.setattr(Client, "status", _with_one_more), "'why'"),
    "a flag": (
        "commands",
        lambda p: p.setattr(_command("submit"), "callback", _without_wait),
        "`modelyard submit 7 --wait` fails",
    ),
    "a command": ("commands", lambda p: p.setattr(_command("pin"), "name", "keep"), "pin` is gone"),
    "a setting": ("settings", _without_field(Settings, "verify"), "verify is gone"),
    "a route": ("routes", _routes(lambda r: r.path != "/me" and r), "GET /me is gone"),
    "an access": (
        "routes",
        _routes(lambda r: replace(r, access="admin") if r.path == "/me" else r),
        "GET /me access was 'any key'",
    ),
    "a metric": ("metrics", lambda p: p.delattr(metrics, "JOBS"), "modelyard_jobs is gone"),
}


@pytest.mark.parametrize("what", REMOVALS)
def test_taking_something_away_is_found(what, monkeypatch):
    kind, remove, said = REMOVALS[what]
    remove(monkeypatch)
    assert said in "\n".join(unexcused("0.1.0", kind, getattr(promises, kind)(FIRST)))


def test_a_chart_value_that_loses_its_effect_is_found(tmp_path):
    present = shutil.copytree(CHART, tmp_path / "present")
    template = present / "templates/_pods.tpl"
    template.write_text(
        template.read_text().replace("{{ $root.Values.image.pullPolicy }}", "IfNotPresent")
    )
    breaks = promises.chart(FIRST, chart_of(FIRST, tmp_path / "released"), present)
    assert "imagePullPolicy was 'mark" in "\n".join(unexcused("0.1.0", "chart", breaks))
