"""Cuts a model of any format into pieces that follow one another, so that each can be run on inputs of its own.

A format says which of its ops read which tensors, and writes a chosen few of them as a model. All else is decided here.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol, TypeVar

import msgspec
import numpy as np

from tilegauge.core.cases import Array
from tilegauge.frontends.formats import IMPORTERS
from tilegauge.frontends.importer import Port, Sizes, run_import
from tilegauge.frontends.scripted import ScriptedImporter, failing_in_one_line

Model = TypeVar("Model")


@dataclass(frozen=True)
class Step:
    """One op of the model's outermost graph."""

    nodes: tuple[str, ...]  # the one that it belongs to, if any, and then those inside it
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    gives_arrays: bool = True  # otherwise a model cannot return its outputs, as with a list
    reads_elements: bool = True  # otherwise it reads only shapes
    op: str = ""  # as the format names it; this and the next are known only where `Dataflow.roundings` are
    mixes: bool = True  # otherwise it works on each element alone, or only moves them

    @property
    def name(self) -> str:
        return self.nodes[0] if self.nodes else self.op


@dataclass(frozen=True)
class Rounding:
    """How a tensor is rounded to a few levels."""

    steps: int = 1  # by which right implementations of its op may differ
    scale: str = ""  # these two name tensors, where they follow from the data
    zero_point: str = ""
    # For floats that their reader rounds itself: how many along the last axis share a scale, or 0 if all do.
    block: int | None = None


@dataclass(frozen=True)
class Piece:
    output: str
    inputs: tuple[str, ...]
    steps: tuple[int, ...]  # their positions, with those that compute its constants and shapes
    nodes: tuple[str, ...]  # of the other steps


@dataclass(frozen=True)
class Dataflow:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    steps: tuple[Step, ...]  # in the order that they run
    roundings: Mapping[str, Rounding] = field(default_factory=dict)  # by the tensor
    # The tensors that a floor, a comparison or a sine reads, each with the size from which its least error counts.
    jumps: Mapping[str, float] = field(default_factory=dict)

    @cached_property
    def _producers(self) -> dict[str, int]:
        return {name: at for at, step in enumerate(self.steps) for name in step.outputs}

    @cached_property
    def varying(self) -> set[str]:
        """The tensors that follow from the elements of the inputs."""
        varying = set(self.inputs)
        for step in self.steps:
            if step.reads_elements and not varying.isdisjoint(step.inputs):
                varying.update(step.outputs)
        return varying

    def producer(self, tensor: str) -> Step | None:
        return self.steps[self._producers[tensor]] if tensor in self._producers else None

    def is_folded(self, step: Step) -> bool:
        return self.varying.isdisjoint(step.outputs)

    def behind(self, tensors: Iterable[str], known: Collection[str]) -> dict[int, Step]:
        """Returns the steps that compute the tensors from `known` ones, by their positions and in order."""
        positions, waiting = set[int](), list(tensors)
        while waiting:
            at = self._producers.get(waiting.pop())
            if at is not None and at not in positions:
                positions.add(at)
                waiting += [name for name in self.steps[at].inputs if name not in known]
        return {at: self.steps[at] for at in sorted(positions)}

    def pieces(self, roots: Collection[str], within: Piece | None = None) -> list[Piece]:
        """Cuts the model, or one piece of it, before each of the nodes in `roots`."""
        positions = within.steps if within else range(len(self.steps))
        steps, cuts = [self.steps[at] for at in positions], {within.output} if within else set(self.outputs)
        for step in steps:
            if any(node in roots for node in step.nodes):
                made = (name for name in step.inputs if name in self.varying and name in self._producers)
                cuts.update(name for name in made if self.steps[self._producers[name]].nodes != step.nodes)
        ends = [name for step in steps if step.gives_arrays for name in step.outputs if name in cuts]
        known = {*(within.inputs if within else self.inputs), *ends}
        return [self._piece(end, known) for end in ends]

    def _piece(self, end: str, known: Collection[str]) -> Piece:
        positions = self.behind([end], known)
        steps = list(positions.values())
        inputs = dict.fromkeys(name for step in steps for name in step.inputs if name in known)
        working = [step for step in steps if not self.is_folded(step)] or steps[-1:]
        nodes = dict.fromkeys(node for step in working for node in step.nodes[:1])
        return Piece(end, tuple(inputs), tuple(positions), tuple(nodes))


