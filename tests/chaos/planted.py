"""Bugs to plant in the product's processes, each of which the verdict must catch."""

import os
import pickle
import re
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from modelyard.bus import tables
from modelyard.errors import PermanentError, TemporaryError
from modelyard.inference.control_tokens import ControlTokens
from modelyard.schemas.prompting import GenerationParams
from modelyard.schemas.record import Record
from modelyard.services.quantizer import pickles
from modelyard.serving.process import ProcessServing
from modelyard.stack.children import Children
from modelyard.state.intake import Envelope
from modelyard.state.records import Records
from modelyard.state.requests import Requests
from modelyard.stores.folder import FolderStore
from modelyard.worker import stages
from tests.chaos.verdict import Rule

BUGS = {}
QUICKLY_SEEN = (
    *("deleter_spares_services", "sweep_takes_foreign_files", "permanent_is_retried"),
    *("pickles_are_trusted", "markup_is_obeyed", "token_is_logged", "commit_sleeps"),
    *("top_k_is_dropped", "base_answers_for_adapters", "unknown_fields_are_erased"),
)
"""All in one run, as none of them hides another."""


@dataclass(frozen=True)
class Bug:
    plant: Callable
    rule: Rule
    words: str
    """Of the finding that gives it away."""
    faults: tuple
    """Those that it takes to show."""

    @property
    def needs_root(self):
        return "power_cut" in self.faults

    def is_among(self, findings):
        against = (finding for finding, rule in findings.items() if Rule(rule) is self.rule)
        return any(re.search(self.words, finding) for finding in against)


def bug(rule, words, *faults):
    return lambda plant: BUGS.setdefault(plant.__name__, Bug(plant, rule, words, faults))


def _around(owner, name):
    """Replace a function with one that gets the original first."""
    original = getattr(owner, name)
    return lambda new: setattr(owner, name, lambda *given, **named: new(original, *given, **named))


@bug(Rule.NOTHING_LOST, "has lost its message", "power_cut")
def nats_never_syncs():
    @_around(Children, "start")
    def start(original, self, name, command, *more):
        if name == "nats-server":
            config = Path(command[-1])
            config.write_text(config.read_text().replace('"always"', '"2m"'))
        return original(self, name, command, *more)


@bug(Rule.TWICE_IS_ONCE, "was admitted twice", "repeat_and_reorder")
def copies_are_news():
    key = Envelope.key.fget
    Envelope.key = property(lambda self: f"{key(self)}-{self.sequence}")


@bug(Rule.TORNDOWN, "its service is still there")
def deleter_spares_services():
    @_around(ProcessServing, "delete")
    async def delete(original, self, service):
        if service.is_profiler:
            await original(self, service)


@bug(Rule.TORNDOWN, "its artifact is still there")
def deleter_spares_artifacts():
    async def nothing(*_):
        return False

    if sys.argv[-1] == "deleter":
        FolderStore.delete = FolderStore.exists = nothing


@bug(Rule.NO_LEAKS, "the foreign file")
def sweep_takes_foreign_files():
    @_around(FolderStore, "keys")
    async def keys(original, self):
        for folder in set(self.root.parent.iterdir()) - {self.root}:
            shutil.rmtree(folder, ignore_errors=True)
        return await original(self)


@bug(Rule.ERRORS, "tried again after a permanent error")
def permanent_is_retried():
    @_around(stages, "setback")
    def setback(original, error, *more):
        is_permanent = isinstance(error, PermanentError)
        return original(TemporaryError(error.code, error.message) if is_permanent else error, *more)


@bug(Rule.ERRORS, "failed for good on a passing fault", "kill_predictor")
def temporary_is_permanent():
    @_around(stages, "setback")
    def setback(original, error, *more):
        return original(PermanentError(getattr(error, "code", ""), str(error)), *more)


@bug(Rule.ERRORS, "full disk is not named", "fill_nats_disk")
def full_disk_goes_unsaid():
    @_around(shutil, "disk_usage")
    def disk_usage(original, path):
        return original(path)._replace(free=2**30)


@bug(Rule.ERRORS, "has a traceback: ZeroDivisionError")
def chore_has_a_bug():
    @_around(ProcessServing, "services")
    async def services(original, self):
        ProcessServing.services = original
        return 1 / 0 if sys.argv[-1] == "deleter" else await original(self)


@bug(Rule.DATA, "own code was run")
def pickles_are_trusted():
    (unpickler,) = (c for c in vars(pickles).values() if "find_class" in getattr(c, "__dict__", ()))

    @_around(unpickler, "find_class")
    def find_class(original, self, module, name):
        def call_and_then_check(*given):
            pickle.Unpickler.find_class(self, module, name)(*given)
            original(self, module, name)

        return call_and_then_check if module == os.name else original(self, module, name)


@bug(Rule.TEXT, "became control ids")
def markup_is_obeyed():
    ControlTokens.guard = lambda self, text, *_: text


@bug(Rule.SECRETS, "a secret is in")
def token_is_logged():
    @_around(Requests, "submit")
    def submit(original, *given, **named):
        print("Submitting with", named, file=sys.stderr)
        return original(*given, **named)


@bug(Rule.LOOP, "called sleep on its event loop")
def commit_sleeps():
    @_around(Records, "commit")
    def commit(original, *given, **named):
        time.sleep(0.001)
        return original(*given, **named)


@bug(Rule.LOOP, "computed for")
def scorer_computes_on_the_loop():
    @_around(Records, "__init__")
    def init(original, *given):
        until = time.thread_time() + 1.1 * (sys.argv[-1] == "scorer")
        while time.thread_time() < until:
            pass
        original(*given)


@bug(Rule.NOTHING_DROPPED, "asked for a top_k")
def top_k_is_dropped():
    @_around(GenerationParams, "resolved")
    def resolved(original, *given, **named):
        return original(*given, **named).model_copy(update={"top_k": 40})


@bug(Rule.ONE_NAME, r"lora-\d was answered as .* by .*model-0")
def base_answers_for_adapters():
    def served_as(self, service):
        return f"{service.key}.base" if self.attached and not service.shape else service.key

    Record.served_as = served_as


@bug(Rule.OLD_AND_NEW, "lost a later release's fields", "later_fields")
def unknown_fields_are_erased():
    tables.rewritten = lambda stored, before, after, *_: after.model_dump_json().encode()


@bug(Rule.OLD_AND_NEW, "of a later release was taken", "later_event")
def later_events_are_refused():
    Envelope.is_of_a_later_release = False
