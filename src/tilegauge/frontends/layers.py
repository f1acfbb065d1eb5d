"""A quantized model's layers, whatever its format.

A layer starts at quantized tensors, mixes their elements in a product, a pooling or a norm, and ends at the last
quantized tensor of the elementwise ops that follow. That is also what one rewrite computes, so a model that is cut
between its layers takes the same rewrites as the whole.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

import msgspec

from tilegauge.frontends.importer import Port, run_import

_REMEDY = "it cannot be cut into layers"


@dataclass(frozen=True)
class Operation:
    """A node that depends on the values of the model's inputs."""

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    mixes: bool  # otherwise it works on each element alone, or only moves them


@dataclass(frozen=True)
class Rounding:
    """How a tensor is rounded to a few levels."""

    steps: int = 1  # by which right implementations of its op may differ
    scale: str = ""  # these two name tensors, where they follow from the data
    zero_point: str = ""
    # For floats that their reader rounds itself: how many along the last axis share a scale, or 0 if all do.
    block: int | None = None


@dataclass(frozen=True)
class QuantizedGraph:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    operations: tuple[Operation, ...]  # in the order that they run
    roundings: Mapping[str, Rounding]  # by the tensor

    @property
    def has_rounded_floats(self) -> bool:
        return not all(map(self._is_integer, self.roundings))

    def with_parameters(self, tensors: Sequence[str]) -> list[str]:
        """Returns the tensors that are no inputs of the model, each with its computed scale and zero point."""
        groups = ((name, self.roundings[name].scale, self.roundings[name].zero_point) for name in tensors)
        return [name for group in groups for name in group if name and name not in self.inputs]

    def boundaries(self) -> list[str]:
        """Returns the rounded tensors between layers: those that are mixed or returned without being rounded again."""
        needed = set(self.outputs)
        for operation in reversed(self.operations):
            if operation.mixes or any(name in needed and not self._is_integer(name) for name in operation.outputs):
                needed.update(operation.inputs)
        return [name for name, rounding in self.roundings.items() if name in needed or rounding.scale]

    def _is_integer(self, tensor: str) -> bool:
        return tensor in self.roundings and self.roundings[tensor].block is None

    def depth(self) -> int:
        """Returns the most rounded tensors that follow one another inside a layer."""
        boundaries, depths = set(self.boundaries()), dict[str, int]()
        for operation in self.operations:
            before = max((depths.get(name, 0) for name in operation.inputs), default=0)
            depths |= {name: before + (name in self.roundings) for name in operation.outputs if name not in boundaries}
        return max(depths.values(), default=0)

    def layers(self) -> dict[str, list[Operation]]:
        """Returns the operations that lead to each boundary and output, in order. One that two share is the first's."""
        boundaries, layers = set(self.with_parameters(self.boundaries())), dict[str, list[Operation]]()
        waiting: dict[str, int] = {}  # the position of the operation that gives a tensor, until a layer takes it
        for position, operation in enumerate(self.operations):
            waiting |= dict.fromkeys(operation.outputs, position)
            ends = [name for name in operation.outputs if name in boundaries or name in self.outputs]
            own, tensors = {position}, list(operation.inputs) if ends else []
            while tensors:
                if (name := tensors.pop()) not in boundaries and name in waiting:
                    own.add(earlier := waiting.pop(name))
                    tensors += self.operations[earlier].inputs
            layers |= {name: [self.operations[at] for at in sorted(own)] for name in ends}
        return layers


def given_name(tensor: str) -> str:
    """Returns the name of the input that stands for a tensor which is cut."""
    return f"{tensor}/given"


class Cutter(Protocol):
    """Reads and cuts the models of one format."""

    def read(self, path: Path, timeout_s: float) -> QuantizedGraph: ...

    def write(self, path: Path, cut: Sequence[Port], exposed: Sequence[str], output: Path, timeout_s: float) -> None:
        """Writes the model with the `cut` tensors as more inputs, which their readers take in their place.

        The `exposed` ones become more outputs. Files of weights are copied beside `output`, unless they are there.
        """
        ...


@dataclass(frozen=True)
class ScriptedCutter:
    """Runs a script, so that its framework stays out of our own process. Its command line is `MODEL JOB FILE`."""

    script: str

    def read(self, path: Path, timeout_s: float) -> QuantizedGraph:
        with TemporaryDirectory() as scratch:
            run_import(self.script, path, ["read", str(file := Path(scratch, "graph.json"))], timeout_s, _REMEDY)
            return msgspec.json.decode(file.read_bytes(), type=QuantizedGraph)

    def write(self, path: Path, cut: Sequence[Port], exposed: Sequence[str], output: Path, timeout_s: float) -> None:
        """The script finds its arguments in the file that it is to write, since they are long."""
        output.write_bytes(msgspec.json.encode((cut, exposed)))
        run_import(self.script, path, ["write", str(output)], timeout_s, _REMEDY)


def cutter_for(path: Path) -> Cutter | None:
    """Returns None for a format that does not show its quantized tensors."""
    if path.suffix.lower() == ".onnx":
        from tilegauge.frontends.onnx import cutter

        return cutter
    return ScriptedCutter("tilegauge.frontends.scripts.tflite_cutter") if path.suffix.lower() == ".tflite" else None