@dataclass(frozen=True)
class Excerpt:
    """Some steps of a model, as a model. A tensor among both its inputs and its outputs is computed, and given to its
    readers from outside.
    """

    inputs: tuple[Port, ...]  # named as the tensors are; one of the model's own may be without a type
    outputs: tuple[Port, ...]  # one without a type has the type and the shape that follow from its step
    steps: tuple[int, ...]

    @staticmethod
    def of(pieces: Sequence[Piece], ports: Mapping[str, Port], inputs: Sequence[str]) -> Excerpt:
        outputs = (ports.get(piece.output, Port(piece.output, None, ())) for piece in pieces)
        steps = sorted({at for piece in pieces for at in piece.steps})
        return Excerpt(tuple(ports[name] for name in inputs), tuple(outputs), tuple(steps))


def given_name(tensor: str) -> str:
    """Returns the name of the input that stands for a tensor which is cut."""
    return f"{tensor}/given"


class Excerpts(Protocol):
    """Reads and cuts one model."""

    def dataflow(self) -> Dataflow: ...

    def write(self, excerpt: Excerpt, output: Path) -> None: ...


@dataclass(frozen=True)
class ScriptedExcerpts:
    """Runs a script, so that its framework stays out of our own process. `serve` is the other end."""

    script: str
    path: Path
    shapes: Sequence[Sizes]  # that the model was imported with
    timeout_s: float

    def dataflow(self) -> Dataflow:
        return msgspec.json.decode(self._ask("dataflow"), type=Dataflow)

    def write(self, excerpt: Excerpt, output: Path) -> None:
        self._ask("write", excerpt, str(output))

    def node_times(self, calls: Sequence[Sequence[Array]], threads: int, repeats: int) -> dict[str, float]:
        """Returns the nanoseconds that the framework spends in each node, summed over calls with these inputs."""
        with TemporaryDirectory() as scratch:
            files = [f"{scratch}/{number}.npz" for number in range(len(calls))]
            for file, inputs in zip(files, calls, strict=True):
                np.savez(file, *inputs)
            return msgspec.json.decode(self._ask("time", files, threads, repeats), type=dict[str, float])

    def _ask(self, job: str, *arguments: object) -> bytes:
        """The script finds its arguments in a file, since they are long, and replaces them by its answer."""
        with TemporaryDirectory() as scratch:
            (file := Path(scratch, "job.json")).write_bytes(msgspec.json.encode([self.shapes, *arguments]))
            run_import(self.script, self.path, [job, str(file)], self.timeout_s, "it cannot be taken apart")
            return file.read_bytes()


def excerpts_of(path: Path, shapes: Sequence[Sizes], timeout_s: float) -> Excerpts:
    if isinstance(importer := IMPORTERS[path.suffix.lower()], ScriptedImporter):
        return ScriptedExcerpts(f"{importer.script}_pieces", path, shapes, timeout_s)
    from tilegauge.frontends.onnx.pieces import OnnxExcerpts

    return OnnxExcerpts(path)


def serve(
    load: Callable[[Path, Sequence[Sizes]], Model],
    dataflow: Callable[[Model], Dataflow],
    write: Callable[[Model, Excerpt, Path], None],
    node_times: Callable[[Model, list[Array], int, int], Mapping[str, float]],
) -> None:
    """Serves the whole command line of a format's script for pieces: `MODEL JOB FILE`."""
    path, job, file = Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    shapes, *arguments = msgspec.json.decode(file.read_bytes())
    answer: Any = None
    with failing_in_one_line():
        model = load(path, shapes)
        if job == "dataflow":
            answer = dataflow(model)
        elif job == "write":
            write(model, msgspec.convert(arguments[0], Excerpt), Path(arguments[1]))
        else:
            (calls, threads, repeats), answer = arguments, {}
            for call in calls:
                with np.load(call) as arrays:
                    for node, time_ns in node_times(model, list(arrays.values()), threads, repeats).items():
                        answer[node] = answer.get(node, 0.0) + time_ns
    file.write_bytes(msgspec.json.encode(answer))
