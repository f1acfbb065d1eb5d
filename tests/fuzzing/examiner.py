"""Builds a model with `tilegauge.build`, calls its folder, and says what became of it."""

import re
import traceback
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

import tilegauge
from fuzzing import caller, reference
from fuzzing.child import Child, Crashed, Hung
from fuzzing.feeds import Feed
from fuzzing.judge import Verdict
from fuzzing.outcome import Kind, Outcome
from fuzzing.trial import random_trial

_THREADS = 2
_COMPILE_S = 60
_BUILD_STATUSES = {"ok": Kind.RIGHT, "unverified": Kind.UNVERIFIED}


class Examiner(ExitStack):
    """Keeps one process that calls the folders, and one for ONNX Runtime."""

    def __init__(self, timeout_s=60):
        super().__init__()
        self.caller, self._runtime = (self.enter_context(Child(timeout_s)) for _ in range(2))

    def random_trial(self, seed):
        for variant in count():
            with suppress(Crashed):
                return self._runtime.call(random_trial, seed, variant)

    def values(self, trial, arrays):
        """Returns every value of the trial's graph for these inputs, as far as ONNX Runtime gets."""
        self._runtime.call(reference.load, trial.model, trial.cases)
        return self._runtime.call(reference.values, arrays)

    def examine(self, trial):
        with TemporaryDirectory() as scratch:
            onnx.save(trial.model, path := Path(scratch, "model.onnx"))
            built, folder = delivered(path, scratch, cases=trial.cases)
            if not folder:
                return built
            outcome = self.examine_folder(trial, folder, built)
            if outcome.is_find and outcome.kind != Kind.HUNG:
                # An earlier module, or ONNX Runtime on an earlier feed, may have written over the memory.
                self._runtime.stop()
                outcome = self.examine_folder(trial, folder, built)
            return outcome

    def examine_folder(self, trial, folder, built):
        """`built` is the outcome if no call fails."""

        def verdict(feed, reply):
            try:
                return self._runtime.call(reference.verdict, feed, reply)
            except (Crashed, Hung):
                self._runtime.call(reference.load, trial.model, trial.cases)
                return Verdict(allowance="not compared: ONNX Runtime crashes")

        self._runtime.call(reference.load, trial.model, trial.cases)
        given = [Feed(f"case {number}", case) for number, case in enumerate(trial.cases)]
        return called(self.caller, folder, built, [*given, *trial.feeds], verdict)


def delivered(model, scratch, **options):
    """Returns the outcome so far, and the folder if `build` has delivered one."""
    output = Path(scratch, "out")
    try:
        (row,) = tilegauge.build(model, output=output, threads=_THREADS, timeout=_COMPILE_S, **options).results
    except tilegauge.TilegaugeError as error:
        return Outcome(Kind.DECLINED, str(error).replace(f"{scratch}/", "")), None
    except Exception:
        return Outcome(Kind.CRASHED, f"build ends in a traceback: {traceback.format_exc(-3)}"), None
    if not row.get("folder"):
        cause = re.split(r"\.+ Export the model|; (its|the full) log", row["reason"])[0]  # without the advice
        return Outcome(Kind.DECLINED, f"{row['status']}: {cause}"), None
    note = "; ".join(f"dropped {one['config']}: {one['reason']}" for one in row.get("dropped_rules", ()))
    return Outcome(_BUILD_STATUSES.get(row["status"], Kind.UNVERIFIED), row["reason"], note=note), output / row[
        "folder"
    ]


def called(process, folder, built, feeds, verdict):
    """Calls one loaded model with the feeds in turn, up to the first fault. `verdict` judges a feed's reply."""
    allowances, label = [], "load"

    def failed(kind, reason):
        process.stop()
        return replace(built, kind=kind, reason=reason, feed=label)

    try:
        if error := process.call(caller.load, folder):
            return failed(Kind.CRASHED, error)
        for feed in feeds:
            label = feed.label
            found = verdict(feed, process.call(caller.call, feed.arrays))
            if found.fault:
                return failed(Kind.WRONG, found.fault)
            allowances += [found.allowance] * bool(found.allowance)
    except (Crashed, Hung) as error:
        return failed(Kind.HUNG if isinstance(error, Hung) else Kind.CRASHED, str(error))
    return replace(built, calls=len(feeds), allowances=tuple(allowances))
