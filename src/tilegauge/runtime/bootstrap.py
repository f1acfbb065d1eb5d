"""Starts the worker in an interpreter that has none of our files, such as one at the far end of ssh.

A shell may or may not stand between us and that interpreter, so no argument could be quoted to suit both. The code goes
to its interactive prompt instead, as one line.
"""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path

ARGUMENTS = ("-q", "-i")
GREETING = b"tilegauge worker: "
# Commands that lead to another machine, or into a container, do not pass our environment on.
NEARBY = {"TILEGAUGE_DRIVER": os.urandom(8).hex()}

_PACKAGE = Path(__file__).parents[1]
# Each after those that it imports.
_WORKER = (
    "runtime",
    "peers",
    "pt2",
    "frameworks",
    "torch_ops",
    "meters",
    "placement",
    "feeding",
    "calls",
    "file_store",
    "serve",
)
_SENT = ("core.machine", "core.cache_layout", *(f"runtime.worker.{name}" for name in _WORKER))
_PROGRAM = """
import dataclasses, json, os, sys, traceback, types
try:
    sys.path[:] = [folder for folder in sys.path if folder]
    os.environ.update(variables)
    for name, source in sources.items():
        sys.modules[name] = types.ModuleType(name)
        exec(compile(source, name, "exec"), vars(sys.modules[name]))
    from tilegauge.core.machine import cpu_info, this_machine
    from tilegauge.runtime.worker.serve import serve
    facts = {"remote": any(os.environ.get(name) != value for name, value in nearby.items())}
    facts["machine"] = dataclasses.asdict(this_machine())
    facts["cpuinfo"] = cpu_info()
    print("\\n" + greeting + json.dumps(facts), flush=True)
    serve(job, options, remote=facts["remote"])
except BaseException:
    traceback.print_exc()
    os._exit(1)
sys.exit()
"""


def own_command(job: str, options: Mapping[str, object]) -> list[str]:
    """Starts the worker in our interpreter, which may have found this package through a path that its script set."""
    start = "import json, sys; sys.path.append(sys.argv[1]); from tilegauge.runtime.worker.serve import serve; "
    start += "serve(sys.argv[2], json.loads(sys.argv[3]))"
    return [sys.executable, "-c", start, str(_PACKAGE.parent), job, json.dumps(options)]


def first_line(job: str, options: Mapping[str, object], variables: Mapping[str, str]) -> bytes:
    sources = {f"tilegauge.{name}": (_PACKAGE / f"{name.replace('.', '/')}.py").read_text() for name in _SENT}
    given = {"job": job, "options": options, "variables": variables, "sources": sources, "nearby": NEARBY}
    return f"exec({_PROGRAM!a}, {given | {'greeting': GREETING.decode()}!a})\n".encode()
