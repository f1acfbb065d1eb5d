"""Imports a format through a script, so that its framework stays out of our own process.

The script's module passes its functions to `serve`, and `ScriptedImporter` runs it.
"""

import json
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import msgspec

from tilegauge.core.cases import Peer
from tilegauge.core.errors import TilegaugeError, TilegaugeWarning
from tilegauge.core.version import VERSION
from tilegauge.frontends.importer import NO_PINS, Graph, Node, Pins, Port, Sizes, run_import
from tilegauge.frontends.unsupported import UnsupportedOps
from tilegauge.ir.ops import bindings

Model = TypeVar("Model")
_READING_S = 600


@dataclass(frozen=True)
class Description:
    """What a script reads from a model's file."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: Mapping[str, Node]
    default_dims: Mapping[str, int] = field(default_factory=dict)
    changed_inputs: tuple[int, ...] = ()
    has_state: bool = False
    warning: str = ""  # for the user


@dataclass(frozen=True)
class ScriptedImporter:
    script: str  # its module's name
    framework: str  # as the worker's `FRAMEWORKS` names it
    extra: str
    packages: tuple[str, ...]  # of that extra
    remedy: str  # for a file that cannot be imported
    revision: int  # of what the import writes; a cached import of another revision is not used

    def releases(self) -> list[str]:
        """Returns that of each package, or says how to install them."""
        try:
            return list(map(metadata.version, self.packages))
        except metadata.PackageNotFoundError:
            command = f"pip install {' '.join(self.packages)}"
            raise TilegaugeError(f'this model needs the "{self.extra}" extra; run `{command}`') from None

    def read_graph(self, path: Path) -> Graph:
        release = " ".join([*self.releases(), VERSION, str(self.revision)])
        with TemporaryDirectory() as scratch:
            run_import(self.script, path, ["describe", f"{scratch}/graph.json"], _READING_S, self.remedy)
            found = msgspec.json.decode(Path(scratch, "graph.json").read_bytes(), type=Description)
        if found.warning:
            warnings.warn(found.warning, TilegaugeWarning, stacklevel=1)
        framework = Peer(self.framework, model=path)
        graph = Graph(found.inputs, found.outputs, found.nodes, framework, release, found.default_dims)
        return replace(graph, changed_inputs=found.changed_inputs, has_state=found.has_state)

    def write_mlir(
        self, path: Path, shapes: Sequence[Sizes], output: Path, timeout_s: float, pins: Pins = NO_PINS
    ) -> None:
        arguments = ["import", str(output), json.dumps(shapes)]
        run_import(self.script, path, arguments, timeout_s, self.remedy, takes_waiting=True)

    def slow_modules(self) -> list[str]:
        return [self.script]

    def cut_out(self, path: Path, shapes: Sequence[Sizes], node: str, folder: Path, timeout_s: float) -> str | None:
        """A node of these formats is a layer, whose ops are not written alone."""
        return None


def op_location(layer: str, op: str, context: Any) -> Any:
    """Returns a location that names a layer, and tells one of its ops from the others."""
    location = bindings().Location
    return location.name(layer, location.name(f"%{op}", context=context), context=context)


def serve(
    load: Callable[[Path], Model],
    describe: Callable[[Model], Description],
    write_module: Callable[[Model, Sequence[Sizes], Path], None],
) -> None:
    """Serves a script's whole command line: `MODEL describe OUTPUT`, or `MODEL import OUTPUT SHAPES`."""
    path, job, output, *shapes = sys.argv[1:]
    with failing_in_one_line():
        if job == "describe":
            Path(output).write_bytes(msgspec.json.encode(describe(load(Path(path)))))
        else:
            write_module(load(Path(path)), json.loads(shapes[0]), Path(output))


@contextmanager
def failing_in_one_line() -> Iterator[None]:
    """Ends a script with its error as its last line, which `run_import` reads."""
    try:
        yield
    except UnsupportedOps as error:
        sys.exit(error.as_line())
    except Exception as error:
        kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
        sys.exit(" ".join(f"{kind}{error}".split()))
