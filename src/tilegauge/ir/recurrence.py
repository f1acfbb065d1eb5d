"""A recurrent layer: what one of its steps computes, and the tensors of the function that takes all its steps.

An import calls that function, and marks the call with the layer's record. A rewrite can so replace the whole loop.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Generic, Protocol, TypeVar

import msgspec

from tilegauge.ir.marks import RECURRENCE_ATTRIBUTE
from tilegauge.ir.ops import Op
from tilegauge.ir.sizes import Size
from tilegauge.ir.types import DTYPES, TensorType

T = TypeVar("T")

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}  # in ONNX's order
ACTIVATIONS = {"Sigmoid", "Tanh", "Relu", "Softsign", "Softplus"}
RESET_GATE, NEW_GATE = 1, 2  # of a GRU


@dataclass(frozen=True)
class Recurrence:
    cell: str  # a key of `GATES`
    units: int
    dtype: str
    goes_back: tuple[bool, ...]  # for each direction
    activations: tuple[str, ...]
    clip: float = 0  # the bound of the gates' sums, unless it is 0
    has_peepholes: bool = False
    couples_gates: bool = False  # an LSTM forgets as much as it takes in
    resets_early: bool = False  # a GRU's reset gate scales the state before its product, and not the product
    has_lengths: bool = False
    memory_clip: float = 0  # the bound of an LSTM's memory, unless it is 0

    @property
    def attribute(self) -> str:
        """The value of `RECURRENCE_ATTRIBUTE`, as MLIR spells it. A clip of 0 is spelled as one of 0.0 is."""
        return json.dumps(json.dumps(asdict(msgspec.convert(asdict(self), Recurrence))))

    @classmethod
    def of(cls, op: Op) -> Recurrence | None:
        """Returns the layer that the op calls, if it is such a call."""
        if op.name != "util.call" or not op.has(RECURRENCE_ATTRIBUTE):
            return None
        return msgspec.json.decode(op.string(RECURRENCE_ATTRIBUTE) or "", type=cls)

    @property
    def gates(self) -> int:
        return GATES[self.cell]

    @property
    def states(self) -> int:
        return 2 if self.cell == "LSTM" else 1

    @property
    def parameters(self) -> int:
        """The numbers that each unit has beside its weights: peepholes, or the bias that a reset gate scales."""
        return 3 if self.has_peepholes else int(self.cell == "GRU" and not self.resets_early)

    def arguments(self, steps: Size, batch: Size) -> dict[str, TensorType]:
        """Returns the function's arguments in order, by name.

        `inputs` has the gates' sums from the layer's input, and `inside` is positive within each sequence's length.
        """
        directions, gates, units = len(self.goes_back), self.gates, self.units
        shapes = {
            "inputs": (steps, batch, directions, gates, units),
            "weights": (directions, gates, units, units),
            "starts": (self.states, directions, batch, units),
        }
        if self.parameters:
            shapes["parameters"] = directions, self.parameters, units
        if self.has_lengths:
            shapes["inside"] = steps, batch
        return {name: TensorType(shape, DTYPES[self.dtype]) for name, shape in shapes.items()}

    def result(self, steps: Size, batch: Size) -> TensorType:
        """Returns the type of the outputs at each time, which the last states follow."""
        return TensorType((steps + self.states, len(self.goes_back), batch, self.units), DTYPES[self.dtype])


class Arithmetic(Protocol[T]):
    """Writes elementwise ops on tensors, or on vectors."""

    def apply(self, op: str, *operands: T) -> T: ...

    def number(self, value: float) -> T: ...


class Cell(Generic[T]):
    """Writes the elementwise work of one step. `products` are those of the state and each gate's weights."""

    def __init__(self, layer: Recurrence, arithmetic: Arithmetic[T]) -> None:
        self._layer, self._apply, self._number = layer, arithmetic.apply, arithmetic.number

    def reset_state(self, product: T, given: T, hidden: T) -> T:
        """Returns what the weights of the new gate multiply, in a GRU that resets early."""
        return self._times(self._gate(0, product, given), hidden)

    def next_states(
        self, products: Sequence[T], inputs: Sequence[T], states: Sequence[T], parameters: Sequence[T]
    ) -> list[T]:
        """The first state is also the step's output."""
        if self._layer.cell == "RNN":
            return [self._gate(0, products[0], inputs[0])]
        if self._layer.cell == "GRU":
            return [self._gru(products, inputs, states[0], parameters)]
        return self._lstm(products, inputs, states[1], parameters)

    def _lstm(self, products: Sequence[T], inputs: Sequence[T], memory: T, peepholes: Sequence[T]) -> list[T]:
        def gate(at: int, seen: T) -> T:
            peeped = [self._times(peepholes[at], seen)] if peepholes else []
            return self._gate(0, products[at], inputs[at], *peeped)

        enter = gate(0, memory)
        forget = self._complement(enter) if self._layer.couples_gates else gate(2, memory)
        memory = self._plus(self._times(forget, memory), self._times(enter, self._gate(1, products[3], inputs[3])))
        memory = self._clipped(memory, self._layer.memory_clip)
        return [self._times(gate(1, memory), self._activated(2, memory)), memory]

    def _gru(self, products: Sequence[T], inputs: Sequence[T], hidden: T, biases: Sequence[T]) -> T:
        keep, recalled = self._gate(0, products[0], inputs[0]), products[NEW_GATE]
        if not self._layer.resets_early:
            reset = self._gate(0, products[RESET_GATE], inputs[RESET_GATE])
            recalled = self._times(reset, self._plus(recalled, biases[0]))
        new = self._gate(1, recalled, inputs[NEW_GATE])
        return self._plus(self._times(self._complement(keep), new), self._times(keep, hidden))

    def _gate(self, activation: int, total: T, *terms: T) -> T:
        for term in terms:
            total = self._plus(total, term)
        return self._activated(activation, self._clipped(total, self._layer.clip))

    def _clipped(self, x: T, limit: float) -> T:
        if not limit:
            return x
        return self._apply(
            "arith.minimumf", self._apply("arith.maximumf", x, self._number(-limit)), self._number(limit)
        )

    def _activated(self, activation: int, x: T) -> T:
        apply, name = self._apply, self._layer.activations[activation]
        if name == "Tanh":
            return apply("math.tanh", x)
        if name == "Sigmoid":
            one = self._number(1)
            return apply("arith.divf", one, self._plus(one, apply("math.exp", apply("arith.negf", x))))
        if name == "Softsign":
            return apply("arith.divf", x, self._plus(self._number(1), apply("math.absf", x)))
        positive = apply("arith.maximumf", x, self._number(0))
        if name == "Relu":
            return positive
        return self._plus(positive, apply("math.log1p", apply("math.exp", apply("arith.negf", apply("math.absf", x)))))

    def _plus(self, left: T, right: T) -> T:
        return self._apply("arith.addf", left, right)

    def _times(self, left: T, right: T) -> T:
        return self._apply("arith.mulf", left, right)

    def _complement(self, share: T) -> T:
        return self._apply("arith.subf", self._number(1), share)
