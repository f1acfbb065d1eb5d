"""Starts the worker in an interpreter that has none of our files, such as one at the far end of ssh.

A shell may or may not stand between us and that interpreter, so no argument could be quoted to suit both. The code goes
to its interactive prompt instead, as one line.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path

ARGUMENTS = ("-q", "-i")
GREETING = b"tilegauge worker: "
# Commands that lead to another machine, or into a container, do not pass our environment on.
NEARBY = {"TILEGAUGE_DRIVER": os.urandom(8).hex()}

_PACKAGE = Path(__file__).parents[1]
_PROGRAM = """
import dataclasses, json, os, platform, sys, traceback, types
try:
    sys.path[:] = [folder for folder in sys.path if folder]
    os.environ.update(variables)
    modules = {}
    for name, source in sources.items():
        module = modules[name] = sys.modules["tilegauge_" + name] = types.ModuleType("tilegauge_" + name)
        exec(compile(source, name + ".py", "exec"), vars(module))
    facts = {"remote": any(os.environ.get(name) != value for name, value in nearby.items())}
    facts["machine"] = dataclasses.asdict(modules["machine"].this_machine())
    facts["cpuinfo"] = modules["machine"].cpu_info()
    print("\\n" + greeting + json.dumps(facts), flush=True)
    worker = modules["worker"]
    worker.serve(modules["shelf"].Shelf() if job == "files" else worker.JOBS[job](), remote=facts["remote"])
except BaseException:
    traceback.print_exc()
    os._exit(1)
sys.exit()
"""


@cache
def _sources() -> dict[str, str]:
    files = {"machine": "core/machine.py", "shelf": "shelf.py", "worker": "worker.py"}
    return {name: (_PACKAGE / file).read_text() for name, file in files.items()}


def first_line(job: str, variables: Mapping[str, str]) -> bytes:
    given = {"job": job, "variables": dict(variables), "sources": _sources(), "nearby": NEARBY}
    return f"exec({_PROGRAM!a}, {given | {'greeting': GREETING.decode()}!a})\n".encode()
