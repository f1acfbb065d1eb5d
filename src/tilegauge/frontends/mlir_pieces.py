"""The steps of a function in MLIR, and some of them as a function of their own. A tensor's name is its number."""

from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from tilegauge.frontends.importer import FUNCTION, Node
from tilegauge.frontends.pieces import Dataflow, Excerpt, Step
from tilegauge.ir.ops import Op, Value, bindings, parse
from tilegauge.ir.reading.origins import source_names
from tilegauge.ir.types import DTYPES

_FUNCTIONS = ("func.func", "util.func")
_SIZES = ("tensor.dim", "hal.buffer_view.dim", "stablehlo.get_dimension_size")
_MOVING = ("linalg.fill", "linalg.broadcast", "linalg.transpose")


class Function:
    """A function without calls. Where it takes buffers and fences, the tensors in those stand for them."""

    def __init__(self, module: Op, name: str, nodes: Collection[str] | None) -> None:
        functions = module.symbols(*_FUNCTIONS)
        self._module, self._function = module, functions.get(f"{name}$async") or functions[name]
        *body, self._end = self._function.body
        self._nodes, self._ops = nodes, [op for op in body if op.name != "hal.tensor.import"]
        self._inputs = [value for value in self._function.arguments if str(value.type) != "!hal.fence"]
        self._values = [*self._inputs, *(result for op in self._ops for result in op.results)]
        self._names = {value.raw: str(at) for at, value in enumerate(self._values)}
        for op in (op for op in body if op.name == "hal.tensor.import"):
            name = self._names[op.results[0].raw] = self._names[op.operands[0].raw]
            self._values[int(name)] = op.results[0]

    def node_of(self, op: Op) -> tuple[str, ...]:
        return tuple(source_names(op.places, self._nodes)[:1])

    def value(self, name: str) -> Value:
        return self._values[int(name)]

    def _named(self, values: Sequence[Value]) -> tuple[str, ...]:
        return tuple(self._names[value.raw] for value in values if value.raw in self._names)

    def dataflow(self) -> Dataflow:
        steps = []
        for op in self._ops:
            inputs = self._named([value for own in (op, *op.walk()) for value in own.operands])
            is_array = all(str(one.type).startswith("tensor<") and str(one.type.dtype) in DTYPES for one in op.results)
            is_array = is_array and not op.name.startswith("hal.")
            steps.append(Step(self.node_of(op), inputs, self._named(op.results), is_array, op.name not in _SIZES))
        ends = [op for op in self._ops if op.name in ("hal.tensor.barrier", "hal.tensor.export")] or [self._end]
        outputs = self._named([value for op in ends for value in op.operands])
        return Dataflow(self._named(self._inputs), outputs, tuple(steps))

    def nodes(self) -> dict[str, Node]:
        """Returns the nodes as the ops' locations name them. Each stands for its first op that computes."""
        steps, nodes = self.dataflow().steps, dict[str, Node]()
        producers = {name: step.nodes for step in steps for name in step.outputs}
        for op, step in zip(self._ops, steps, strict=True):
            if step.nodes and step.inputs and step.gives_arrays:
                known = nodes.get(step.nodes[0], Node(op.name))
                earlier = (node for name in step.inputs for node in producers.get(name, ()))
                is_more_telling = not known.op.startswith("linalg.") or known.op in _MOVING
                nodes[step.nodes[0]] = Node(op.name if is_more_telling else known.op, (*known.producers, *earlier))
        return nodes

    def replace_by(self, excerpt: Excerpt) -> None:
        """Makes the excerpt the module's only public function. The steps and their tensors are gone afterwards."""
        ir, kind = bindings(), self._function.name
        inputs, outputs = ([self.value(port.name).raw for port in own] for own in (excerpt.inputs, excerpt.outputs))
        public = [op for op in self._module.symbols(*_FUNCTIONS).values() if op.string("sym_visibility") != "private"]
        with self._module.raw.context, ir.Location.unknown():
            type = ir.FunctionType.get([value.type for value in inputs], [value.type for value in outputs])
            attributes = {"sym_name": ir.StringAttr.get(FUNCTION), "function_type": ir.TypeAttr.get(type)}
            main = ir.Operation.create(kind, attributes=attributes, regions=1, ip=ir.InsertionPoint(self._function.raw))
            block = main.regions[0].blocks.append(*type.inputs)
            given = dict(zip((port.name for port in excerpt.inputs), block.arguments, strict=True))
            computed: dict[str, Any] = {}
            with ir.InsertionPoint(block):
                for op in (self._ops[at] for at in excerpt.steps):
                    copy = self._copied(op, ChainMap(given, computed))
                    computed.update(zip(self._named(op.results), copy.results, strict=True))
                results = [computed[port.name] for port in excerpt.outputs]
                ir.Operation.create(kind.replace(".func", ".return"), operands=results)
        for op in public:
            op.raw.erase()

    def _copied(self, op: Op, values: Mapping[str, Any]) -> Any:
        """Writes the op at the insertion point, where it reads the `values` of these names."""
        ir = bindings()
        if op.name == "hal.buffer_view.dim":
            index = ir.IndexType.get()
            axis = ir.Operation.create("arith.constant", [index], [], {"value": op.raw_attribute("index")})
            return ir.Operation.create("tensor.dim", [index], [values[self._names[op.operands[0].raw]], axis.result])
        copy = self._module.view(op.raw.clone().operation)
        for own in (copy, *copy.walk()):
            for at, value in enumerate(own.raw.operands):
                if value in self._names:
                    own.raw.operands[at] = values[self._names[value]]
        return copy.raw


def inlined(module: Op) -> Op:
    module.run_passes(["inline{default-pipeline=}"])
    return module


class MlirExcerpts:
    def __init__(self, path: Path, function: str, nodes: Collection[str] | None) -> None:
        self._path, self._function, self._nodes = path, function, nodes

    def dataflow(self) -> Dataflow:
        return Function(inlined(parse(self._path)), self._function, self._nodes).dataflow()

    def write(self, excerpt: Excerpt, output: Path) -> None:
        Function(module := inlined(parse(self._path)), self._function, self._nodes).replace_by(excerpt)
        with output.open("wb") as stream:
            module.raw.write_bytecode(stream)
