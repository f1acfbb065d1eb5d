"""Finds the dispatch and the place in the source at which a compile failed, and tells one failure from another."""

import re
import textwrap
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tilegauge.compiler.build import Failure
from tilegauge.compiler.install import compile_failure
from tilegauge.compiler.process import run
from tilegauge.core.files import write_whole
from tilegauge.ir.ops import Op, Place
from tilegauge.ir.reading.origins import source_names

_REASON_LENGTH, _LEAST_CAUSE_LENGTH = 200, 100
_NO_FILE = "-"  # where the ops of IR that was printed without locations come from
_TOP_FRAMES = 5  # of a crash, of which the first three are the signal's handler
# What changes with a program's sizes and names: shaped types, dispatches, paths and numbers.
_PARTICULARS = re.compile(r"\w+<.*>|[\w$]*_dispatch_\d+[\w$]*|\S*/\S+|\b\d+\b")


def _without_op(reason: str) -> str:
    return re.sub(r':? (%[\w:]+ = |"\w+\.[\w.]+"\().*|:$', "", reason)


def cause_of(failure: Failure) -> str:
    """Returns what the compiler said, without where, and without the op that it printed."""
    cause = failure.reason.partition(f"; in {failure.dispatch}")[0] if failure.dispatch else failure.reason
    return re.sub(r"^(line \d+: |loc\(.*?\): )+", "", _without_op(cause))


def symptom_of(failure: Failure) -> str:
    """Returns a text that is equal for two programs that fail in the same way."""
    assertion = re.findall(r"Assertion .*|UNREACHABLE .*", failure.log)[:1]
    # Libraries are loaded at another address in each run, which leaves the offset within a page as it is.
    frames = re.findall(r"^ *#?\d+ .*?0x[0-9a-f]{13}([0-9a-f]{3})", failure.log, re.MULTILINE)[:_TOP_FRAMES]
    return " ".join([failure.status, _PARTICULARS.sub("", cause_of(failure)), *(assertion or frames)])


def error_places(log: str) -> list[Place]:
    """Returns the parts of the first error's location. A linker's error has none."""
    error = re.search(r"^(?:(.*?):(\d+):\d+: |\S+: )?error: (loc\(.*?\): )?", log, re.MULTILINE)
    if not error:
        return []
    line = [Place(error[1], int(error[2]))] if error[2] and error[2] != "0" else []
    return [*map(Place, re.findall(r'"([^"]*)"', error[3] or "")), *line]


def located(failure: Failure, flow: Op, dispatch: str | None = None) -> Failure:
    """Adds the dispatch at fault and its places to a failure, if the log points to one.

    `flow` is the module at that phase, with its locations. `dispatch` is the one at fault, if that is known already.
    """
    functions = {one.symbol: one for executable in flow.body for one in executable.walk("func.func")}
    places = error_places(failure.log)
    if not (dispatch := dispatch or _dispatch_in_log(failure.log, places, functions)):
        return replace(failure, places=tuple(places))
    calls = [call for call in flow.walk("flow.dispatch") if call.entry_point[1] == dispatch]
    inside = list(functions[dispatch].walk()) if dispatch in functions else []
    own = [place for op in (*calls[:1], *inside) for place in op.places if place.name != _NO_FILE]
    if not (places and places[0] in own):
        places = []  # the error is on the executable or the module as a whole
    where = ", from ".join([f"; in {dispatch}", *source_names([*places, *own], None)])
    length = max(_LEAST_CAUSE_LENGTH, _REASON_LENGTH - len(where))
    cause = textwrap.shorten(_without_op(failure.reason), length, placeholder=" ...")
    return replace(failure, reason=cause + where, dispatch=dispatch, places=tuple(dict.fromkeys([*places, *own])))


def _dispatch_in_log(log: str, places: Sequence[Place], functions: dict[str, Op]) -> str | None:
    def named_in(text: str) -> list[str]:
        return [word for word in dict.fromkeys(re.findall(r"[\w$]+", text)) if word in functions]

    # A note prints the op at fault, which may be a module that holds every dispatch.
    if in_messages := named_in(log.partition("see current operation")[0]):
        return in_messages[0]
    printed = named_in(log)
    at_place = [name for name, one in functions.items() if places and any(places[0] in op.places for op in one.walk())]
    for suspects in ([name for name in printed if name in at_place], at_place, printed, list(functions)):
        if len(suspects) == 1:
            return suspects[0]
    return None


def text_alone(executable: Op) -> str:
    """Returns an executable as a source of its own. IREE would drop a private one, which nothing calls."""
    return executable.text().replace("hal.executable private ", "hal.executable public ", 1)


def fails_alone(failure: Failure, sources: Op, command: Sequence[str], folder: Path, timeout_s: float) -> str | None:
    """Compiles each executable by itself, and returns the first dispatch that fails in the same way.

    A crash of the compiler names none. `sources` is the module at the `executable-sources` phase, and `command` the
    compiler with its flags.
    """
    deadline, path = time.monotonic() + timeout_s, folder / "executable.mlir"
    alone = [*command, "--compile-mode=hal-executable", str(path), "-o", str(folder / "executable.bin")]
    for executable in sources.symbols("hal.executable").values():
        if (left_s := deadline - time.monotonic()) <= 0:
            break
        write_whole(path, text_alone(executable))
        own = compile_failure(run(alone, left_s))
        if own and _PARTICULARS.sub("", cause_of(own)) == _PARTICULARS.sub("", cause_of(failure)):
            return next(executable.walk("hal.executable.export")).symbol
    return None
