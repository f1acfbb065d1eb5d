"""Runs `tilegauge inspect` and the installed iree-profile, and compares their JSONL."""

import contextlib
import io
import json
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from tilegauge.cli.main import main

# The binaries themselves: their launchers in the environment would start Python each time.
RUNTIME_TOOLS = Path(next(iter(find_spec("iree._runtime_libs").submodule_search_locations)))

VERBS = ("summary", "statistics", "explain", "executable", "dispatch", "command", "counter", "memory", "queue", "cat")
PER_DISPATCH = ("executable", "dispatch", "command", "queue")
CHOOSING = ("explain", "counter", "memory", *PER_DISPATCH)
EXPORT = ("export", "--format=ireeperf-jsonl")
JSONL_REPORTS = [
    *((verb, "--format=jsonl") for verb in VERBS),
    *((verb, "--format=jsonl", "--dispatch_events") for verb in PER_DISPATCH),
    ("counter", "--format=jsonl", "--counter_samples"),
    EXPORT,
]
PROSE = ("message", "time_domains")


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def inspect(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(["inspect", *map(str, arguments)])
    return Outcome(status, out.getvalue(), err.getvalue())


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")


def parse(output):
    return [json.loads(line, parse_constant=_refuse) for line in output.split("\n")[:-1]]


def report(*arguments):
    outcome = inspect(*arguments)
    assert outcome.status == 0, outcome.err
    return outcome.out


def rows(verb, path, *flags, kind=None):
    found = parse(report(*(EXPORT if verb == "export" else (verb, "--format=jsonl")), *flags, path))
    return [row for row in found if kind in (None, row.get("type", row.get("record_type")))]


def upstream(*arguments):
    done = subprocess.run([RUNTIME_TOOLS / "iree-profile", *map(str, arguments)], capture_output=True, check=False)
    return Outcome(done.returncode, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace"))


def assert_same_rows(ours, theirs):
    """Every row of theirs, in order; in each, every field, in order and equal. Ours may add fields at the end."""
    for number, (our, their) in enumerate(zip(ours, theirs, strict=False)):
        assert list(our)[: len(their)] == list(their), f"row {number}"
        for key, value in their.items():
            if key in PROSE:
                assert type(our[key]) is type(value) and our[key], f"row {number}: {key}"
            else:
                assert (our[key], type(our[key])) == (value, type(value)), f"row {number}: {key} in {their}"
    assert len(ours) == len(theirs)


def assert_agree(path, *arguments):
    theirs = upstream(*arguments, path)
    assert theirs.status == 0, theirs.err
    assert_same_rows(parse(report(*arguments, path)), parse(theirs.out))
