"""Bugs to plant in the product's processes, each of which the verdict must catch."""

import json
import os
import pickle
import re
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from modelyard.bus import tables
from modelyard.errors import PermanentError, TemporaryError
from modelyard.inference.control_tokens import ControlTokens
from modelyard.schemas import record
from modelyard.schemas.prompting import GenerationParams
from modelyard.schemas.record import Record
from modelyard.services.quantizer import pickles
from modelyard.serving.process import ProcessServing
from modelyard.stack.children import Children
from modelyard.state import editions
from modelyard.state.comparisons import Comparisons
from modelyard.state.intake import Envelope
from modelyard.state.records import Records
from modelyard.state.requests import Requests
from modelyard.state.votes import Votes
from modelyard.stores import integrity
from modelyard.stores.folder import FolderStore
from modelyard.stores.pieces import Pieces
from modelyard.system import processes
from modelyard.worker import stages
from tests.chaos.one_machine import FOREIGN
from tests.chaos.verdict import Rule

BUGS = {}
QUICKLY_SEEN = (
    *("sweep_takes_foreign_files", "permanent_is_retried"),
    *("pickles_are_trusted", "markup_is_obeyed", "token_is_logged", "commit_sleeps"),
    *("top_k_is_dropped", "base_answers_for_adapters", "unknown_fields_are_erased"),
)
"""All in one run, so none may hide another. A leaked service would, by keeping its slot."""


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


@bug(Rule.NOTHING_LOST, "of an upload is lost")
def pieces_are_not_stored():
    @_around(Pieces, "write")
    def write(original, self, *given):
        return original(replace(self, key=f"{self.key}0"), *given)


@bug(Rule.NOTHING_LOST, "the comparison .* is lost")
def comparisons_are_forgotten():
    @_around(Comparisons, "_announced")
    async def announced(original, self, entry):
        await self._table.delete(entry.comparison.comparison_id)
        return entry.comparison


@bug(Rule.NOTHING_LOST, "the vote .* is lost")
def votes_are_not_counted():
    @_around(Votes, "count")
    async def count(original, self, vote):
        if vote.winner != "tie":
            await original(self, vote)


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


@bug(Rule.TORNDOWN, "its service is still there", "clock_forward", "clock_back")
def processes_are_known_by_the_clock():
    processes._birth = processes._writes_to = lambda *_: None


@bug(Rule.NO_LEAKS, "the foreign file")
def sweep_takes_foreign_files():
    @_around(FolderStore, "keys")
    async def keys(original, self):
        shutil.rmtree(self.root.with_name(FOREIGN), ignore_errors=True)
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


@bug(Rule.ERRORS, "the checker ended by itself")
def checker_gives_up():
    if sys.argv[-1] == "checker":
        Records.commit = lambda *_, **__: os._exit(3)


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


@bug(Rule.ONE_NAME, "was answered as", "flip_bytes")
def only_sizes_are_checked():
    @_around(integrity, "for_each")
    def for_each(original, suspects, *more):
        return original((), *more)


@bug(Rule.ONE_NAME, "of the artifact .* is damaged")
def manifests_have_false_hashes():
    integrity.Hasher.hash = f"xxh3_128:{0:032}"


@bug(Rule.ONE_NAME, "battles of its earlier weights")
def ratings_outlive_their_weights():
    editions.edition_name = record.edition_name = lambda submission_id, *_: submission_id


@bug(Rule.OLD_AND_NEW, "0.1.0 takes no vote", "old_gateway")
def records_gain_a_field_too_soon():
    @_around(tables, "rewritten")
    def rewritten(original, stored, before, after, *more):
        fields = json.loads(original(stored, before, after, *more))
        if isinstance(after, Record):
            fields["submission"]["calibrate"] = False
        return json.dumps(fields).encode()


@bug(Rule.OLD_AND_NEW, "lost a later release's fields", "later_fields")
def unknown_fields_are_erased():
    tables.rewritten = lambda stored, before, after, *_: after.model_dump_json().encode()


@bug(Rule.OLD_AND_NEW, "of a later release was taken", "later_event")
def later_events_are_refused():
    Envelope.is_of_a_later_release = False
