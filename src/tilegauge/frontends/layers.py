"""A quantized model's layers, whatever its format.

A layer starts at quantized tensors, mixes their elements in a product, a pooling or a norm, and ends at the last
quantized tensor of the elementwise ops that follow. That is also what one rewrite computes, so a model that is cut
between its layers takes the same rewrites as the whole.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilegauge.frontends.pieces import Dataflow, Step

SHOW_ROUNDINGS = (".onnx", ".tflite")  # the formats whose `Dataflow` has them


class QuantizedGraph:
    """The steps and the roundings that depend on the values of a model's inputs."""

    def __init__(self, flow: Dataflow) -> None:
        self.inputs, self.outputs = flow.inputs, flow.outputs
        self.roundings = {name: rounding for name, rounding in flow.roundings.items() if name in flow.varying}
        self.operations = [
            replace(step, inputs=tuple(name for name in step.inputs if name in flow.varying))
            for step in flow.steps
            if not flow.is_folded(step)
        ]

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

    def layers(self) -> dict[str, list[Step]]:
        """Returns the operations that lead to each boundary and output, in order. One that two share is the first's."""
        boundaries, layers = set(self.with_parameters(self.boundaries())), dict[str, list[Step]]()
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
