"""What it takes to add a model format. `formats.py` lists those that there are."""

import json
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from tilegauge.compiler.process import Child, describe_exit, run
from tilegauge.core.cases import Peer
from tilegauge.core.errors import TilegaugeError
from tilegauge.frontends.unsupported import refusal

FUNCTION = "main"  # of every import
LARGE_BYTES = 128 << 20  # of weights; from here on they go to a parameter file
Sizes: TypeAlias = Sequence[int | str]  # of an input; a name for one that stays open
Pins: TypeAlias = Mapping[str, Any]  # by name, the one value that a module takes for an input, in nested lists
NO_PINS: Pins = {}
# Loads the modules that its arguments name, and then runs the script whose command line comes on its standard input.
_WAITING_SCRIPT = """
import gc, importlib, json, runpy, sys
gc.disable()
modules = list(map(importlib.import_module, sys.argv[1:]))
gc.freeze()
gc.enable()
sys.argv = json.load(sys.stdin)
sys.modules.pop(sys.argv[0], None)
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""
_waiting: ContextVar[list[Child]] = ContextVar("waiting")


@dataclass(frozen=True)
class Port:
    """An input or output of a model."""

    name: str
    dtype: str | None  # None for what is not a tensor of a type that we know
    sizes: tuple[int | str, ...]  # a name for a size that is left open; it may be empty


@dataclass(frozen=True)
class Node:
    """An ONNX node, a TFLite op, or a layer of PyTorch or JAX."""

    op: str
    producers: tuple[str, ...] = ()  # the nodes whose results it reads
    is_folded: bool = False  # it reads only constants and shapes


@dataclass(frozen=True)
class Graph:
    """What a model's file says of it, before it is imported. A delivered folder has neither nodes nor a framework."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: Mapping[str, Node] | None  # in the order that they run, by the names that the import leaves in its locations
    framework: Peer | None  # gives the reference answers, and is timed as the peer
    importer_release: str  # imports are cached by it
    default_dims: Mapping[str, int] = field(default_factory=dict)  # for open sizes that the user gives no value
    changed_inputs: tuple[int, ...] = ()  # the positions of those that a call writes to
    has_state: bool = False  # a call leaves something for the next
    caches: tuple[tuple[int, int], ...] = ()  # an output, and the input that it is with new tokens after it
    attribute_inputs: tuple[int, ...] = ()  # the positions of those that serve an op as attributes do
    pins: Pins = field(default_factory=dict)  # for those among them on which all the cases agree

    @property
    def weight_files(self) -> list[Path]:
        return [file for _, file in self.framework.weights] if self.framework else []


class Importer(Protocol):
    """A module with these functions."""

    def read_graph(self, path: Path) -> Graph: ...

    def slow_modules(self) -> Sequence[str]:
        """Returns the modules that the process of `write_mlir` should load while the graph is being read."""
        ...

    def write_mlir(
        self, path: Path, shapes: Sequence[Sizes], output: Path, timeout_s: float, pins: Pins = NO_PINS
    ) -> None:
        """Writes the model as MLIR, with these shapes for its inputs and `FUNCTION` as its function.

        A large model's weights go to `WEIGHTS_FILE` beside it.
        """
        ...

    def cut_out(self, path: Path, shapes: Sequence[Sizes], node: str, folder: Path, timeout_s: float) -> str | None:
        """Writes one node into the folder as a model of its own. Returns its op and attributes, unless it fails."""
        ...


@contextmanager
def waiting_process(modules: Sequence[str], timeout_s: float) -> Iterator[None]:
    """Starts a process that loads the modules now, for a `run_import` within the block."""
    child = Child([sys.executable, "-P", "-c", _WAITING_SCRIPT, *modules], timeout_s, stdin=subprocess.PIPE)
    token = _waiting.set([child])
    try:
        yield
    finally:
        _waiting.reset(token)
        child.stop()


def run_import(
    script: str, path: Path, arguments: Sequence[str], timeout_s: float, remedy: str, takes_waiting: bool = False
) -> None:
    """Runs the module named `script` on a model's file, away from our own process. Its last line says why it failed."""
    command = [script, str(path), *arguments]
    if takes_waiting and _waiting.get([]):
        child = _waiting.get().pop()
        child.send(json.dumps(command))
        child.wait()
    else:
        child = run([sys.executable, "-P", "-m", *command], timeout_s)
    if child.timed_out:
        raise TilegaugeError(f"importing {path} took over {timeout_s:.3g} s; raise --timeout")
    if child.status:
        last_line = child.output.strip().rpartition("\n")[2]
        cause = last_line[:300] or describe_exit(child.status)
        raise refusal(path, last_line, remedy) or TilegaugeError(f"cannot import {path} ({cause}); {remedy}")
