"""Writes a recurrent layer as a loop on the host, which suits any target. Each step waits for the device."""

from collections.abc import Callable, Sequence

from tilegauge.ir.loops import Operand
from tilegauge.ir.recurrence import NEW_GATE, RESET_GATE, Cell, Recurrence
from tilegauge.ir.sizes import Size, is_open
from tilegauge.ir.types import TensorType
from tilegauge.ir.writing.emit import Function, Value


def recurrence_text(layer: Recurrence, steps: Size, batch: Size, name: str = "main") -> str:
    """Returns the layer's function. A size that is open must be a symbol."""
    types = layer.arguments(steps, batch)
    fn = Function(list(types.values()), name)
    return fn.text(_Writer(fn, layer, dict(zip(types, fn.arguments, strict=True))).result())


class _Writer:
    """A state has the axes batch and unit. It is the `Arithmetic` of tensors of that shape."""

    def __init__(self, fn: Function, layer: Recurrence, given: dict[str, Value]) -> None:
        self._fn, self._layer, self._given = fn, layer, given
        self._steps, self._batch = given["inputs"].type.shape[:2]
        self._dtype = given["inputs"].type.dtype
        self._extents: dict[str, Size] = {"b": self._batch, "n": layer.units, "k": layer.units}

    def result(self) -> Value:
        fn, layer, batch = self._fn, self._layer, self._batch
        places = [(at, direction) for direction in range(len(layer.goes_back)) for at in range(layer.states)]
        starts = [self._taken(self._given["starts"], [str(at), str(way), None, None]) for at, way in places]
        starts = [fn.zeros(layer.result(self._steps, batch)), *starts]
        ends = fn.loop(self._steps, starts, self._step)
        whole = ends[0]
        for (at, direction), state in zip(places, ends[1:], strict=True):
            whole = self._put(state, whole, fn.size(self._steps + at), direction)
        return whole

    def _step(self, step: str, carried: Sequence[Value]) -> list[Value]:
        fn, count, (whole, *states) = self._fn, self._layer.states, carried
        later = []
        for direction, goes_back in enumerate(self._layer.goes_back):
            time = fn.scalar("time", f"arith.subi {fn.size(self._steps - 1)}, {step} : index") if goes_back else step
            output, *own = self._directed_step(time, direction, states[direction * count : (direction + 1) * count])
            whole = self._put(output, whole, time, direction)
            later += own
        return [whole, *later]

    def _directed_step(self, time: str, direction: int, states: Sequence[Value]) -> list[Value]:
        """Returns the output, and then the next states. Past a sequence's length, they stand still."""
        layer, given, way, cell = self._layer, self._given, str(direction), Cell(self._layer, self)
        inputs = [self._taken(given["inputs"], [time, None, way, str(gate), None]) for gate in range(layer.gates)]
        products: list[Value] = []
        for gate in range(layer.gates):
            state = states[0]
            if layer.resets_early and gate == NEW_GATE:
                state = cell.reset_state(products[RESET_GATE], inputs[RESET_GATE], state)
            products.append(self._product(state, self._taken(given["weights"], [way, str(gate), None, None])))
        rows = [self._taken(given["parameters"], [way, str(at), None]) for at in range(layer.parameters)]
        parameters = [self._elementwise(lambda element: element, (row, "n")) for row in rows]
        later = cell.next_states(products, inputs, states, parameters)
        if not layer.has_lengths:
            return [later[0], *later]
        inside = self._taken(given["inside"], [time, None])
        pairs = zip((later[0], *later), (self.number(0), *states), strict=True)
        return [self._elementwise(self._chosen, (inside, "b"), (new, "bn"), (old, "bn")) for new, old in pairs]

    def apply(self, op: str, *operands: Value) -> Value:
        def body(*elements: str) -> str:
            return self._fn.scalar("element", f"{op} {', '.join(elements)} : {self._dtype}")

        return self._elementwise(body, *((operand, "bn") for operand in operands))

    def number(self, value: float) -> Value:
        return self._elementwise(lambda: self._fn.constant(value, self._dtype))

    def _chosen(self, inside: str, new: str, old: str) -> str:
        fn, dtype = self._fn, self._dtype
        is_inside = fn.scalar("is_inside", f"arith.cmpf ogt, {inside}, {fn.constant(0, dtype)} : {dtype}")
        return fn.scalar("element", f"arith.select {is_inside}, {new}, {old} : {dtype}")

    def _over(self, loops: str) -> Operand:
        return Operand.over(self._dtype, self._extents, loops)

    def _elementwise(self, body: Callable[..., str], *operands: tuple[Value, str]) -> Value:
        """Each operand comes with the loops along its axes."""
        fn, result = self._fn, self._over("bn")
        indexed = [*((value, self._over(loops)) for value, loops in operands), (fn.empty(result.type), result)]
        return fn.generic("state", "bn", indexed, lambda *elements: body(*elements[:-1]))

    def _product(self, state: Value, weights: Value) -> Value:
        fn, dtype = self._fn, self._dtype

        def body(left: str, right: str, total: str) -> str:
            return fn.arithmetic("add", total, fn.arithmetic("mul", left, right, dtype), dtype)

        operands = [(state, self._over("bk")), (weights, self._over("nk")), (fn.zeros(state.type), self._over("bn"))]
        return fn.generic("product", "bnk", operands, body)

    def _window(self, whole: Value, places: Sequence[str | None]) -> str:
        sizes = (1 if place else size for place, size in zip(places, whole.type.shape, strict=True))
        counts = ", ".join(self._fn.size(size) if is_open(size) else str(size) for size in sizes)
        offsets = ", ".join(place or "0" for place in places)
        return f"{whole.name}[{offsets}] [{counts}] [{', '.join('1' * len(places))}]"

    def _taken(self, whole: Value, places: Sequence[str | None]) -> Value:
        """Returns the slice at these places, with all of each axis whose place is None."""
        shape = (size for place, size in zip(places, whole.type.shape, strict=True) if not place)
        type = TensorType(tuple(shape), self._dtype)
        op = f"tensor.extract_slice {self._window(whole, places)} : {whole.type} to {type}"
        return Value(self._fn.scalar("slice", op), type)

    def _put(self, state: Value, whole: Value, row: str, direction: int) -> Value:
        window = self._window(whole, [row, str(direction), None, None])
        op = f"tensor.insert_slice {state.name} into {window} : {state.type} into {whole.type}"
        return Value(self._fn.scalar("whole", op), whole.type)
