"""A recurrent layer in one dispatch. A workgroup takes all the steps of some sequences, in one direction."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import TypeAlias

from tilegauge.ir.loops import Operand
from tilegauge.ir.matching.match import Match
from tilegauge.ir.recurrence import NEW_GATE, RESET_GATE, Cell, Recurrence
from tilegauge.ir.sizes import ceil_div, name_of, typical
from tilegauge.ir.types import DType
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Buffer, Executable, Index, Length, Vector, most_of
from tilegauge.targets.cpu import functions
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.tiling import Rated

_SUMS = 8  # vectors in a tile, so that no product waits for the one before
_SPARE_REGISTERS = 4
# Takes a sequence, its first unit, the number of units, and their products by gate.
_Finish: TypeAlias = Callable[[Index, Index, Length, Mapping[int, Vector]], None]


class Recurrent(Rewrite):
    """A tile has each gate's sums for `vector_columns` units of `vector_rows` sequences, `unroll` times over."""

    name = "recurrent"

    @classmethod
    def takes(cls, match: Match) -> bool:
        return bool(match.recurrence)

    @cached_property
    def _layer(self) -> Recurrence:
        assert self.match.recurrence
        return self.match.recurrence

    def _config(self, sequences: int, rows: int) -> CpuConfig:
        """Takes so many `sequences` in a workgroup, and at most so many `rows` in a tile."""
        gates = self._layer.gates
        rows = max(1, min(rows, sequences, (self.cpu.registers - _SPARE_REGISTERS) // gates))
        rows = ceil_div(sequences, ceil_div(sequences, rows))
        unroll = min(ceil_div(_SUMS, rows * gates), self._layer.units)
        return CpuConfig(self.name, "n", rows, self.lanes, unroll, ceil_div(sequences, rows) * rows, self._layer.units)

    def seeds(self) -> list[Rated]:
        groups = ceil_div(self.cpu.threads, len(self._layer.goes_back))
        sequences = ceil_div(max(1, typical(self.match.loops.extents["b"])), groups)
        return [(typical(self.match.flops) / self.lanes / self.cpu.threads, self._config(sequences, _SUMS))]

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        sequences, rows = config.workgroup_rows, config.vector_rows
        moves = [self._config(own, _SUMS) for own in (2 * sequences, ceil_div(sequences, 2))]
        return [*moves, self._config(sequences, rows // 2), replace(config, unroll=ceil_div(config.unroll, 2))]

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        layer, extents = self._layer, self.match.loops.extents
        operands = [arguments[0], self._packed(fn, arguments[1], config.vector_columns), *arguments[2:]]
        workgroups = len(layer.goes_back) * ceil_div(extents["b"], config.workgroup_rows)
        code = Executable([value.type for value in operands], [self.match.result_type], workgroups)
        _Workgroup(code, self.match, layer, config).write()
        stem = f"{layer.cell.lower()}_{name_of([extents['t'], extents['b'], layer.units])}"
        return fn.dispatch(stem, code, operands, self.match.flops)[0]

    def _packed(self, fn: Function, weights: Value, width: int) -> Value:
        """Returns the weights by direction, panel of `width` units, K and gate. The compiler folds that."""
        directions, gates, units, _ = weights.type.shape
        panels = ceil_div(units, width)
        if panels * width != units:
            extents = dict(zip("dgnk", weights.type.shape, strict=True))
            whole = Operand.over(self.dtype, extents, extents)
            weights = fn.spread(weights, whole, (directions, gates, panels * width, units))
        return fn.transpose(fn.reshape(weights, (directions, gates, panels, width, units)), (0, 2, 4, 1, 3))


@dataclass(frozen=True)
class _Vectors:
    code: Executable
    lanes: int
    dtype: DType

    def apply(self, op: str, *operands: Vector) -> Vector:
        return functions.apply(self.code, op, *operands)

    def number(self, value: float) -> Vector:
        return self.code.constant(f"{value:.17e}", self.lanes, self.dtype)


class _Workgroup:
    """Keeps the states where they end up, in the result. A step's output becomes the first state once it is whole."""

    def __init__(self, code: Executable, match: Match, layer: Recurrence, config: CpuConfig) -> None:
        self._code, self._layer, self._config = code, layer, config
        self._steps, self._batch = match.loops.extents["t"], match.loops.extents["b"]
        self._given = dict(zip(layer.arguments(self._steps, self._batch), code.inputs, strict=True))
        self._directions, self._width = len(layer.goes_back), config.vector_columns
        self._direction = code.workgroup % self._directions
        self._first = code.workgroup // self._directions * config.workgroup_rows
        self._end = code.least(self._first + config.workgroup_rows, self._batch)
        self._vectors = _Vectors(code, self._width, code.outputs[0].dtype)
        self._cell = Cell(layer, self._vectors)
        self._states = [self._row(code.outputs[0], self._steps + at) for at in range(layer.states)]

    def _row(self, buffer: Buffer, row: Index) -> Buffer:
        """Returns this direction's sequences and units, in a tensor that has those as its last three axes."""
        return buffer.moved((row * self._directions + self._direction) * self._batch * self._layer.units)

    def write(self) -> None:
        code, layer = self._code, self._layer
        for at, state in enumerate(self._states):
            self._copy(self._row(self._given["starts"], at), state)
        with code.loop(0, self._steps) as step:
            goes_back = self._direction if self._directions == 2 else int(layer.goes_back[0])
            time = step * (1 - goes_back) + (self._steps - 1 - step) * goes_back
            sources = dict.fromkeys(range(layer.gates), self._states[0])
            if layer.resets_early:
                room = code.workgroup_memory("reset", self._config.workgroup_rows * layer.units, self._vectors.dtype)
                sources[NEW_GATE] = room.moved(0 - self._first * layer.units)
                self._sweep(step, {RESET_GATE: sources.pop(RESET_GATE)}, partial(self._reset, time, sources[NEW_GATE]))
            self._sweep(step, sources, partial(self._advance, time))
            self._copy(self._row(code.outputs[0], time), self._states[0], time)

    def _copy(self, source: Buffer, target: Buffer, time: Index | None = None) -> None:
        """Copies the workgroup's sequences. With a `time`, it leaves those that have ended by then."""
        code = self._code

        def vector(sequence: Index, unit: Index, count: Length) -> None:
            at = sequence * self._layer.units + unit
            new = code.load(source, at, self._width, count)
            if time is not None:
                new = self._if_inside(time, sequence, new, code.load(target, at, self._width, count))
            code.store(new, target, at, count)

        with code.loop(self._first, self._end) as sequence:
            code.in_vectors(self._layer.units, self._width, partial(vector, sequence))

    def _if_inside(self, time: Index, sequence: Index, new: Vector, old: Vector) -> Vector:
        if not self._layer.has_lengths:
            return new
        inside = self._code.load(self._given["inside"], time * self._batch + sequence, self._width, stride=0)
        return self._code.apply("arith.select", self._code.compare("ogt", inside, self._vectors.number(0)), new, old)

    def _sweep(self, step: Index, sources: Mapping[int, Buffer], finish: _Finish) -> None:
        """Multiplies some gates' weights by their `sources`, a panel at a time.

        Every other step takes the panels backwards, so that it starts with those that are still in the cache.
        """
        code, units, rows = self._code, self._layer.units, self._config.vector_rows
        panels = ceil_div(units, self._width)

        def tile(panel: Index, count: Length, first: Index, length: int) -> None:
            sequences = [first + row for row in range(length)]
            for sequence, products in zip(sequences, self._products(panel, sequences, sources), strict=True):
                finish(sequence, panel * self._width, count, products)

        def tiles(panel: Index, count: Length) -> None:
            with code.loop(self._first, self._end, rows) as first:
                code.tile(first, self._batch, rows, partial(tile, panel, most_of(count)))

        with code.loop(0, panels) as number:
            panel = number * (1 - step % 2) + (panels - 1 - number) * (step % 2)
            code.piece(panel * self._width, units, self._width, partial(tiles, panel))

    def _products(
        self, panel: Index, sequences: Sequence[Index], sources: Mapping[int, Buffer]
    ) -> list[dict[int, Vector]]:
        """Returns each sequence's sums, by gate."""
        code, layer, width, unroll = self._code, self._layer, self._width, self._config.unroll
        start = (self._direction * ceil_div(layer.units, width) + panel) * layer.units * layer.gates * width
        places = [(sequence, gate) for sequence in sequences for gate in sources]

        def added(k: Index, sums: Sequence[Vector]) -> list[Vector]:
            later = []
            for (sequence, gate), total in zip(places, sums, strict=True):
                state = code.load(sources[gate], sequence * layer.units + k, width, stride=0)
                weights = code.load(self._given["weights"], start + (k * layer.gates + gate) * width, width)
                later.append(code.multiply_add(state, weights, total))
            return later

        def unrolled(k: Index, sums: Sequence[Vector]) -> list[Vector]:
            sets = (sums[at * len(places) : (at + 1) * len(places)] for at in range(unroll))
            return [total for at, own in enumerate(sets) for total in added(k + at, own)]

        whole = layer.units - layer.units % unroll
        sums = code.fold((0, whole, unroll), [self._vectors.number(0)] * len(places) * unroll, unrolled)
        totals = [reduce(partial(code.apply, "arith.addf"), sums[at :: len(places)]) for at in range(len(places))]
        for k in range(whole, layer.units):
            totals = added(k, totals)
        return [dict(zip(sources, totals[at:], strict=False)) for at in range(0, len(places), len(sources))]

    def _input(self, time: Index, sequence: Index, gate: int, unit: Index, count: Length) -> Vector:
        row = ((time * self._batch + sequence) * self._directions + self._direction) * self._layer.gates + gate
        return self._code.load(self._given["inputs"], row * self._layer.units + unit, self._width, count)

    def _reset(
        self, time: Index, target: Buffer, sequence: Index, unit: Index, count: Length, products: Mapping[int, Vector]
    ) -> None:
        at, given = sequence * self._layer.units + unit, self._input(time, sequence, RESET_GATE, unit, count)
        hidden = self._code.load(self._states[0], at, self._width, count)
        self._code.store(self._cell.reset_state(products[RESET_GATE], given, hidden), target, at, count)

    def _advance(
        self, time: Index, sequence: Index, unit: Index, count: Length, products: Mapping[int, Vector]
    ) -> None:
        code, layer, zeros = self._code, self._layer, self._vectors.number(0)
        at = sequence * layer.units + unit
        rows = (self._direction * layer.parameters + number for number in range(layer.parameters))
        parameters = [
            code.load(self._given["parameters"], row * layer.units + unit, self._width, count) for row in rows
        ]
        inputs = [self._input(time, sequence, gate, unit, count) for gate in range(layer.gates)]
        states = [code.load(state, at, self._width, count) for state in self._states]
        sums = [products.get(gate, zeros) for gate in range(layer.gates)]
        output, *others = self._cell.next_states(sums, inputs, states, parameters)
        code.store(self._if_inside(time, sequence, output, zeros), self._row(code.outputs[0], time), at, count)
        for new, old, state in zip(others, states[1:], self._states[1:], strict=True):
            code.store(self._if_inside(time, sequence, new, old), state, at, count)
