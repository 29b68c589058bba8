"""Follows a training run's folder, and gives each checkpoint once the trainer is done with it."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelyard.client.runs import TRAINER_STATE, Run, read_run
from modelyard.client.saved import model_files, read_json, stamp, unfinished
from modelyard.system.folders import visible_paths
from modelyard.system.threads import off_loop

log = logging.getLogger(__name__)

LOOK_EVERY_SECONDS = 1.0
QUIET_SECONDS = 10.0
"""Where no state marks the end of a save, this long without a write does."""


@dataclass(frozen=True)
class Finished:
    run: Run
    folder: Path
    stamp: str

    async def is_intact(self) -> bool:
        """False, with a word on it, once the trainer has removed it or is writing it again."""
        if await off_loop(lambda: stamp(model_files(self.folder))) == self.stamp:
            return True
        log.warning("Left out %s, which was removed or rewritten meanwhile.", self.folder)
        return False


async def finished_checkpoints(folder: Path, base_model: str | None) -> AsyncGenerator[Finished]:
    """One that is overwritten comes again. It ends when the training has."""
    watch = _Watch(folder, base_model)
    while True:
        ready, is_over = await off_loop(watch.look)
        for checkpoint in ready:
            if await checkpoint.is_intact():
                yield checkpoint
        if is_over:
            return
        await asyncio.sleep(LOOK_EVERY_SECONDS)


@dataclass
class _Watch:
    folder: Path
    base_model: str | None
    given: dict[Path, str] = field(default_factory=dict)
    passed_over: set[Path] = field(default_factory=set)
    written: dict[Path, tuple[str, float]] = field(default_factory=dict)
    """A stamp of each folder's files, and when that was first seen."""

    def look(self) -> tuple[list[Finished], bool]:
        run = read_run(self.folder, self.base_model)
        quiet = {each: self._is_quiet(each) for each in (*run.checkpoints, *run.left_out)}
        ready = []
        for each in run.checkpoints:
            now = stamp(model_files(each))
            is_new = self.given.get(each) != now
            if is_new and (quiet[each] or _has_its_state(each)) and not unfinished(each):
                self.given[each] = now
                ready.append(Finished(run, each, now))
        for each, why in run.left_out.items():
            if quiet[each] and each not in self.passed_over:
                self.passed_over.add(each)
                log.warning("Left out %s for now, since %s.", each, why)
        # The wait is for the final model, which a script saves after the last checkpoint.
        return ready, all(quiet.values()) and _has_ended([self.folder, *run.checkpoints])

    def _is_quiet(self, folder: Path) -> bool:
        """By this machine's clock, which a shared disk's times need not agree with."""
        files = model_files(folder)
        if folder != self.folder:  # where logs never rest
            files += [folder / name for name in sorted(visible_paths(folder, ["*", "*/*"]))]
        now = stamp(files)
        if folder not in self.written or self.written[folder][0] != now:
            self.written[folder] = now, time.monotonic()
        return time.monotonic() - self.written[folder][1] >= QUIET_SECONDS


def _has_its_state(checkpoint: Path) -> bool:
    """Trainer writes the state last, so an older one is of the save that is being overwritten."""
    state = checkpoint / TRAINER_STATE
    is_last = all(_modified(file) <= _modified(state) for file in model_files(checkpoint))
    return is_last and bool(read_json(state))


def _has_ended(folders: list[Path]) -> bool:
    """By the state that was written last, since a rerun leaves the earlier run's later steps."""
    state = read_json(max((folder / TRAINER_STATE for folder in folders), key=_modified))
    step, last = state.get("global_step"), state.get("max_steps")
    stop: Any = state
    for key in ("stateful_callbacks", "TrainerControl", "args", "should_training_stop"):
        stop = stop.get(key) if isinstance(stop, dict) else None
    return stop is True or (isinstance(step, int) and isinstance(last, int) and 0 < last <= step)


def _modified(file: Path) -> int:
    try:
        return file.stat().st_mtime_ns
    except OSError:
        return 0
